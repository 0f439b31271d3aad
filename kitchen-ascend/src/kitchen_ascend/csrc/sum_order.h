// The order of a sum that tensor parallelism may shard (docs/numerics.md): 8 parts, in which leaves
// add left to right, joined in a balanced tree.
#pragma once

#include "prelude.h"

namespace kitchen::npu {

constexpr int kParts = 8;
constexpr int kLeaf = 256;

// The leaves of one part.
KITCHEN_INLINE Pieces leaves_of(Index terms, Index part, Index parts = kParts, int leaf = kLeaf) {
  return {part * terms / parts, (part + 1) * terms / parts, leaf};
}

// Takes 1, 2, 4 or 8 parts in order. A `Value` joins another by `+`.
template <class Value>
class Tree {
  Value waiting_[4];
  int taken_ = 0, height_ = 0;

 public:
  KITCHEN_INLINE void take(Value part) {
    for (int earlier = taken_++; earlier % 2 == 1; earlier /= 2) {
      part = moved(waiting_[--height_]) + moved(part);
    }
    waiting_[height_++] = moved(part);
  }

  KITCHEN_INLINE Value root() { return moved(waiting_[0]); }
};

}  // namespace kitchen::npu
