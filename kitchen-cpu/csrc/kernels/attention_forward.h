// out = softmax(scores) @ v, one block of 64 keys at a time. docs/numerics.md has each operation.
//
// A block has its own peak, an integer, and its own sums about that peak. Blocks fold left to right
// by exact powers of two. The rows of a task are the queries of all heads that share their keys.
// Here are the tasks, and the way through many rows, which attention in floats and in int8 share.
#pragma once

#include "kernels/attention_scores.h"
#include "kernels/column_sums.h"

namespace kitchen::cpu::KITCHEN_ISA {

// The queries and the sums of so many rows stay in the L2 cache, with a head size of 128.
constexpr Index kMostRows = 256;

// The factors that bring the sums so far and those of a block to one peak.
template <class V>
struct Rescaling {
  KITCHEN_INLINE Rescaling(V old_peak, V block_peak)
      : peak(greater(old_peak, block_peak)),
        old_factor(portable::exp2(old_peak - peak)),
        block_factor(portable::exp2(block_peak - peak)) {}

  template <class W>
  KITCHEN_INLINE W operator()(W old_sum, W block_sum) const {
    return fused(block_sum, W(block_factor), old_sum * W(old_factor));
  }

  V peak, old_factor, block_factor;
};

// A RowSum in each lane, over a block's vectors.
template <int Step = 1>
KITCHEN_INLINE Vec sum_of_block(const float* vectors) {
  if constexpr (Step == kKeyBlock) {
    return load(vectors);
  } else {
    return sum_of_block<2 * Step>(vectors) + sum_of_block<2 * Step>(vectors + Step * Vec::kSize);
  }
}

// Some rows of one response, for `heads` heads of keys from this one on.
struct Task {
  Head keys;
  Index heads;
  Range rows;
};

// Numbers the tasks. Late queries see most keys, so they come first.
class TaskList {
 public:
  // A task has up to `rows` rows. In a sequence with fewer rows than a vector has lanes, it has
  // `heads` heads, which divides their number.
  TaskList(const Problem& problem, Index rows, Index heads, Scratch& scratch)
      : problem_(problem),
        rows_(rows),
        heads_(heads),
        firsts_(scratch.take<Index>(problem.batches + 1)) {
    firsts_[0] = 0;
    for (Index batch = 0; batch < problem.batches; ++batch) {
      const Index spans = problem.key_heads / heads_of(batch);
      firsts_[batch + 1] = firsts_[batch] + tiles(batch) * problem.responses * spans;
    }
  }

  Index size() const { return firsts_[problem_.batches]; }

  Task operator[](Index index) const {
    Index batch = 0;
    for (Index end = problem_.batches; batch + 1 < end;) {
      const Index middle = (batch + end) / 2;
      (firsts_[middle] <= index ? batch : end) = middle;
    }
    index -= firsts_[batch];
    const Index tile = index / problem_.responses;
    const Index first = (tiles(batch) - 1 - tile % tiles(batch)) * rows_;
    const Index head = tile / tiles(batch) * heads_of(batch);
    return {{batch, index % problem_.responses, head},
            heads_of(batch),
            {first, smaller(first + rows_, rows_of(batch))}};
  }

 private:
  Index rows_of(Index batch) const { return problem_.sequences[batch].queries * problem_.group; }
  Index tiles(Index batch) const { return divide_up(rows_of(batch), rows_); }
  Index heads_of(Index batch) const { return rows_of(batch) < Vec::kSize ? heads_ : 1; }

  const Problem& problem_;
  Index rows_, heads_;
  Index* firsts_;
};

inline Index threads_for_attention(const Problem& problem) {
  return threads_for(problem.responses * problem.key_heads * problem.pairs *
                     (problem.group / 8 + 1) * (problem.depth + problem.value_depth));
}

// As many as leave each thread a few tasks.
inline Index rows_in_task(const Problem& problem, Index threads) {
  const Index heads = problem.batches * problem.responses * problem.key_heads;
  const Index all_rows = problem.most_queries * problem.group;
  Index rows = kMostRows;
  while (rows > Vec::kSize && threads > 1 && heads * divide_up(all_rows, rows) < 4 * threads) {
    rows /= 2;
  }
  return smaller(rows, all_rows);
}

// What every way of working needs.
class Worker {
 protected:
  Worker(const Problem& problem, const View& out, const View& lse, Index rows)
      : problem_(problem),
        scoring_(problem),
        out_(out),
        lse_(lse),
        value_pitch_(pitch_for(problem.value_depth)),
        queries_(problem, rows, scratch_),
        value_reader_(problem, problem.v, scratch_),
        values_(scratch_.take(kKeyBlock * value_pitch_)),
        scores_(scratch_.take(kKeyBlock * Vec::kSize)),
        bias_(scratch_.take(kKeyBlock * Vec::kSize)) {}

  // Takes the rows of one of a task's heads.
  void select(const Task& task, Index head = 0) {
    head_ = task.keys;
    head_.head += head;
    queries_.start(head_.batch, head_.response);
    for (Index row = task.rows.begin; row < task.rows.end; ++row) {
      queries_.add(head_.head * problem_.group + row % problem_.group, row / problem_.group);
    }
  }

  Matrix read(KeyReader& reader, Index block, Range keys) {
    return reader.read(*queries_.sequence, head_, in_sequence(block, keys));
  }

  void store_lse(Index row, float peak, float total) const {
    if (lse_.present()) {
      const float lse = fused(peak, portable::kLn2, portable::log(total));
      lse_.scalar(queries_.offset(lse_, row)) = narrow<float>(lse);
    }
  }

  KITCHEN_INLINE static Vec normalised(Vec sum, Vec total) {
    return if_at_most(total, 0.0f, 0.0f, sum / total);
  }

  const Problem& problem_;
  const Scoring scoring_;
  const View &out_, &lse_;
  const Index value_pitch_;
  Scratch scratch_;
  Queries queries_;
  KeyReader value_reader_;
  Head head_{};
  float *values_, *scores_, *bias_;
};

// For any number of rows, in panels one vector wide: lanes run across the rows.
//
// `Products` finds `q . k` times the factor of the scoring. It has these functions:
//   take_queries(rows)                             those of a task
//   take_keys(sequence, head, block, count, steps) the first keys of a block; it returns a
//                                                  Prefetcher for those of the next
//   multiply(panel, keys, scores)                  stores a vector for each key, at its place in
//                                                  the block, and perhaps for some neighbours
template <class Products>
class ManyRows : Worker {
 public:
  ManyRows(const Problem& problem, const View& out, const View& lse, Index rows,
           const auto&... more)
      : Worker(problem, out, lse, rows),
        products_(problem, rows, scratch_, more...),
        sums_size_(round_up(problem.value_depth, kTileStep) * Vec::kSize),
        sums_(scratch_.take(divide_up(rows, Vec::kSize) * sums_size_)),
        peaks_(scratch_.take(round_up(rows, Vec::kSize))),
        totals_(scratch_.take(round_up(rows, Vec::kSize))) {}

  void run(const Task& task) {
    select(task);
    products_.take_queries(queries_.rows_of(problem_.q));
    clear(sums_, divide_up(queries_.count, Vec::kSize) * sums_size_);
    for (Index first = 0; first < queries_.count; first += Vec::kSize) {
      keep(peaks_ + first, kLowest);
      keep(totals_ + first, 0.0f);
    }
    for (Index block = queries_.blocks().begin; block < queries_.blocks().end; ++block) {
      run_block(block);
    }
    const Matrix target = queries_.rows_of(out_);
    for (Index first = 0; first < queries_.count; first += Vec::kSize) {
      float* const sums = sums_ + first / Vec::kSize * sums_size_;
      for (Index at = 0; at < problem_.value_depth * Vec::kSize; at += Vec::kSize) {
        keep(sums + at, normalised(load(sums + at), load(totals_ + first)));
      }
      store_panel(sums, target.with_rows(first, queries_.panel(first).size()), 1.0f, values_);
    }
    for (Index row = 0; row < queries_.count; ++row) {
      store_lse(row, peaks_[row], totals_[row]);
    }
  }

 private:
  void run_block(Index block) {
    const Range all{0, queries_.seen(queries_.all(), block).end};
    bool packed = false, checked = false, finite = true;
    Prefetcher next_keys, next_values;
    for (Index first = 0; first < queries_.count; first += Vec::kSize) {
      const Range rows = queries_.panel(first);
      const Range keys = queries_.seen(rows, block);
      const bool plain = queries_.see_all(rows, block, keys);
      if (keys.empty() || !(plain || queries_.bias_by_key(rows, block, keys, bias_, Vec::kSize))) {
        continue;
      }
      if (!std::exchange(packed, true)) {
        const Index panels = divide_up(queries_.count - first, Vec::kSize);
        next_keys = products_.take_keys(*queries_.sequence, head_, block, all.end, panels);
        pack(read(value_reader_, block, all), values_, value_pitch_);
        next_values = value_reader_.ahead(*queries_.sequence, head_, block + 1, panels);
      }
      next_keys.step();
      next_values.step();
      if (!plain && !std::exchange(checked, true)) {
        finite = all_finite(values_, all.end, problem_.value_depth, value_pitch_);
      }
      run_panel(first, keys, plain ? nullptr : bias_ + keys.begin * Vec::kSize, finite);
    }
  }

  void run_panel(Index first, Range keys, const float* bias, bool finite) {
    const Index panel = first / Vec::kSize;
    products_.multiply(panel, keys, scores_);
    float* const begin = scores_ + keys.begin * Vec::kSize;
    float* const end = scores_ + keys.end * Vec::kSize;
    scoring_.finish(begin, bias, keys.size());

    Vec peak = kLowest;
    for (const float* score = begin; score < end; score += Vec::kSize) {
      peak = greater(load(score), peak);
    }
    peak = ceiling(peak);
    for (float* score = begin; score < end; score += Vec::kSize) {
      keep(score, portable::exp2(load(score) - peak));
    }
    if (keys.size() < kKeyBlock) {
      clear(scores_, keys.begin * Vec::kSize);
      clear(end, (kKeyBlock - keys.end) * Vec::kSize);
    }

    const Rescaling<Vec> rescaled(load(peaks_ + first), peak);
    keep(peaks_ + first, rescaled.peak);
    keep(totals_ + first, rescaled(load(totals_ + first), sum_of_block(scores_)));
    const Operands operands{values_ + keys.begin * value_pitch_, value_pitch_, begin, Vec::kSize,
                            keys.size()};
    multiply_rows<1>(problem_.value_depth, operands, {nullptr, finite ? nullptr : bias}, kFromZero,
                     [&rescaled, sums = sums_ + panel * sums_size_](Index channel, Vec sum)
                         KITCHEN_LAMBDA {
                           float* const place = sums + channel * Vec::kSize;
                           keep(place, rescaled(load(place), sum));
                         });
  }

  Products products_;
  const Index sums_size_;
  float *sums_, *peaks_, *totals_;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
