// out = softmax(scores) @ v, one block of 64 keys at a time. docs/numerics.md has each operation.
//
// A block of keys has its own peak, an integer, and its own sums about that peak. Blocks fold left
// to right by exact powers of two.
#pragma once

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

KITCHEN_INLINE void attention(const Attention& call) {
  __shared__ Tiles::Memory memory;
  const Problem& problem = call.problem;
  const Index width = call.out.width();
  const Queries queries(problem, width);
  if (queries.count <= 0) {
    return;
  }
  Tiles tiles(memory, queries.count);
  const Row<Any> q = queries.row(problem.q, loaded_row());
  const Span keys = queries.keys();
  Lanes<4> peaks = kLowest, totals = 0.0f;
  Tile<> sums[kChannelTiles] = {};

  for (int first = keys.begin; first < keys.end; first += kKeyBlock) {
    Tile<> weights =
        tiles.dots(q, queries.key_row(problem.k, problem.own_k, first, keys), problem.q.width());
    Lanes<4> old_factors, block_factors;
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
      const float peak = greater(peaks[row], block_peak);
      old_factors.lane[row] = portable::exp2(peaks[row] - peak);
      block_factors.lane[row] = portable::exp2(block_peak - peak);
      peaks.lane[row] = peak;
      totals.lane[row] =
          fused(sum_of_block(powers), block_factors[row], totals[row] * old_factors[row]);
    });
    tiles.set_weights(weights);
    const Row<Any> v = queries.key_row(problem.v, problem.own_v, first, keys);
    each_channel_tile(queries.first_channel, width, [&](int tile, Index channel) {
      Tile<> more{};
      tiles.add_weighted(more, v, channel, width);
      unrolled<4>([&](int row) {
        sums[tile][row] = fused(more[row], block_factors[row], sums[tile][row] * old_factors[row]);
      });
    });
  }

  unrolled<4>([&](int row) {
    const int index = tile_row() + row;
    if (index >= queries.count) {
      return;
    }
    const float total = totals[row];
    each_channel_tile(queries.first_channel, width, [&](int tile, Index channel) {
      const auto result = [&](int i) { return total <= 0.0f ? 0.0f : sums[tile][row][i] / total; };
      store_within(queries.row(call.out, index), channel + tile_column(), width,
                   Lanes<4>::of(result) + 0.0f);
    });
    if (call.lse.present() && queries.first_channel + tile_column() == 0) {
      Row<float>{queries.row(call.lse, index).data}.store(
          At<1>{0}, fused(peaks[row], portable::kLn2, portable::log(total)));
    }
  });
}

}  // namespace kitchen::gpu
