// The register tile of every product: some rows, one vector wide.
//
// An element is one chain of fma in ascending k. Lanes run across the columns and never along k, so
// neither the tile's shape nor the vector's width can change a bit.
#pragma once

#include "simd/vec.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Each row takes two registers, and the operands take four.
constexpr int kTileRows = simd::kRegisters == 32 ? 12 : 6;
// The height of every tile is a multiple of this, so operands are padded to it.
constexpr int kTileStep = kTileRows / 3;

// The operands of a tile: `a[row * RowStride + k * a_step]`, and the vector at `b + k * b_step`.
struct Operands {
  const float* a;
  Index a_step;
  const float* b;
  Index b_step;
  Index length;
};

struct Idle {
  KITCHEN_INLINE void operator()() const {}
};

template <int Rows>
struct Tile {
  Vec rows[Rows];

  template <class Body>
  KITCHEN_INLINE void each(Body body) {
    unrolled<Rows>([&](auto row) KITCHEN_LAMBDA { body(Index{row}, rows[row]); });
  }

  // Calls `meanwhile()` once in four steps.
  template <Index RowStride, class Meanwhile = Idle>
  KITCHEN_INLINE void add_products(const Operands operands, Meanwhile meanwhile = {}) {
    const float* a = operands.a;
    const float* b = operands.b;
    const auto step = [&](int) KITCHEN_LAMBDA {
      const Vec right = load(b);
      each([&](Index row, Vec& sum) KITCHEN_LAMBDA {
        const simd::Register left = simd::splat(a[row * RowStride]);
        simd::accumulate(sum.low, left, right.low);
        simd::accumulate(sum.high, left, right.high);
      });
      a += operands.a_step;
      b += operands.b_step;
    };
    Index left = operands.length;
    for (; left >= 4; left -= 4) {
      meanwhile();
      unrolled<4>(step);
    }
    for (; left > 0; --left) {
      step(0);
    }
  }
};

// Calls `body(tile, first)` for tiles that cover `count` rows, and perhaps some padding. The lowest
// tile waits for the latency of fma, so it is avoided.
template <class Body>
KITCHEN_INLINE void for_each_tile(Index count, Body body) {
  Index steps = (count + kTileStep - 1) / kTileStep;
  Index first = 0;
  for (; steps >= 3 && steps != 4; steps -= 3, first += kTileRows) {
    body(Tile<kTileRows>{}, first);
  }
  for (; steps >= 2; steps -= 2, first += 2 * kTileStep) {
    body(Tile<2 * kTileStep>{}, first);
  }
  if (steps) {
    body(Tile<kTileStep>{}, first);
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
