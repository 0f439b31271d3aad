// The gradients of attention. Each has tasks of its own that make the scores again, so no two cores
// add to one element.
//
//   p = 2^(score - lse)      ds = p * (grad . v - grad . out + grad_lse)
//   grad_q = scale * ds @ k      grad_k = scale * ds.T @ q      grad_v = p.T @ grad
//
// grad_q adds its blocks of keys left to right. For each query head, grad_k and grad_v are one
// chain over all queries. The heads that share a key then add left to right.
#pragma once

#include "attention_scores.h"
#include "tiling.h"

namespace kitchen::npu {

struct Deltas {
  Tensor grad, grad_lse, out, lse;
  Tensor counted_lse, delta;
  Tiling tiling;
};

// Padding may hold NaN, so a query with no upstream gradient is left out, by an LSE of -infinity.
KITCHEN_INLINE void attention_deltas(const Deltas& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Piece rows = call.tiling.band(task);
    const Shape shape = call.tiling.shape(rows);
    Band<1> grad(core, Matrix::of(call.grad, rows.first), shape, call.tiling.width);
    Band<1> out(core, Matrix::of(call.out, rows.first), shape, call.tiling.width);
    RowSum products(core, rows.count), sizes(core, rows.count);
    for (const Piece piece : grad.tiles()) {
      const Vec upstream = grad[piece];
      products.take_products(upstream, out[piece], piece.count);
      sizes.take(magnitude(upstream), piece.count);
    }
    Vec delta = products.result(), size = sizes.result();
    if (call.grad_lse.present()) {
      const Vec grad_lse = load_column(core, Matrix::of(call.grad_lse, rows.first), rows.count);
      delta = moved(delta) - grad_lse;
      size = moved(size) + magnitude(grad_lse);
    }
    const Vec lse = load_column(core, Matrix::of(call.lse, rows.first), rows.count);
    store(Matrix::of(call.counted_lse, rows.first), select(~(size == 0.0f), lse, -kInfinity), 1);
    store(Matrix::of(call.delta, rows.first), delta, 1);
  }
}

enum class Of : Index { kQueries, kKeys, kValues, kScores };

struct AttentionBackward {
  Problem problem;
  Tensor grad, lse, delta, out;
  Of what;
  Index tasks;
  // For the keys: `out` holds this many from this place, and so many responses share them.
  Index first_key, keys, sharers;
};

// What each key and query add to the gradient: p for that of v, and otherwise ds.
KITCHEN_INLINE Vec gradient_weights(const AttentionBackward& call, Queries& queries,
                                    const Keys& keys) {
  Scores scores = queries.scores(keys);
  Vec lse = repeated(queries.row_of(call.lse), keys.count);
  const Mask counts = scores.seen & ~(lse == -kInfinity);
  Vec weights = portable::exp2(lesser(0.0f, fused(moved(lse), -kLog2E, moved(scores.values))));
  if (call.what != Of::kValues) {
    Vec dp =
        queries.products(keys, queries.key_rows(call.problem.v, call.problem.own_v), call.grad);
    weights = moved(weights) * (moved(dp) - repeated(queries.row_of(call.delta), keys.count));
    if (call.problem.caps && call.what != Of::kScores) {
      weights = moved(weights) * fused(-scores.capped, scores.capped, 1.0f);
    }
  }
  return weights_where(counts, moved(weights));
}

KITCHEN_INLINE void attention_query_gradient(const AttentionBackward& call) {
  Core core;
  const Problem& problem = call.problem;
  for (const Index index : own_tasks(call.tasks)) {
    const QueryTask task(problem, index, call.out.width());
    if (task.rows.count <= 0) {
      continue;
    }
    Queries queries(core, problem, task.sequence, task.head, task.rows, false);
    Vec sums[kChannels / kLanes];
    for (const Piece tile : task.tiles()) {
      sums[task.index_of(tile)] = filled(core, {tile.count, kQueries}, 0.0f);
    }
    for (Blocks blocks(problem, queries); blocks.remain();) {
      Block block(blocks);
      for (int side = 0; side < block.halves(); ++side) {
        block.weights[side] = gradient_weights(call, queries, block.keys[side]);
      }
      for (const Piece tile : task.tiles()) {
        Vec& sum = sums[task.index_of(tile)];
        sum = moved(sum) + block.sum_of(queries, queries.key_rows(problem.k, problem.own_k), tile);
      }
    }
    for (const Piece tile : task.tiles()) {
      store(queries.in(call.out).transposed().at(tile.first, 0),
            moved(sums[task.index_of(tile)]) * problem.scale + 0.0f, task.rows.count);
    }
  }
}

// Finishes some channels of the gradient of a stretch of keys, or all the gradients of its scores.
class KeyTask {
  static constexpr int kTiles = kChannels / kRepeat;

  Core& core_;
  const AttentionBackward& call_;
  Piece channels_, places_;
  Sequence sequence_;
  Head head_;

  KITCHEN_INLINE Pieces tiles() const { return {channels_.first, channels_.end(), kRepeat}; }
  KITCHEN_INLINE Index index_of(Piece tile) const {
    return (tile.first - channels_.first) / kRepeat;
  }

  KITCHEN_INLINE void store_scores(const Keys& keys, Head head) {
    for (const Piece rows : pieces(sequence_.queries, kQueries)) {
      Queries queries(core_, call_.problem, sequence_, head, rows, false);
      const Vec ds = keys.count > 0 ? gradient_weights(call_, queries, keys) + 0.0f : Vec();
      keys.store_in(core_, queries.in(call_.out).transposed(), places_, ds, rows.count);
    }
  }

  KITCHEN_INLINE void add_head(Vec (&sums)[kTiles], const Keys& keys, Head head) {
    const Problem& problem = call_.problem;
    Vec chains[kTiles];
    for (const Piece tile : tiles()) {
      chains[index_of(tile)] = filled(core_, {keys.count, kRepeat}, 0.0f);
    }
    const Index first = problem.causal ? keys.places[0] + sequence_.queries - sequence_.keys : 0;
    for (const Piece rows : Pieces{larger<Index>(0, first), sequence_.queries, kQueries}) {
      Queries queries(core_, problem, sequence_, head, rows, false);
      if (queries.begin >= keys.first_number + keys.count) {
        break;
      }
      const Vec weights =
          transposed(gradient_weights(call_, queries, keys), {0, rows.count}, kLanes);
      const Matrix factors = queries.in(call_.what == Of::kValues ? call_.grad : problem.q);
      for (const Piece tile : tiles()) {
        for (const Piece some : pieces(rows.count, kMostRows)) {
          add_products(
              chains[index_of(tile)], weights,
              load(core_, factors.at(some.first, tile.first), {some.count, kRepeat}, tile.count),
              tile.count, Skips::kLeft, static_cast<int>(some.first));
        }
      }
    }
    for (const Piece tile : tiles()) {
      sums[index_of(tile)] = moved(sums[index_of(tile)]) + moved(chains[index_of(tile)]);
    }
  }

 public:
  KITCHEN_INLINE KeyTask(Core& core, const AttentionBackward& call, Index task)
      : core_(core), call_(call) {
    const Problem& problem = call.problem;
    const Index width = call.what == Of::kScores ? 1 : call.out.width();
    channels_ = piece_of(width, kChannels, take_digit(task, divide_up(width, kChannels)));
    head_.head = take_digit(task, problem.key_heads);
    head_.response = take_digit(task, call.out.shape[kRank - 4]);
    sequence_ = problem.sequence_of(task, problem.key_starts, call.keys, kKeys);
    head_.batch = sequence_.batch;
    places_ = piece_of(problem.key_starts.present() ? sequence_.keys : call.keys, kKeys, task);
    places_.first += call.first_key;
  }

  KITCHEN_INLINE void run() {
    if (places_.count <= 0) {
      return;
    }
    const Problem& problem = call_.problem;
    Index place = places_.first;
    const Keys keys(core_, Matrix::of(problem.kept, head_.batch), problem.numbers(sequence_)[place],
                    place, places_.end(), kKeys);
    Vec sums[kTiles];
    for (Index sharer = 0; sharer < call_.sharers * problem.group; ++sharer) {
      const Head head{head_.batch, head_.response + sharer / problem.group,
                      head_.head * problem.group + sharer % problem.group};
      if (call_.what == Of::kScores) {
        store_scores(keys, head);
      } else if (keys.count > 0) {
        add_head(sums, keys, head);
      }
    }
    if (call_.what == Of::kScores) {
      return;
    }
    const Matrix out = head_.in(call_.out, sequence_.first_key - call_.first_key);
    for (const Piece tile : tiles()) {
      Vec& sum = sums[index_of(tile)];
      if (sum.is_constant()) {
        store_zeros(core_, out.at(places_.first, tile.first), places_.count, tile.count);
      } else {
        sum = moved(sum) * (call_.what == Of::kKeys ? problem.scale : 1.0f) + 0.0f;
        keys.store_in(core_, out.at(0, tile.first), places_, sum, tile.count);
      }
    }
  }
};

KITCHEN_INLINE void attention_key_gradient(const AttentionBackward& call) {
  Core core;
  for (const Index task : own_tasks(call.tasks)) {
    KeyTask(core, call, task).run();
  }
}

}  // namespace kitchen::npu
