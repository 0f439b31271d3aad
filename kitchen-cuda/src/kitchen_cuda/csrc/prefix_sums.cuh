// Sums of a list of counts, by one warp.
#pragma once

#include "indices.cuh"

namespace kitchen::gpu {

KITCHEN_INLINE Index exchange_index(Index value, int lanes) {
  const auto half = [&](int shift) -> unsigned long long {
    return to_bits(exchange(from_bits(static_cast<unsigned>(value >> shift)), lanes));
  };
  const unsigned long long low = half(0), high = half(32);
  return static_cast<Index>(high << 32 | low);
}

// Calls `found(i, count(0) + ... + count(i))` for each i below `length`, and returns the total to
// all lanes.
template <class Count, class Found>
KITCHEN_INLINE Index prefix_sums(Index length, Count count, Found found) {
  const int lane = threadIdx.x % kWarp;
  Index before = 0;
#pragma unroll 1
  for (Index i = lane; i - lane < length; i += kWarp) {
    Index total = i < length ? count(i) : 0, up_to_own = total;
#pragma unroll 1
    for (int lanes = 1; lanes < kWarp; lanes *= 2) {
      const Index other = exchange_index(total, lanes);
      up_to_own += lane & lanes ? other : 0;
      total += other;
    }
    if (i < length) {
      found(i, before + up_to_own);
    }
    before += total;
  }
  return before;
}

}  // namespace kitchen::gpu
