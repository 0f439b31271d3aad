// The scores of a tile of queries. A score is one chain of fma over d, scaled to base 2, and both
// passes make it with this code. A query sees a range of numbers, less what the mask hides.
#pragma once

#include "attention_problem.h"

namespace kitchen::npu {

constexpr float kLog2E = static_cast<float>(portable::kLog2E);

struct Scores {
  Vec values;
  Vec capped;  // The tanh of a soft cap.
  Mask seen;
};

class Queries {
  static constexpr int kMostHeld = kChannels / kLanes;

  const Problem& problem_;
  Vec ends_;  // For each query, the number after the last key that it sees.
  Vec held_[kMostHeld];
  int holds_;

  KITCHEN_INLINE Vec channels_of(const Tensor& tensor, Piece channels) const {
    return load(core, in(tensor).transposed().at(channels.first, 0), {channels.count, kQueries},
                rows.count);
  }

  KITCHEN_INLINE Vec channels_of_q(Piece channels) {
    if (channels.first >= holds_ * kLanes) {
      return channels_of(problem_.q, channels);
    }
    Vec& held = held_[channels.first / kLanes];
    if (held.is_constant()) {
      held = channels_of(problem_.q, channels);
    }
    return held;
  }

 public:
  Core& core;
  const Sequence sequence;
  const Head head;
  const Piece rows;
  Index begin, end;  // The numbers that some query sees.

  // With `holds`, q stays in registers. A soft cap needs those for its tanh.
  KITCHEN_INLINE Queries(Core& owner, const Problem& problem, const Sequence& whole, Head at,
                         Piece piece, bool holds)
      : problem_(problem),
        holds_(holds && !problem.caps ? kMostHeld : 0),
        core(owner),
        sequence(whole),
        head(at),
        rows(piece) {
    const Numbers numbers = problem.numbers(sequence);
    const Index limit = sequence.keys + (problem.causal ? rows.first + 1 - sequence.queries : 0);
    const Shape shape{1, kQueries};
    begin = larger<Index>(0, numbers[limit] - problem.window);
    end = numbers[limit + (problem.causal ? rows.count - 1 : 0)];
    if (!problem.causal || end == 0) {
      ends_ = filled(core, shape, static_cast<float>(end));
    } else if (numbers.before.present()) {
      ends_ = load(core, numbers.before.at(0, limit), shape, rows.count);
    } else {
      ends_ = column_numbers(core, shape) + static_cast<float>(limit);
    }
  }

  KITCHEN_INLINE Matrix in(const Tensor& tensor) const {
    return head.in(tensor, sequence.first_query + rows.first);
  }

  // One value for each query, as a row.
  KITCHEN_INLINE Vec row_of(const Tensor& tensor) const { return channels_of(tensor, {0, 1}); }

  KITCHEN_INLINE KeyRows key_rows(const Tensor& shared, const Tensor& own) const {
    const Head of_keys{head.batch, head.response, head.head / problem_.group};
    return {of_keys.in(shared, sequence.first_key), of_keys.in(own, 0), problem_.shared_keys};
  }

  // The product of each key's row with each query's row of `tensor`.
  KITCHEN_INLINE Vec products(const Keys& keys, const KeyRows& of_keys, const Tensor& tensor) {
    Vec sums = filled(core, {keys.count, kQueries}, 0.0f);
    for (const Piece channels : pieces(tensor.width(), kLanes)) {
      const Vec left =
          transposed(keys.load_from(core, of_keys, channels, kLanes), {0, channels.count}, kLanes);
      const bool is_q = &tensor == &problem_.q;
      add_products(sums, left, is_q ? channels_of_q(channels) : channels_of(tensor, channels),
                   rows.count);
    }
    return sums;
  }

  KITCHEN_INLINE Scores scores(const Keys& keys) {
    Vec t = products(keys, key_rows(problem_.k, problem_.own_k), problem_.q) * problem_.factor;
    Vec capped;
    if (problem_.caps) {
      capped = portable::tanh(Vec(moved(t)));
      t = capped * problem_.cap;
    }
    const Vec distance = repeated(ends_ - static_cast<float>(keys.first_number), keys.count) -
                         row_numbers(core, t.shape);
    Mask seen = (distance > 0.0f) & (distance <= static_cast<float>(problem_.window));
    if (problem_.mask.present()) {
      const KeyRows by_key = KeyRows::of(in(problem_.mask).transposed());
      const Vec mask = keys.load_from(core, by_key, {0, rows.count}, kQueries);
      const bool additive = problem_.mask.dtype != DType::kBool;
      seen = seen & ~(mask == (additive ? -kInfinity : 0.0f));
      if (additive) {
        t = greater(kLowest, fused(mask, kLog2E, moved(t)));
      }
    }
    return {t, capped, seen};
  }
};

// The blocks of keys that some queries see, from left to right.
class Blocks {
  Core& core_;
  Matrix kept_;
  Index number_, end_, place_, places_;

 public:
  KITCHEN_INLINE Blocks(const Problem& problem, const Queries& queries)
      : core_(queries.core),
        kept_(Matrix::of(problem.kept, queries.sequence.batch)),
        number_(queries.begin / (2 * kKeys) * (2 * kKeys)),
        end_(queries.end),
        place_(number_),
        places_(queries.sequence.keys) {
    if (kept_.present() && remain()) {
      place_ = first_to_reach(problem.numbers(queries.sequence), number_ + 1, 0, places_) - 1;
    }
  }

  KITCHEN_INLINE bool remain() const { return number_ < end_; }

  // The second half of the last block may have no key.
  KITCHEN_INLINE Keys next_half() {
    const Keys keys(core_, kept_, number_, place_, places_, end_ - number_);
    number_ += kKeys;
    return keys;
  }
};

// A block of keys, with a weight for each key and query.
struct Block {
  Keys keys[2];
  Vec weights[2];

  KITCHEN_INLINE explicit Block(Blocks& blocks) : keys{blocks.next_half(), blocks.next_half()} {}

  KITCHEN_INLINE int halves() const { return keys[1].count > 0 ? 2 : 1; }

  // The weighted sum of the keys' rows, with a row for each channel.
  KITCHEN_INLINE Vec sum_of(const Queries& queries, const KeyRows& rows, Piece channels) const {
    Vec sums = filled(queries.core, {channels.count, kQueries}, 0.0f);
    for (int side = 0; side < halves(); ++side) {
      add_products(sums, keys[side].load_from(queries.core, rows, channels, kLanes), weights[side],
                   queries.rows.count, Skips::kRight);
    }
    return sums;
  }

  // A row sum over the keys, or their maximum, for each query. Here the lanes are rows.
  template <Op op>
  KITCHEN_INLINE Vec reduced() const {
    Core& core = *weights[0].core;
    const Vec lanes = filled(core, {kKeys, kQueries}, op == Op::kMax ? kLowest : 0.0f);
    for (int side = 0; side < halves(); ++side) {
      issue<op>(lanes.local(), lanes.local(), weights[side].local(), weights[side].count());
    }
    for (int rows = kKeys / 2; rows > 0; rows /= 2) {
      issue<op>(lanes.local(), lanes.local(), window(lanes, rows).start, rows * kQueries);
    }
    return copy_of(core, window(lanes), {1, kQueries}, kQueries);
  }
};

// A task that finishes some channels of a result with a row for each query. It may have no query.
struct QueryTask {
  Piece channels, rows;
  Sequence sequence;
  Head head;

  KITCHEN_INLINE QueryTask(const Problem& problem, Index task, Index width) {
    const Index groups = larger<Index>(1, divide_up(width, kChannels));
    channels = piece_of(width, kChannels, take_digit(task, groups));
    head.head = take_digit(task, problem.key_heads * problem.group);
    head.response = take_digit(task, problem.responses);
    sequence = problem.sequence_of(task, problem.query_starts, problem.queries, kQueries);
    head.batch = sequence.batch;
    rows = piece_of(sequence.queries, kQueries, task);
  }

  KITCHEN_INLINE Pieces tiles() const { return {channels.first, channels.end(), kLanes}; }
  KITCHEN_INLINE Index index_of(Piece tile) const { return (tile.first - channels.first) / kLanes; }
};

}  // namespace kitchen::npu
