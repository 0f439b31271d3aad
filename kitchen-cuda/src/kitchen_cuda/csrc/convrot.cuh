// ConvRot's 4-bit weights. A block takes a row, and rotates each group of it in passes over four
// elements that lie 1, 4, 16 and so on apart:
//
//   a, b, c, d  ->  (a + b) + (c - d),  (a + b) - (c - d),  (c + d) + (a - b),  (c + d) - (a - b)
#pragma once

#include "quant_scales.cuh"

namespace kitchen::gpu {

// A warp makes the passes within so many elements in its registers.
constexpr int kRotatedInWarp = kWarp * kRun;

struct Convrot {
  Tensor values, codes, scales;
  Tensor work;  // A row of fp32 for each block. If absent, that is in shared memory.
  Index first_row, group, seed;
  float factor;  // 1 / sqrt(group)

  KITCHEN_INLINE Index row() const { return first_row + blockIdx.x; }
  KITCHEN_INLINE Row<float> work_row() const {
    return work.present() ? Row<float>::of(work, blockIdx.x)
                          : Row<float>{dynamic_shared() + kSizesBytes};
  }
};

// Element i of a pass, of the four that `x(0)` to `x(3)` give.
template <class Source>
KITCHEN_INLINE auto rotated_four(int i, Source x) {
  const auto sum = x(i & 2) + x(i | 1), difference = x(~i & 2) - x((~i & 2) + 1);
  return i % 2 == 0 ? sum + difference : sum - difference;
}

// A pass whose four elements are in the lanes that differ in the bits `near` and `2 * near`.
KITCHEN_INLINE float rotated_across(float own, int near) {
  const float sign = threadIdx.x & near ? -1.0f : 1.0f, other = exchange(own, near);
  return fused(exchange((own - other) * sign, 2 * near), sign, own + other);
}

KITCHEN_INLINE Lanes<kRun> rotated_in_warp(Lanes<kRun> given, Index group) {
  auto x = Lanes<kRun>::of(
      [&](int i) { return rotated_four(i % 4, [&](int j) { return given[(i & 4) + j]; }); });
  if (group > 4) {
    unrolled<4>([&](int i) {
      const float sum = x[i] + x[i + 4], difference = exchange(x[i] - x[i + 4], 1);
      x.lane[i] = sum + difference, x.lane[i + 4] = sum - difference;
    });
  }
#pragma unroll 1
  for (int near = 2; near < kWarp && near * kRun < group; near *= 4) {
    x = Lanes<kRun>::of([&](int i) { return rotated_across(x[i], near); });
  }
  return x;
}

// Calls `body(run)` for this thread's runs of the block's row.
template <class Body>
KITCHEN_INLINE void each_own_run(Index width, Body body) {
#pragma unroll 1
  for (Index first = threadIdx.x * kRun; first < width; first += blockDim.x * kRun) {
    body(Run{first, width});
  }
}

// Gives `found` each of this thread's runs of the rotation of `decode(fetch(run))`. Only a group
// that is too long for a warp goes through the row of `work`.
template <class Fetch, class Decode, class Found>
KITCHEN_INLINE void rotate(const Convrot& call, Fetch fetch, Decode decode, Found found) {
  const Index width = call.values.width();
  const Index pieces = (width + kRotatedInWarp - 1) / kRotatedInWarp, warps = blockDim.x / kWarp;
  const Index steps = (pieces - threadIdx.x / kWarp + warps - 1) / warps;  // Alike within a warp.
  const bool is_long = call.group > kRotatedInWarp;
  const Row<float> work = call.work_row();
  each_run({threadIdx.x * kRun, width}, blockDim.x, steps, fetch, [&](Run run, auto fetched) {
    const Lanes<kRun> x = rotated_in_warp(decode(fetched), call.group);
    if (is_long) {
      work.store(At<kRun>{run.first}, x);
    } else if (run.first < width) {
      found(run, x * call.factor);
    }
  });
  if (!is_long) {
    return;
  }
  for (Index span = kRotatedInWarp;; span *= 4) {
    __syncthreads();
    if (span == call.group) {
      break;
    }
#pragma unroll 1
    for (Index index = threadIdx.x; index < width / 4; index += blockDim.x) {
      const Index first = 4 * index - 3 * (index & (span - 1));
      const auto x = Lanes<4>::of([&](int i) { return work[first + i * span]; });
      unrolled<4>([&](int i) {
        work.store(At<1>{first + i * span}, rotated_four(i, [&](int j) { return x[j]; }));
      });
    }
  }
  each_own_run(width, [&](Run run) { found(run, work(At<kRun>{run.first}) * call.factor); });
}

KITCHEN_INLINE void quantize_convrot(const Convrot& call) {
  const auto values = Row<Any>::of(call.values, call.row());
  const Row<float> work = call.work_row();
  float size = 0.0f;
  const auto fetch = [&](Run run) { return run.fetch(values); };
  const auto decode = [&](Fetched fetched) { return fetched.as(values.dtype); };
  rotate(call, fetch, decode, [&](Run run, Lanes<kRun> x) {
    size = largest_of(size, x);
    work.store(At<kRun>{run.first}, x);
  });
  const float scale = portable::int4_scale(largest_in_block(size));
  if (threadIdx.x == 0) {
    store_scale(call.scales, call.row(), scale);
  }
  const auto codes = Row<Any>::of(call.codes, call.row());
  each_own_run(call.values.width(), [&](Run run) {
    const Lanes<kRun> x = work(At<kRun>{run.first});
    run.store(codes, integer_codes<4>(x, scale, call.seed, call.row(), run.first));
  });
}

// rotated(codes) * scale + 0
KITCHEN_INLINE void dequantize_convrot(const Convrot& call) {
  const auto codes = Row<Any>::of(call.codes, call.row());
  const auto values = Row<Any>::of(call.values, call.row());
  const float scale = Row<Any>::of(call.scales, 0)[call.row()];
  const auto fetch = [&](Run run) { return run.codes<4>(codes); };
  const auto decode = [](Codes<4> fetched) { return fetched.integers(); };
  rotate(call, fetch, decode, [&](Run run, Lanes<kRun> x) { run.store(values, x * scale + 0.0f); });
}

}  // namespace kitchen::gpu
