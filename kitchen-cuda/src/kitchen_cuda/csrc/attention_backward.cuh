// The gradients of attention. Each has blocks of its own that make the scores again, so no two
// blocks add to one element.
//
//   p = 2^(score - lse)      ds = p * (grad . v - grad . out + grad_lse)
//   grad_q = scale * ds @ k      grad_k = scale * ds.T @ q      grad_v = p.T @ grad
//
// grad_q adds its blocks of keys left to right. For each query head, grad_k and grad_v are one
// chain over all queries. The heads that share a key then add left to right.
#pragma once

#include "attention_tiles.cuh"
#include "teams.cuh"

namespace kitchen::gpu {

// What the gradients need of a query. Its LSE is minus infinity if it takes no part.
struct alignas(8) Upstream {
  float lse, delta;

  KITCHEN_INLINE static Upstream of(Row<Any> row) {
    return row ? *reinterpret_cast<const Upstream*>(row.data) : Upstream{-kInfinity, 0.0f};
  }

  KITCHEN_INLINE bool counts(Score score) const { return score.seen && lse != -kInfinity; }

  KITCHEN_INLINE float weight(Score score) const {
    return portable::exp2(
        lesser(0.0f, fused(lse, -static_cast<float>(portable::kLog2E), score.value)));
  }

  KITCHEN_INLINE float of_score(Score score, float dp) const {
    return weight(score) * (dp - delta);
  }

  // The gradient of `q . k`, but for the scale.
  KITCHEN_INLINE float of_product(Score score, float dp) const {
    const float slope = fused(-score.capped, score.capped, 1.0f);
    return counts(score) ? counted(of_score(score, dp) * slope) : kSkipped;
  }
};

struct Deltas {
  Tensor grad, grad_lse, out, lse, upstream;
  Index rows;
};

// A warp for each query. Padding may hold NaN, so a query with no upstream gradient is left out.
KITCHEN_INLINE void attention_deltas(const Deltas& call) {
  const Index row = Warp::number();
  if (row >= call.rows) {
    return;
  }
  const auto grad = Row<Any>::of(call.grad, row), out = Row<Any>::of(call.out, row);
  const Lanes<2> totals = Warp::sum<2>(call.grad.width(), [&](At<1> at, auto& sums) {
    const float value = grad[at.index];
    sums[0] = fused(value, out(at), sums[0]);
    sums[1] = sums[1] + magnitude(value);
  });
  if (Warp::leads()) {
    const float grad_lse = call.grad_lse.present() ? Row<float>::of(call.grad_lse, row)[0] : 0.0f;
    const bool takes_part = totals[1] != 0.0f || grad_lse != 0.0f;
    reinterpret_cast<Upstream*>(call.upstream.data)[row] = {
        takes_part ? Row<float>::of(call.lse, row)[0] : -kInfinity, totals[0] - grad_lse};
  }
}

struct AttentionBackward {
  Problem problem;
  Tensor grad, upstream, out;
  // For the keys: `out` holds this many from this place, and so many responses share them.
  Index first_key, keys, sharers;
};

KITCHEN_INLINE void attention_query_gradient(const AttentionBackward& call) {
  __shared__ Tiles::Memory memory;
  const Problem& problem = call.problem;
  const Index width = call.out.width();
  const Queries queries(problem, width);
  if (queries.count <= 0) {
    return;
  }
  Tiles tiles(memory, queries.count);
  const auto q = queries.row(problem.q, loaded_row()), grad = queries.row(call.grad, loaded_row());
  const Span keys = queries.keys();
  Upstream upstream[4];
  unrolled<4>(
      [&](int row) { upstream[row] = Upstream::of(queries.row(call.upstream, tile_row() + row)); });
  Tile<> sums[kChannelTiles] = {};

  for (int first = keys.begin; first < keys.end; first += kKeyBlock) {
    const Row<Any> k = queries.key_row(problem.k, problem.own_k, first, keys);
    const Row<Any> v = queries.key_row(problem.v, problem.own_v, first, keys);
    Tile<> weights = tiles.dots(q, k, width), dp = tiles.dots(grad, v, call.grad.width());
    unrolled<4>([&](int row) {
      weights[row] = Lanes<4>::of([&](int column) {
        const Score score = queries.score(weights[row][column], row, column, first);
        return upstream[row].of_product(score, dp[row][column]);
      });
    });
    tiles.set_weights(weights);
    each_channel_tile(queries.first_channel, width, [&](int tile, Index channel) {
      Tile<> more{};
      tiles.add_weighted(more, k, channel, width);
      unrolled<4>([&](int row) { sums[tile][row] = sums[tile][row] + more[row]; });
    });
  }

  unrolled<4>([&](int row) {
    if (const Row<Any> out = queries.row(call.out, tile_row() + row)) {
      each_channel_tile(queries.first_channel, width, [&](int tile, Index channel) {
        store_within(out, channel + tile_column(), width, sums[tile][row] * problem.scale + 0.0f);
      });
    }
  });
}

enum class Of { kKeys, kValues, kScores };

// A block takes 64 places of keys, padding included, as its rows. The queries are the columns.
template <Of What>
KITCHEN_INLINE void attention_key_gradient(const AttentionBackward& call) {
  __shared__ Tiles::Memory memory;
  const Problem& problem = call.problem;
  const Index width = What == Of::kScores ? 0 : call.out.width();
  Index task = blockIdx.x;
  const Index first_channel = take_channels(task, width);
  Head key_head;
  key_head.head = take_digit(task, problem.key_heads);
  key_head.response = call.sharers == 1 ? take_digit(task, problem.responses) : 0;
  const Sequence sequence = problem.sequence_of(task, problem.key_starts, call.keys, 1);
  key_head.batch = sequence.batch;
  const int top = static_cast<int>(call.first_key + task * kTileSide);
  const int limit = smaller(sequence.keys, static_cast<int>(call.first_key + call.keys));
  const int count = smaller(kTileSide, limit - top);
  if (count <= 0) {
    return;
  }
  Tiles tiles(memory, count);
  const Span all{sequence.number(top), sequence.number(top + count)};
  int numbers[4];  // Padding has none.
  unrolled<4>([&](int row) {
    const int place = top + tile_row() + row;
    const bool kept = place < limit && sequence.number(place) < sequence.number(place + 1);
    numbers[row] = kept ? sequence.number(place) : -1;
  });
  const auto key_row = [&](const Tensor& shared, const Tensor& own) {
    return loaded_row() < count
               ? problem.key_row(shared, own, sequence, key_head, top + loaded_row())
               : Row<Any>{};
  };
  const Row<Any> k = key_row(problem.k, problem.own_k), v = key_row(problem.v, problem.own_v);
  Tile<> totals[kChannelTiles] = {};

  for (Index member = 0; member < call.sharers * problem.group; ++member) {
    Index response = member;
    const Index within_group = take_digit(response, problem.group);
    const Head head{sequence.batch, key_head.response + response,
                    key_head.head * problem.group + within_group};
    const auto query_row = [&](const Tensor& tensor, int query) {
      return query < sequence.queries ? row_of(tensor, head, sequence.first_query + query)
                                      : Row<Any>{};
    };
    Tile<> sums[kChannelTiles] = {};
    for (int first = 0; first < sequence.queries; first += kTileSide) {
      const int last = smaller(first + kTileSide, sequence.queries) - 1;
      if (What != Of::kScores && (problem.visible(sequence, last).end <= all.begin ||
                                  problem.visible(sequence, first).begin >= all.end)) {
        continue;
      }
      const auto q = query_row(problem.q, first + loaded_row());
      const auto grad = query_row(call.grad, first + loaded_row());
      Tile<> weights = tiles.dots(k, q, problem.q.width());
      Tile<> dp = What == Of::kValues ? Tile<>{} : tiles.dots(v, grad, call.grad.width());
      unrolled<4>([&](int column) {
        const int query = first + tile_column() + column;
        const Upstream upstream = Upstream::of(query_row(call.upstream, query));
        const Span span = query <= last ? problem.visible(sequence, query) : Span{};
        unrolled<4>([&](int row) {
          const int place = top + tile_row() + row;
          float& weight = weights[row].lane[column];
          const Score score = problem.masked(problem.score(weight, span.has(numbers[row])), [&] {
            return problem.mask_element(head, query, place);
          });
          if constexpr (What == Of::kKeys) {
            weight = upstream.of_product(score, dp[row][column]);
          } else if constexpr (What == Of::kValues) {
            weight = upstream.counts(score) ? upstream.weight(score) : kSkipped;
          } else {
            weight = upstream.counts(score) ? upstream.of_score(score, dp[row][column]) : 0.0f;
          }
        });
        if (What == Of::kScores && query <= last) {
          store_within(query_row(call.out, query), top + tile_row(), limit,
                       Lanes<4>::of([&](int row) { return weights[row][column] + 0.0f; }));
        }
      });
      if constexpr (What != Of::kScores) {
        tiles.set_weights(weights);
        each_channel_tile(first_channel, width, [&](int tile, Index channel) {
          tiles.add_weighted(sums[tile], What == Of::kKeys ? q : grad, channel, width);
        });
      }
    }
    unrolled<kChannelTiles>([&](int tile) {
      unrolled<4>([&](int row) { totals[tile][row] = totals[tile][row] + sums[tile][row]; });
    });
  }

  unrolled<4>([&](int row) {
    const Index token = sequence.first_key + top - call.first_key + tile_row() + row;
    if (tile_row() + row < count) {
      each_channel_tile(first_channel, width, [&](int tile, Index channel) {
        store_within(row_of(call.out, key_head, token), channel + tile_column(), width,
                     totals[tile][row] * (What == Of::kKeys ? problem.scale : 1.0f) + 0.0f);
      });
    }
  });
}

}  // namespace kitchen::gpu
