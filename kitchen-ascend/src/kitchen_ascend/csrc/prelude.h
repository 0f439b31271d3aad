// What every kernel needs: the vendor's API, the shared descriptors, and loops over indices.
//
// The kernels use no lambda, no recursion and no standard header, since the vendor's own device
// code has none.
#pragma once

#include "kernel_operator.h"

#define KITCHEN_INLINE __aicore__ inline
// For large functions with many callers. Inlined, they would make a kernel several times larger.
#define KITCHEN_CALLED __aicore__ static __attribute__((noinline, unused))

#include "kitchen/descriptors.h"

namespace kitchen::npu {

namespace ac = AscendC;

constexpr int kRank = 8;
using Tensor = TensorArg<kRank>;

template <class T>
KITCHEN_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
KITCHEN_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
KITCHEN_INLINE T divide_up(T count, int size) {
  return (count + size - 1) / size;
}

template <class T>
KITCHEN_INLINE T round_up(T count, int size) {
  return divide_up(count, size) * size;
}

template <class T>
KITCHEN_INLINE T&& moved(T& value) {
  return static_cast<T&&>(value);
}

// Divides `number` by `size` and returns the remainder.
KITCHEN_INLINE Index take_digit(Index& number, Index size) {
  const Index digit = number % size;
  number /= size;
  return digit;
}

// A device assert. What the user's data names is checked before it becomes an address.
KITCHEN_INLINE void require(bool holds) {
  if (!holds) {
    ac::Trap();
  }
}

struct Piece {
  Index first;
  int count;

  KITCHEN_INLINE Index end() const { return first + count; }
};

// Piece `index` of `total` elements.
KITCHEN_INLINE Piece piece_of(Index total, int size, Index index) {
  return {index * size, static_cast<int>(smaller<Index>(size, total - index * size))};
}

// The indices from `first` to `limit`, `size` at a time.
struct Pieces {
  Index first, limit;
  int size;

  KITCHEN_INLINE Pieces begin() const { return *this; }
  KITCHEN_INLINE Index end() const { return limit; }
  KITCHEN_INLINE bool operator!=(Index last) const { return first < last; }
  KITCHEN_INLINE void operator++() { first += size; }
  KITCHEN_INLINE Piece operator*() const {
    return {first, static_cast<int>(smaller<Index>(size, limit - first))};
  }
};

KITCHEN_INLINE Pieces pieces(Index total, int size) { return {0, total, size}; }

// This core's share of a launch's tasks.
struct Tasks {
  Index next, limit;

  KITCHEN_INLINE Tasks begin() const { return *this; }
  KITCHEN_INLINE Index end() const { return limit; }
  KITCHEN_INLINE bool operator!=(Index last) const { return next < last; }
  KITCHEN_INLINE void operator++() { next += ac::GetBlockNum(); }
  KITCHEN_INLINE Index operator*() const { return next; }
};

KITCHEN_INLINE Tasks own_tasks(Index count) { return {ac::GetBlockIdx(), count}; }

}  // namespace kitchen::npu
