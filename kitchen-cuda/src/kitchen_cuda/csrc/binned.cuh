// The sums of kitchen/binned_sum.h. A thread has one.
#pragma once

#include "rows.cuh"
// The shared headers need the prelude first.
#include "kitchen/binned_sum.h"

namespace kitchen::gpu {

struct BinnedSums {
  Tensor highs, lows, bins;
  Tensor floats;  // The addends, or the totals.
};

template <class T>
KITCHEN_INLINE T& entry(const Tensor& vector, Index index) {
  return reinterpret_cast<T*>(vector.data)[index * vector.step()];
}

KITCHEN_INLINE BinnedSum<OneNumber> sum_at(const BinnedSums& call, Index index) {
  return {entry<Index>(call.highs, index), entry<Index>(call.lows, index),
          entry<signed char>(call.bins, index)};
}

KITCHEN_INLINE void binned_add(const BinnedSums& call) {
  const Index index = thread_in_grid();
  if (index >= call.highs.width()) {
    return;
  }
  BinnedSum<OneNumber> sum = sum_at(call, index);
  for (Index row = 0; row < call.floats.shape[kRank - 2]; ++row) {
    const Index offset = row * call.floats.strides[kRank - 2] + index * call.floats.step();
    sum.add(reinterpret_cast<const float*>(call.floats.data)[offset]);
  }
  entry<Index>(call.highs, index) = sum.high;
  entry<Index>(call.lows, index) = sum.low;
  entry<signed char>(call.bins, index) = static_cast<signed char>(sum.bin);
}

KITCHEN_INLINE void binned_total(const BinnedSums& call) {
  const Index index = thread_in_grid();
  if (index < call.highs.width()) {
    Row<Any>::of(call.floats, 0).store(At<1>{index}, sum_at(call, index).total());
  }
}

}  // namespace kitchen::gpu
