// Attention whose scores are sums of products of int8, which dp4a makes four at a time:
//
//   t = (sum * key's scale) * (query's scale * factor)
#pragma once

#include "attention.cuh"

namespace kitchen::gpu {

// Each four codes of q and k pass through the tiles as the bits of one fp32.
struct Int8Attention {
  Attention attention;  // Its factor is 1.
  Tensor query_scales, key_scales;
  float factor;
};

struct CodeTile {
  int sums[4][4];

  template <int Depth>
  KITCHEN_INLINE void add_products(Panel<Depth, kTileSide>& left, Panel<Depth, kTileSide>& right) {
#pragma unroll 1
    for (int first = 0; first < Depth; first += 8) {
      unrolled<8>([&](int step) {
        const Lanes<4> a = left.four(first, step, tile_row());
        const Lanes<4> b = right.four(first, step, tile_column());
        unrolled<4>([&](int row) {
          unrolled<4>([&](int i) {
            sums[row][i] = add_byte_products(to_bits(a[row]), to_bits(b[i]), sums[row][i]);
          });
        });
      });
    }
  }
};

KITCHEN_INLINE void int8_attention(const Int8Attention& call) {
  const Problem& problem = call.attention.problem;
  const Queries queries(problem, call.attention.out.width());
  const auto factors = Lanes<4>::of([&](int row) {
    const Row<float> scale{queries.row(call.query_scales, tile_row() + row).data};
    return scale ? scale[0] * call.factor : 0.0f;
  });
  const Row<float> key_scales{row_of(call.key_scales, queries.key_head(), 0).data};
  attend(call.attention, queries, [&](Tiles& tiles, Row<Any> q, Row<Any> k, int first) {
    const auto scales = Lanes<4>::of([&](int i) {
      return key_scales[smaller<Index>(first + tile_column() + i, problem.keys - 1)];
    });
    const CodeTile exact = tiles.dots<CodeTile>(q, k, problem.q.width());
    Tile<> scores;
    unrolled<4>([&](int row) {
      const auto sums = Lanes<4>::of([&](int i) { return static_cast<float>(exact.sums[row][i]); });
      scores[row] = sums * scales * factors[row];
    });
    return scores;
  });
}

}  // namespace kitchen::gpu
