// Arithmetic on indices.
#pragma once

#include "prelude.cuh"

namespace kitchen::gpu {

template <class T>
KITCHEN_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
KITCHEN_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <int N, class Body>
KITCHEN_INLINE void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    body(i);
  }
}

// Every grid and every block has one axis.
KITCHEN_INLINE Index thread_in_grid() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }

// Divides `number` by `size` and returns the remainder. A GPU has no instruction for it, so the
// common case of a first row is set apart.
KITCHEN_INLINE Index take_digit(Index& number, Index size) {
  const Index rest = number < size ? 0 : number / size;
  const Index digit = number - rest * size;
  number = rest;
  return digit;
}

// How many of the first `count` numbers pass a test, which holds up to some number and no further.
template <class Test>
KITCHEN_INLINE Index count_while(Index count, Test test) {
  Index passed = 0;
  while (passed < count) {
    const Index middle = (passed + count) / 2;
    if (test(middle)) {
      passed = middle + 1;
    } else {
      count = middle;
    }
  }
  return passed;
}

}  // namespace kitchen::gpu
