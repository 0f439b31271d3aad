// How the blocks of 64 keys make a query's result. docs/numerics.md has each operation.
//
// A block has its own peak, an integer, and its own sums about that peak. Blocks fold left to right
// by exact powers of two.
#pragma once

#include "rows.cuh"

namespace kitchen::gpu {

// Joins a sum over the earlier blocks and one over the next.
struct Rescale {
  float earlier, next;

  template <class V>
  KITCHEN_INLINE V operator()(V sum, V more) const {
    return fused(more, V(next), sum * earlier);
  }
};

// The peak of some keys, and the sum of their weights.
struct alignas(8) Weights {
  float peak = kLowest, total = 0.0f;

  KITCHEN_INLINE Rescale add(Weights block) {
    const float both = greater(peak, block.peak);
    const Rescale rescale{portable::exp2(peak - both), portable::exp2(block.peak - both)};
    *this = {both, rescale(total, block.total)};
    return rescale;
  }

  KITCHEN_INLINE float result(float sum) const { return total <= 0.0f ? 0.0f : sum / total + 0.0f; }

  KITCHEN_INLINE void store_lse(Row<Any> place) const {
    Row<float>{place.data}.store(At<1>{0}, fused(peak, portable::kLn2, portable::log(total)));
  }
};

}  // namespace kitchen::gpu
