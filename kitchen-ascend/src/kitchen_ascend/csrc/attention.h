// out = softmax(scores) @ v, on the vector unit.
//
// Each block of 64 keys is summed about its own maximum, taken as an integer, and the blocks fold
// left to right by exact powers of two. So a query has the same bits in prefill and in decode.
#pragma once

#include "attention_scores.h"

namespace kitchen::npu {

struct Attention {
  Problem problem;
  Tensor out, lse;
  Index tasks;
};

KITCHEN_INLINE void attend(Core& core, const Attention& call, const QueryTask& task) {
  const Problem& problem = call.problem;
  Queries queries(core, problem, task.sequence, task.head, task.rows, true);
  const KeyRows values = queries.key_rows(problem.v, problem.own_v);
  Vec peak = filled(core, {1, kQueries}, kLowest), total = filled(core, {1, kQueries}, 0.0f);
  Vec sums[kChannels / kLanes];
  for (const Piece tile : task.tiles()) {
    sums[task.index_of(tile)] = filled(core, {tile.count, kQueries}, 0.0f);
  }

  for (Blocks blocks(problem, queries); blocks.remain();) {
    Block block(blocks);
    Mask seen[2];
    for (int side = 0; side < block.halves(); ++side) {
      Scores scores = queries.scores(block.keys[side]);
      seen[side] = scores.seen;
      block.weights[side] = select(scores.seen, moved(scores.values), kLowest);
    }
    const Vec own_peak = ceiling(block.reduced<Op::kMax>());
    for (int side = 0; side < block.halves(); ++side) {
      Vec& t = block.weights[side];
      t = moved(t) - repeated(own_peak, block.keys[side].count);
      t = weights_where(seen[side], portable::exp2(Vec(moved(t))));
    }
    const Vec joint = greater(peak, own_peak);
    const Vec earlier = portable::exp2(peak - joint), own = portable::exp2(own_peak - joint);
    peak = joint;
    total = fused(block.reduced<Op::kAdd>(), own, moved(total) * earlier);
    for (const Piece tile : task.tiles()) {
      Vec& sum = sums[task.index_of(tile)];
      sum = moved(sum) * repeated(earlier, tile.count);
      Vec of_block = block.sum_of(queries, values, tile);
      sum = fused(moved(of_block), repeated(own, tile.count), moved(sum));
    }
  }

  const Matrix out = queries.in(call.out).transposed();
  for (const Piece tile : task.tiles()) {
    const Vec totals = repeated(total, tile.count);
    store(out.at(tile.first, 0),
          select(~(totals == 0.0f), moved(sums[task.index_of(tile)]) / totals + 0.0f, 0.0f),
          task.rows.count);
  }
  if (call.lse.present() && task.channels.first == 0) {
    store(queries.in(call.lse).transposed(), fused(peak, portable::kLn2, logarithm(total)),
          task.rows.count);
  }
}

KITCHEN_INLINE void attention(const Attention& call) {
  Core core;
  for (const Index index : own_tasks(call.tasks)) {
    const QueryTask task(call.problem, index, call.out.width());
    if (task.rows.count > 0) {
      attend(core, call, task);
    }
  }
}

}  // namespace kitchen::npu
