// out = softmax(scores) @ v, for a tile of 64 queries, one block of 64 keys at a time.
#pragma once

#include "attention_fold.cuh"
#include "attention_tiles.cuh"
#include "teams.cuh"

namespace kitchen::gpu {

struct Attention {
  Problem problem;
  Tensor out, lse;
};

// The row sum of 64 weights, which 16 neighbouring threads hold.
KITCHEN_INLINE float sum_of_block(Lanes<4> x) {
  x = x + Lanes<4>::of([&](int i) { return exchange(x[i], 8); });
  return WithinWarp<4>::fold(x);
}

// `dots(tiles, q, k, first key)` returns the products of a block, from the rows that a thread
// loads.
template <class Dots>
KITCHEN_INLINE void attend(const Attention& call, const Queries& queries, Dots dots) {
  __shared__ Tiles::Memory memory;
  const Problem& problem = call.problem;
  const Index width = call.out.width();
  if (queries.count <= 0) {
    return;
  }
  Tiles tiles(memory, queries.count);
  const Row<Any> q = queries.row(problem.q, loaded_row());
  const Span keys = queries.keys();
  Weights folded[4];
  Tile<> sums[kChannelTiles] = {};

  for (int first = keys.begin; first < keys.end; first += kKeyBlock) {
    Tile<> weights = dots(tiles, q, queries.key_row(problem.k, problem.own_k, first, keys), first);
    Rescale rescales[4];
    unrolled<4>([&](int row) {
      Score scores[4];
      float block_peak = kLowest;
      unrolled<4>([&](int column) {
        scores[column] = queries.score(weights[row][column], row, column, first);
        block_peak = fmaxf(block_peak, scores[column].value);
      });
      block_peak = ceilf(largest<16>(block_peak));
      const auto powers =
          Lanes<4>::of([&](int i) { return portable::exp2(scores[i].value - block_peak); });
      weights[row] = Lanes<4>::of([&](int i) { return scores[i].seen ? powers[i] : kSkipped; });
      rescales[row] = folded[row].add({block_peak, sum_of_block(powers)});
    });
    tiles.set_weights(weights);
    const Row<Any> v = queries.key_row(problem.v, problem.own_v, first, keys);
    each_channel_tile(queries.first_channel, width, [&](int tile, Index channel) {
      Tile<> more{};
      tiles.add_weighted(more, v, channel, width);
      unrolled<4>([&](int row) { sums[tile][row] = rescales[row](sums[tile][row], more[row]); });
    });
  }

  unrolled<4>([&](int row) {
    const int index = tile_row() + row;
    if (index >= queries.count) {
      return;
    }
    each_channel_tile(queries.first_channel, width, [&](int tile, Index channel) {
      const auto result = [&](int i) { return folded[row].result(sums[tile][row][i]); };
      store_within(queries.row(call.out, index), channel + tile_column(), width,
                   Lanes<4>::of(result));
    });
    if (call.lse.present() && queries.first_channel + tile_column() == 0) {
      folded[row].store_lse(queries.row(call.lse, index));
    }
  });
}

KITCHEN_INLINE void attention(const Attention& call) {
  const Queries queries(call.problem, call.out.width());
  attend(call, queries, [&](Tiles& tiles, Row<Any> q, Row<Any> k, int) {
    return tiles.dots(q, k, call.problem.q.width());
  });
}

}  // namespace kitchen::gpu
