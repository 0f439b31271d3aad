// The portable order of a long sum. Its terms are cut into 8 parts at floor(s * n / 8), and each
// part into leaves from its start. Leaves add left to right, and the parts join in a balanced tree.
// Terms of zero can change only the sign of a zero, so a sum ends with `+ 0`.
#pragma once

#include "indices.cuh"

namespace kitchen::gpu {

constexpr int kParts = 8;
constexpr int kLeafLength = 256;

struct Range {
  Index begin, end;
};

// Each part has the same number of slots for leaves, of which the last may be empty.
template <int Length>
struct Leaves {
  Index terms, per_part;

  KITCHEN_INLINE explicit Leaves(Index count)
      : terms(count),
        per_part(larger<Index>(1, (count + kParts * Length - 1) / (kParts * Length))) {}

  KITCHEN_INLINE Index slots() const { return kParts * per_part; }

  KITCHEN_INLINE Range at(Index part, Index leaf) const {
    const Index begin = part * terms / kParts + leaf * Length;
    return {begin, smaller(begin + Length, (part + 1) * terms / kParts)};
  }

  KITCHEN_INLINE Range operator[](Index slot) const {
    const Index leaf = take_digit(slot, per_part);
    return at(slot, leaf);
  }
};

// The whole sum in one thread. `sum_leaf(slot, range)` returns a leaf.
template <class V, class SumLeaf>
KITCHEN_INLINE V sum_in_order(Index terms, SumLeaf sum_leaf) {
  const Leaves<kLeafLength> leaves(terms);
  V one = 0.0f, two = 0.0f, four = 0.0f, sum = 0.0f;
#pragma unroll 1
  for (int part = 0; part < kParts; ++part) {
    sum = 0.0f;
    for (Index leaf = 0; leaf < leaves.per_part; ++leaf) {
      sum = sum + sum_leaf(part * leaves.per_part + leaf, leaves.at(part, leaf));
    }
    if (part % 2 == 0) {
      one = sum;
    } else if (part % 4 == 1) {
      two = one + sum;
    } else if (part == 3) {
      four = two + (one + sum);
    }
  }
  return four + (two + (one + sum)) + 0.0f;
}

}  // namespace kitchen::gpu
