// The threads that share a row, and its sums in the portable order: element i goes to lane
// `i mod 32` in ascending order, and the lanes fold as 16, 8, 4, 2, 1.
//
//   each(width, body)       calls `body(at)` for this thread's share of the row
//   sum<K>(width, body)     returns K sums to all threads; `body(at, sums)` adds to them
//   keep<T>(width, source, finish)
//                           returns a row that reads as `finish(source(at), at)`, perhaps from
//                           shared memory. `source` has no branch, so its loads can overlap.
#pragma once

#include "rows.cuh"

namespace kitchen::gpu {

constexpr int kLoadsAtOnce = 4;

struct AsItIs {
  template <int N>
  KITCHEN_INLINE Lanes<N> operator()(Lanes<N> x, At<N>) const {
    return x;
  }
};

// A part of a warp that holds the 32 lanes of a sum, N in each thread. It reads its row where it
// lies, so later passes come from the L1 cache. All threads of a warp must call `sum`: a team with
// no row takes a width of 0.
template <int N>
struct WithinWarp {
  static constexpr int kThreads = kWarp / N;

  KITCHEN_INLINE static Index number() { return thread_in_grid() / kThreads; }
  KITCHEN_INLINE static bool leads() { return threadIdx.x % kThreads == 0; }

  template <int Steps = 1, class Body>
  KITCHEN_INLINE static void each(Index width, Body body) {
    Index index = threadIdx.x % kThreads * N;
#pragma unroll 1
    for (; Steps > 1 && index + (Steps - 1) * kWarp < width; index += Steps * kWarp) {
      unrolled<Steps>([&](int step) { body(At<N>{index + step * kWarp}); });
    }
#pragma unroll 1
    for (; index < width; index += kWarp) {
      body(At<N>{index});
    }
  }

  KITCHEN_INLINE static float fold(Lanes<N> x) {
#pragma unroll
    for (int threads = kThreads / 2; threads > 0; threads /= 2) {
      x = x + Lanes<N>::of([&](int i) { return exchange(x[i], threads); });
    }
#pragma unroll
    for (int half = N / 2; half > 0; half /= 2) {
      x = Lanes<N>::of([&](int i) { return x[i] + x[i ^ half]; });
    }
    return x[0];
  }

  template <int K, class Body>
  KITCHEN_INLINE static Lanes<K> sum(Index width, Body body) {
    Lanes<N> sums[K] = {};
    each<kLoadsAtOnce>(width, [&](At<N> at) { body(at, sums); });
    return Lanes<K>::of([&](int k) { return fold(sums[k]); });
  }

  template <class T, class Source, class Finish = AsItIs>
  KITCHEN_INLINE static auto keep(Index, Source source, Finish finish = {}) {
    return [=](At<N> at) { return finish(source(at), at); };
  }
};

using Warp = WithinWarp<1>;
// For rows as short as a head. A warp of these has eight rows on their way at once.
using Quad = WithinWarp<8>;

// The largest of a number in each of so many neighbouring threads. None is NaN.
template <int Threads = kWarp>
KITCHEN_INLINE float largest(float x) {
#pragma unroll
  for (int lanes = Threads / 2; lanes > 0; lanes /= 2) {
    x = fmaxf(x, exchange(x, lanes));
  }
  return x;
}

// A whole block, of one warp or more. The order lets no more than 32 threads add, which are too few
// to keep the memory busy. So all threads bring the row into shared memory, and one warp adds.
class Block {
 public:
  // Shared memory holds this many bytes for the sums, and then each row that is kept.
  static constexpr int kHeader = 16;

  KITCHEN_INLINE static Index number() { return blockIdx.x; }
  KITCHEN_INLINE static bool leads() { return threadIdx.x == 0; }

  template <class Body>
  KITCHEN_INLINE static void each(Index width, Body body) {
#pragma unroll 1
    for (int index = threadIdx.x * 8; index < static_cast<int>(width); index += blockDim.x * 8) {
      body(At<8>{index});
    }
  }

  template <int K, class Body>
  KITCHEN_INLINE static Lanes<K> sum(Index width, Body body) {
    static_assert(K * sizeof(float) <= kHeader);
    float* const totals = reinterpret_cast<float*>(dynamic_shared());
    __syncthreads();  // The rows are complete, and the last totals have been read.
    if (threadIdx.x < kWarp) {
      Lanes<1> sums[K] = {};
#pragma unroll 8
      for (int index = threadIdx.x; index < static_cast<int>(width); index += kWarp) {
        body(At<1>{index}, sums);
      }
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const float total = Warp::fold(sums[k]);
        if (leads()) {
          totals[k] = total;
        }
      }
    }
    __syncthreads();
    return Lanes<K>::of([&](int k) { return totals[k]; });
  }

  template <class T, class Source, class Finish = AsItIs>
  KITCHEN_INLINE Row<T> keep(Index width, Source source, Finish finish = {}) {
    const Row<T> kept{dynamic_shared() + used_};
    used_ += static_cast<int>(width * sizeof(T));
    const int step = blockDim.x * 8, last = static_cast<int>(width) - 8;
#pragma unroll 1
    for (int first = threadIdx.x * 8; first <= last; first += kLoadsAtOnce * step) {
      Lanes<8> values[kLoadsAtOnce];
      unrolled<kLoadsAtOnce>(
          [&](int load) { values[load] = source(At<8>{smaller(first + load * step, last)}); });
      unrolled<kLoadsAtOnce>([&](int load) {
        if (const At<8> at{first + load * step}; at.index <= last) {
          kept.store(at, finish(values[load], at));
        }
      });
    }
    return kept;
  }

 private:
  int used_ = kHeader;
};

}  // namespace kitchen::gpu
