// To int8 and fp8 with one scale for the tensor, and back with scales that broadcast.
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
  Stretches stretches;
};

KITCHEN_INLINE void quantize_fp8(const ToFp8& call) {
  const Stretch stretch(call.stretches);
  const Row<Any> noises = stretch.in(call.noise), out = stretch.in(call.out);
  const float scale = call.scale.present() ? only_element(call.scale) : 0.0f;
  stretch.each_of(stretch.in(call.x), [&](Run run, Lanes<kRun> x) {
    run.store(
        out, with_fp8_type(out.dtype, [&](auto type) {
          using T = decltype(type);
          if (call.scale.present()) {
            return Codes<8>::of([&](int i) { return fp8_code<T>(x[i], scale).bits; });
          }
          const Codes<8> noise = run.codes<8>(noises);
          return Codes<8>::of([&](int i) { return round_stochastically<T>(x[i], noise[i]).bits; });
        }));
  });
}

struct FromBytes {
  Tensor codes, scale, out;
  Stretches stretches;
};

// code * scale
KITCHEN_INLINE void dequantize_bytes(const FromBytes& call) {
  const Stretch stretch(call.stretches);
  const Row<Any> x = stretch.in(call.codes), scales = stretch.in(call.scale);
  const Row<Any> out = stretch.in(call.out);
  const float first_scale = scales[0];
  const auto fetch = [&](Run run) { return run.codes<8>(x); };
  stretch.each(fetch, [&](Run run, Codes<8> codes) {
    const auto decoded = [&](auto type) {
      return Lanes<kRun>::of([&](int i) { return widen(decltype(type){codes[i]}); });
    };
    const auto values =
        x.dtype == DType::kInt8 ? codes.integers() : with_fp8_type(x.dtype, decoded);
    run.store(out, values * (scales.step == 0 ? Lanes<kRun>(first_scale) : run.load(scales)));
  });
}

struct Largest {
  Tensor x, out;
  Stretches stretches;
};

// Each block stores the largest magnitude of its stretches. A lone block stores int8's scale.
KITCHEN_INLINE void tensor_scale(const Largest& call) {
  const Stretch stretch(call.stretches);
  float size = 0.0f;
  stretch.each_of(stretch.in(call.x), [&](Run, Lanes<kRun> x) { size = largest_of(size, x); });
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
  Stretches stretches;
  Index seed;
  float fixed_scale;
};

KITCHEN_INLINE void quantize_int8(const ToInt8& call) {
  const Stretch stretch(call.stretches);
  const Row<Any> out = stretch.in(call.out);
  const float scale = call.scale.present() ? only_element(call.scale) : call.fixed_scale;
  stretch.each_of(stretch.in(call.x), [&](Run run, Lanes<kRun> x) {
    run.store(out, integer_codes<8>(x, scale, call.seed, stretch.row, run.first));
  });
  if (call.scale_out.present() && thread_in_grid() == 0) {
    store_scale(call.scale_out, 0, scale);
  }
}

}  // namespace kitchen::gpu
