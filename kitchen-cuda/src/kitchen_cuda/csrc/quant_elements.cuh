// To int8 and fp8 with one scale for the tensor, and back with scales that broadcast. A thread
// takes one run.
#pragma once

#include "quant_scales.cuh"

namespace kitchen::gpu {

// Returns `body(T{})`, with the storage type of an fp8 dtype.
template <class Body>
KITCHEN_INLINE auto with_fp8_type(DType dtype, Body body) {
  return dtype == DType::kFloat8E4M3 ? body(Float8E4M3{}) : body(Float8E5M2{});
}

struct ToFp8 {
  Tensor x;
  Tensor scale, noise;  // One of the two.
  Tensor out;
  Index rows;
};

KITCHEN_INLINE void quantize_fp8(const ToFp8& call) {
  const NumberedRun run(thread_in_grid(), call.rows, call.x.width());
  const Fetched fetched = run.fetch(run.in(call.x));
  const float scale = call.scale.present() ? only_element(call.scale) : 0.0f;
  const auto noise = call.noise.present() ? run.codes<8>(run.in(call.noise)) : Codes<8>{};
  const Lanes<kRun> x = fetched.as(call.x.dtype);
  const Codes<8> codes = with_fp8_type(call.out.dtype, [&](auto type) {
    using T = decltype(type);
    return call.noise.present()
               ? Codes<8>::of([&](int i) { return round_stochastically<T>(x[i], noise[i]).bits; })
               : Codes<8>::of([&](int i) { return fp8_code<T>(x[i], scale).bits; });
  });
  run.store(run.in(call.out), codes);
}

struct FromBytes {
  Tensor codes, scale, out;
  Index rows;
};

// code * scale
KITCHEN_INLINE void dequantize_bytes(const FromBytes& call) {
  const NumberedRun run(thread_in_grid(), call.rows, call.codes.width());
  const Codes<8> codes = run.codes<8>(run.in(call.codes));
  const Row<Any> scales = run.in(call.scale);
  const Lanes<kRun> scale = scales.step == 0 ? Lanes<kRun>(scales[0]) : run.load(scales);
  const auto decoded = [&](auto type) {
    return Lanes<kRun>::of([&](int i) { return widen(decltype(type){codes[i]}); });
  };
  const DType dtype = call.codes.dtype;
  const auto values = dtype == DType::kInt8 ? codes.integers() : with_fp8_type(dtype, decoded);
  run.store(run.in(call.out), values * scale);
}

struct Largest {
  Tensor x, out;
  Index rows;
};

// Each block stores the largest magnitude of its share. A lone block stores int8's scale instead.
KITCHEN_INLINE void tensor_scale(const Largest& call) {
  constexpr int kAhead = 2;
  const Index width = call.x.width(), runs = call.rows * ((width + kRun - 1) / kRun);
  const Index threads = Index{gridDim.x} * blockDim.x;
  float size = 0.0f;
  for (Index number = thread_in_grid(); number < runs; number += kAhead * threads) {
    Fetched fetched[kAhead];
    unrolled<kAhead>([&](int i) {
      const NumberedRun run(number + i * threads, call.rows, width);
      fetched[i] = run.fetch(run.in(call.x));
    });
    unrolled<kAhead>([&](int i) { size = largest_of(size, fetched[i].as(call.x.dtype)); });
  }
  size = largest_in_block(size);
  if (threadIdx.x == 0) {
    store_scale(call.out, blockIdx.x, gridDim.x == 1 ? portable::int8_scale(size) : size);
  }
}

struct ToInt8 {
  Tensor x;
  Tensor scale;  // If absent, it is `fixed_scale`.
  Tensor out;
  Tensor scale_out;  // Absent if `scale` is the result.
  Index rows, seed;
  float fixed_scale;
};

KITCHEN_INLINE void quantize_int8(const ToInt8& call) {
  const NumberedRun run(thread_in_grid(), call.rows, call.x.width());
  const Fetched fetched = run.fetch(run.in(call.x));
  const float scale = call.scale.present() ? only_element(call.scale) : call.fixed_scale;
  run.store(run.in(call.out),
            integer_codes<8>(fetched.as(call.x.dtype), scale, call.seed, run.row, run.first));
  if (call.scale_out.present() && thread_in_grid() == 0) {
    store_scale(call.scale_out, 0, scale);
  }
}

}  // namespace kitchen::gpu
