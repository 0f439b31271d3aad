// What the quantizers share: the largest magnitude among threads, and integer codes.
#pragma once

#include "runs.cuh"
// The shared headers need the prelude first.
#include "kitchen/integer_codes.h"
#include "kitchen/small_floats.h"

namespace kitchen::gpu {

// Shared memory starts with a number for each warp of a block.
constexpr int kSizesBytes = 32;

// All largest magnitudes start at 0, and keep a NaN.
KITCHEN_INLINE float largest_of(float so_far, Lanes<kRun> x) {
  unrolled<kRun>([&](int i) { so_far = largest_magnitude(so_far, x[i]); });
  return so_far;
}

// Among neighbouring threads of a warp, whose number is a power of two.
KITCHEN_INLINE float largest_in_warp(float size, int threads = kWarp) {
  for (int lanes = threads / 2; lanes > 0; lanes /= 2) {
    size = largest_magnitude(size, exchange(size, lanes));
  }
  return size;
}

// A kernel may call it once.
KITCHEN_INLINE float largest_in_block(float size) {
  float* const of_warps = reinterpret_cast<float*>(dynamic_shared());
  size = largest_in_warp(size);
  if (threadIdx.x % kWarp == 0) {
    of_warps[threadIdx.x / kWarp] = size;
  }
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) {
    size = largest_magnitude(size, of_warps[warp]);
  }
  return size;
}

// The codes of `x / scale`, which starts in this row and column. A seed of 0 rounds to nearest.
template <int Bits>
KITCHEN_INLINE Codes<Bits> integer_codes(Lanes<kRun> x, float scale, Index seed, Index row,
                                         Index column) {
  constexpr portable::CodeRange kRange = Bits == 8 ? portable::kInt8Codes : portable::kInt4Codes;
  const auto ratios = Lanes<kRun>::of([&](int i) { return x[i] / scale; });
  const auto low_bits = [](float code) { return to_bits(code + portable::kRounder); };
  if (seed == 0) {
    return Codes<Bits>::of(
        [&](int i) { return low_bits(portable::nearest_code(ratios[i], kRange)); });
  }
  const unsigned key = portable::row_key(static_cast<unsigned>(seed), row);
  return Codes<Bits>::of([&](int i) {
    return low_bits(portable::noisy_code(ratios[i], kRange, portable::noise(key, column + i)));
  });
}

KITCHEN_INLINE float only_element(const Tensor& tensor) {
  return Row<Any>::at_offset(tensor, 0)[0];
}

KITCHEN_INLINE void store_scale(const Tensor& dense, Index index, float scale) {
  Row<float>{dense.data}.store(At<1>{index}, scale);
}

}  // namespace kitchen::gpu
