// logp = (x[target] - max(x)) / temperature - log(sum(exp((x - max(x)) / temperature)))
//
// The vocabulary is cut as in sum_order.cuh, into leaves of 1024. A warp holds a leaf in registers
// and sums it about its own largest logit, so the logits are read once. A second kernel joins the
// leaves. For a shard of the vocabulary it gives their summary, and a third joins the shards.
// docs/numerics.md has each operation.
#pragma once

#include "sum_order.cuh"
#include "teams.cuh"

namespace kitchen::gpu {

constexpr int kLogitLeaf = 1024;
constexpr Index kIgnored = -1;

struct Targets {
  Tensor ids;
  Index tokens, vocabulary, ignore_index;
  Index first;  // The token of row 0 of the logits.
  float temperature, factor;

  KITCHEN_INLINE Index of_row(Index row) const {
    const Index id = integer_at(ids, row_offset(ids, first + row));
    if (id == ignore_index) {
      return kIgnored;
    }
    if (id < 0 || id >= vocabulary) {
      fail("`targets` must lie within the vocabulary, or be `ignore_index`");
      return kIgnored;
    }
    return id;
  }

  // The exponent t of a logit, to base 2.
  KITCHEN_INLINE float exponent(float logit, float peak) const {
    return greater(-127.0f, (logit - peak) * factor);
  }
};

// Some logits, as their peak, the sum of e = 2^t, and the sum of e * t.
struct alignas(16) Summary {
  float peak, total, moment;

  KITCHEN_INLINE Summary about(float new_peak, const Targets& targets) const {
    const float shift = targets.exponent(peak, new_peak);
    const float power = portable::exp2_within_range(shift);
    return {new_peak, total * power, fused(shift, total * power, moment * power)};
  }

  KITCHEN_INLINE Summary joined(Summary other, const Targets& targets) const {
    const float most = greater(peak, other.peak);
    const Summary left = about(most, targets), right = other.about(most, targets);
    return {most, left.total + right.total, left.moment + right.moment};
  }
};

// The ids of some logits, and the parts of the vocabulary that they touch. Each of those has
// `per_part` slots for leaves, of which the last may be empty.
struct Shard {
  Index first_id, end_id, first_part, parts, per_part;

  // Returns columns of the logits.
  KITCHEN_INLINE Range leaf(Index part, Index index, const Targets& targets) const {
    const Index begin = larger(part * targets.vocabulary / kParts, first_id) + index * kLogitLeaf;
    const Index limit = smaller((part + 1) * targets.vocabulary / kParts, end_id);
    return {begin - first_id, smaller(begin + kLogitLeaf, limit) - first_id};
  }
};

// The results are contiguous, and hold all tokens. Any may be absent.
struct Logp {
  Targets targets;
  Shard shard;
  Tensor logits, leaves, logp, entropy, statistics, summary;
};

template <bool Whole, class T>
KITCHEN_INLINE Summary summarise(const Targets& targets, Row<T> logits, Range leaf) {
  constexpr int kSteps = kLogitLeaf / kWarp;
  const Index first = leaf.begin + threadIdx.x % kWarp;
  const int left = static_cast<int>(leaf.end - first);
  float values[kSteps], peak = kLowest;
  unrolled<kSteps>([&](int step) {
    // A lane past the end takes the first logit again, which changes no peak.
    values[step] = logits[Whole || step * kWarp < left ? first + step * kWarp : leaf.begin];
    peak = fmaxf(peak, values[step]);
  });
  peak = largest(peak) + 0.0f;
  float total = 0.0f, moment = 0.0f;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (Whole || step * kWarp < left) {
      const float t = targets.exponent(values[step], peak);
      const float power = portable::exp2_within_range(t);
      total = total + power;
      moment = fused(power, t, moment);
    }
  }
  return {peak, Warp::fold(total), Warp::fold(moment)};
}

// A typed kernel needs adjacent elements, but no alignment.
template <class T>
KITCHEN_INLINE void logp_leaves(const Logp& call) {
  const Shard& shard = call.shard;
  Index row = Warp::number();
  Index part = take_digit(row, shard.parts * shard.per_part);
  const Index index = take_digit(part, shard.per_part);
  const Range leaf = shard.leaf(shard.first_part + part, index, call.targets);
  if (row >= call.targets.tokens || call.targets.of_row(row) == kIgnored) {
    return;
  }
  const auto logits = Row<T>::of(call.logits, row);
  Summary summary{kLowest, 0.0f, 0.0f};
  if (kLanes<T> > 1 && leaf.end - leaf.begin == kLogitLeaf) {
    summary = summarise<true>(call.targets, logits, leaf);
  } else if (leaf.begin < leaf.end) {
    summary = summarise<false>(call.targets, logits, leaf);
  }
  if (Warp::leads()) {
    reinterpret_cast<Summary*>(call.leaves.data)[Warp::number()] = summary;
  }
}

// Each of 8 neighbouring threads brings a part. Every thread of the warp must come.
KITCHEN_INLINE Summary join_parts(Summary summary, const Targets& targets) {
#pragma unroll
  for (int step = 1; step < kParts; step *= 2) {
    const auto [peak, total, moment] = summary;
    summary = summary.joined({exchange(peak, step), exchange(total, step), exchange(moment, step)},
                             targets);
  }
  return summary;
}

KITCHEN_INLINE void store_result(const Tensor& result, Index index, bool counts, float value) {
  if (result.present()) {
    Row<float>{result.data}.store(At<1>{index}, counts ? value : 0.0f);
  }
}

template <class Call>
KITCHEN_INLINE void store_results(const Call& call, Index token, bool counts, Summary summary,
                                  float chosen) {
  const auto [peak, total, moment] = summary;
  const float logarithm = portable::log(total);
  store_result(call.logp, token, counts, (chosen - peak) / call.targets.temperature - logarithm);
  store_result(call.entropy, token, counts, fused(moment / total, -portable::kLn2, logarithm));
  store_result(call.statistics, 2 * token, counts, peak);
  store_result(call.statistics, 2 * token + 1, counts, total);
}

// A thread for each part of each row.
KITCHEN_INLINE void logp(const Logp& call) {
  const Targets& targets = call.targets;
  const Shard& shard = call.shard;
  const Index row = thread_in_grid() / kParts, part = threadIdx.x % kParts;
  const Index target = row < targets.tokens ? targets.of_row(row) : kIgnored;
  const bool counts = target != kIgnored;
  Summary summary{kLowest, 0.0f, 0.0f};
  if (const Index place = part - shard.first_part; counts && place >= 0 && place < shard.parts) {
    const Summary* const own = reinterpret_cast<const Summary*>(call.leaves.data) +
                               (row * shard.parts + place) * shard.per_part;
    summary = own[0];
    for (Index index = 1; index < shard.per_part; ++index) {
      if (const Range leaf = shard.leaf(part, index, targets); leaf.begin < leaf.end) {
        summary = summary.joined(own[index], targets);
      }
    }
  }
  summary = join_parts(summary, targets);
  if (row >= targets.tokens || part != 0) {
    return;
  }
  const bool owned = target >= shard.first_id && target < shard.end_id;
  const float chosen = owned ? Row<Any>::of(call.logits, row)[target - shard.first_id] : -kInfinity;
  const Index token = targets.first + row;
  store_results(call, token, counts, summary, chosen);
  store_result(call.summary, 4 * token, counts, summary.peak);
  store_result(call.summary, 4 * token + 1, counts, summary.total);
  store_result(call.summary, 4 * token + 2, counts, summary.moment);
  store_result(call.summary, 4 * token + 3, counts, chosen);
}

struct LogpJoin {
  Targets targets;
  Tensor summaries, logp, entropy, statistics;
  Index shards;
};

// The shards are cut into 8 parts too, with a thread for each. To join an empty one changes no bit.
KITCHEN_INLINE void logp_join(const LogpJoin& call) {
  const Targets& targets = call.targets;
  const Index row = thread_in_grid() / kParts, part = threadIdx.x % kParts;
  const bool counts = row < targets.tokens && targets.of_row(row) != kIgnored;
  const Index shards = counts ? call.shards : 0;
  const auto of_shard = [&](Index shard) {
    return Row<Any>::of(call.summaries, row * shards + shard);
  };
  Summary summary{kLowest, 0.0f, 0.0f};
  for (Index shard = part * shards / kParts; shard < (part + 1) * shards / kParts; ++shard) {
    const Row<Any> numbers = of_shard(shard);
    summary = summary.joined({numbers[0], numbers[1], numbers[2]}, targets);
  }
  summary = join_parts(summary, targets);
  if (row >= targets.tokens || part != 0) {
    return;
  }
  float chosen = -kInfinity;
  for (Index shard = 0; shard < shards; ++shard) {
    chosen = greater(chosen, of_shard(shard)[3]);
  }
  store_results(call, row, counts, summary, chosen);
}

struct LogpBackward {
  Targets targets;
  Tensor logits, grad, grad_entropy, entropy, statistics;
  Tensor out;      // It may be `logits`.
  Index first_id;  // That of column 0.
};

// A row's constants take three divisions, so a thread uses them for this many loads.
constexpr int kLoadsInThread = 4;

template <class T>
KITCHEN_INLINE void logp_backward(const LogpBackward& call) {
  constexpr int N = kLanes<T>;
  const Targets& targets = call.targets;
  const Index width = call.logits.width(), span = Index{blockDim.x} * N * kLoadsInThread;
  Index row = blockIdx.x;
  const Index first = take_digit(row, (width - 1) / span + 1) * span + threadIdx.x * N;
  const auto each = [&](auto body) {
#pragma unroll
    for (int load = 0; load < kLoadsInThread; ++load) {
      if (const At<N> at{first + load * blockDim.x * N}; at.index < width) {
        body(load, at);
      }
    }
  };
  const Index target = targets.of_row(row);
  const auto logits = Row<T>::of(call.logits, row), out = Row<T>::of(call.out, row);
  if (target == kIgnored) {
    return each([&](int, At<N> at) { out.store(at, 0.0f); });
  }
  decltype(logits.fetch(At<N>{})) fetched[kLoadsInThread];
  each([&](int load, At<N> at) { fetched[load] = logits.fetch(at); });

  const auto scalar = [&](const Tensor& tensor) { return Row<float>::of(tensor, row)[0]; };
  const float peak = scalar(call.statistics);
  const float total = Row<float>::of(call.statistics, row)[call.statistics.step()];
  const float at_target = scalar(call.grad) / targets.temperature;
  const bool with_entropy = call.grad_entropy.present();
  float base = -at_target / total, slope = 0.0f;
  if (with_entropy) {
    const float pull = -(scalar(call.grad_entropy) / targets.temperature) / total;
    base = fused(pull, scalar(call.entropy) - portable::log(total), base);
    slope = pull * portable::kLn2;
  }
  each([&](int load, At<N> at) {
    const Index distance = target - call.first_id - at.index;
    const int chosen = distance >= 0 && distance < N ? static_cast<int>(distance) : -1;
    const Lanes<N> values = logits.value(fetched[load]);
    const auto gradient = [&](int i) {
      const float t = targets.exponent(values[i], peak);
      const float spread =
          portable::exp2_within_range(t) * (with_entropy ? fused(t, slope, base) : base);
      return i == chosen ? spread + at_target : spread;
    };
    out.store(at, Lanes<N>::of(gradient));
  });
}

struct CountedRows {
  Targets targets;
  Tensor x, out;
};

// x + 0, with zeros for the tokens that are ignored, whatever they hold.
KITCHEN_INLINE void counted_rows(const CountedRows& call) {
  const Piece<Any> piece(call.out.width());
  if (piece.row < call.targets.tokens) {
    const bool counts = call.targets.of_row(piece.row) != kIgnored;
    piece.store(call.out, counts ? piece.fetch(call.x) + 0.0f : 0.0f);
  }
}

}  // namespace kitchen::gpu
