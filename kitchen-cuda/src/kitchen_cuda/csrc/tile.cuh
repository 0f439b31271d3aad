// Products in registers, for the matrix products and for attention. A block has 16 x 16 threads,
// and each holds 4 x 4 sums of every 64 x 64. Every sum is one chain of fma in ascending k.
#pragma once

#include "runs.cuh"

namespace kitchen::gpu {

constexpr int kTileThreads = 256;
constexpr int kTileSide = 64;

// The first of this thread's four rows, and of its four columns.
KITCHEN_INLINE int tile_row() { return threadIdx.x / 16 * 4; }
KITCHEN_INLINE int tile_column() { return threadIdx.x % 16 * 4; }

// An operand in shared memory, as fp32. The places in a line are permuted by k, so that threads
// that store down a column meet in no bank.
template <int Depth, int Size>
struct alignas(16) Panel {
  float values[Depth][Size];

  KITCHEN_INLINE float& at(int k, int i) { return values[k][i ^ (k & 24)]; }

  // Four neighbours in line `first + step`. Eight lines from a multiple of 8 are permuted alike.
  KITCHEN_INLINE Lanes<4> four(int first, int step, int i) {
    const float* const place = &at(first + step / 8 * 8, i) + step % 8 * Size;
    return Row<float>::value(Raw<16>::load(reinterpret_cast<const char*>(place)));
  }

  template <int N>
  KITCHEN_INLINE void put_across(int k, int first, Lanes<N> x) {
    Raw<4 * N> raw;
    unrolled<N>([&](int i) { raw.word[i] = to_bits(x[i]); });
    raw.store(reinterpret_cast<char*>(&at(k, first)));
  }

  // `first` is a multiple of 8.
  KITCHEN_INLINE void put_down(int first, int i, Lanes<8> x) {
    float* const top = &at(first, i);
    unrolled<8>([&](int k) { top[k * Size] = x[k]; });
  }
};

// A factor that takes its term out of the chain, even where the other factor is NaN. Factors that
// count go through `counted`, which turns -0 into +0.
constexpr float kSkipped = -0.0f;
KITCHEN_INLINE float counted(float factor) { return factor + 0.0f; }

KITCHEN_INLINE Lanes<4> fused_or_skipped(float factor, Lanes<4> x, Lanes<4> sums) {
  const Lanes<4> after = fused(factor, x, sums);
  const bool counts = to_bits(factor) != to_bits(kSkipped);
  return Lanes<4>::of([&](int i) { return counts ? after[i] : sums[i]; });
}

// A thread's share of a square of `Size` rows and columns.
template <int Size = kTileSide>
struct alignas(16) Tile {
  static constexpr int kGroups = Size / kTileSide;
  static constexpr int kRows = 4 * kGroups;

  Lanes<4> sums[kRows][kGroups];

  KITCHEN_INLINE Lanes<4>& operator[](int row) { return sums[row][0]; }

  // Calls `body(row, group)` for each four sums.
  template <class Body>
  KITCHEN_INLINE static void each(Body body) {
    unrolled<kRows>([&](int row) { unrolled<kGroups>([&](int group) { body(row, group); }); });
  }

  // Goes on with the chains. With `Skips`, `left` may hold kSkipped.
  template <bool Skips = false, int Depth>
  KITCHEN_INLINE void add_products(Panel<Depth, Size>& left, Panel<Depth, Size>& right) {
#pragma unroll 1
    for (int first = 0; first < Depth; first += 16) {
      unrolled<16>([&](int step) {
        Lanes<4> a[kGroups], b[kGroups];
        unrolled<kGroups>([&](int group) {
          a[group] = left.four(first, step, group * kTileSide + tile_row());
          b[group] = right.four(first, step, group * kTileSide + tile_column());
        });
        each([&](int row, int group) {
          const float factor = a[row / 4][row % 4];
          Lanes<4>& own = sums[row][group];
          own = Skips ? fused_or_skipped(factor, b[group], own) : fused(factor, b[group], own);
        });
      });
    }
  }
};

}  // namespace kitchen::gpu
