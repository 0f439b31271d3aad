// out = softmax(scores) @ v, one block of 64 keys at a time. docs/numerics.md has each operation.
//
// A block has its own peak, an integer, and its own sums about that peak. Blocks fold left to right
// by exact powers of two. The rows of a task are the queries of all heads that share their keys.
// With many rows, lanes run across them. With few, as in decoding, lanes run across the keys and
// then across the channels. Each element goes through the same operations either way.
#include "kernels/attention_scores.h"
#include "kernels/column_sums.h"
#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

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

// Some rows of one response, for one head of keys.
struct Task {
  Head keys;
  Range rows;
};

// What both ways of working need.
class Worker {
 public:
  Worker(const Problem& problem, const View& out, const View& lse, Index rows)
      : problem_(problem),
        scoring_(problem),
        out_(out),
        lse_(lse),
        value_pitch_(pitch_for(problem.value_depth)),
        queries_(problem, rows, scratch_),
        key_reader_(problem, problem.k, scratch_),
        value_reader_(problem, problem.v, scratch_),
        panels_(scratch_.take(divide_up(rows, Vec::kSize) * panel_size(problem.depth))),
        keys_(scratch_.take(problem.depth * kKeyPitch)),
        values_(scratch_.take(kKeyBlock * value_pitch_)),
        scores_(scratch_.take(kKeyBlock * Vec::kSize)),
        bias_(scratch_.take(kKeyBlock * Vec::kSize)) {}

  void select(const Task& task) {
    head_ = task.keys;
    queries_.start(head_.batch, head_.response);
    for (Index row = task.rows.begin; row < task.rows.end; ++row) {
      queries_.add(head_.head * problem_.group + row % problem_.group, row / problem_.group);
    }
    pack_panels(queries_.rows_of(problem_.q).transposed(), panels_, problem_.depth);
  }

  Range blocks() const { return queries_.blocks(); }

 protected:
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
  KeyReader key_reader_, value_reader_;
  Head head_{};
  float *panels_, *keys_, *values_, *scores_, *bias_;
};

// For fewer rows than a vector has lanes. A state holds each row's sums, and then its peak and
// total.
class FewRows : public Worker {
 public:
  FewRows(const Problem& problem, const View& out, const View& lse, Index rows)
      : Worker(problem, out, lse, rows),
        state_(scratch_.take(state_size(problem, Vec::kSize))),
        block_state_(scratch_.take(state_size(problem, Vec::kSize))) {}

  static Index state_size(const Problem& problem, Index rows) {
    return round_up(rows, kTileStep) * pitch_for(problem.value_depth);
  }

  // Finds the state of one block alone.
  void run_block(Index block, float* state) {
    const Index rows = queries_.count;
    const Range seen = queries_.seen(queries_.all(), block);
    const Range keys{seen.begin / Vec::kSize * Vec::kSize, seen.end};
    const Matrix values = read(value_reader_, block, seen);
    const Matrix source = read(key_reader_, block, keys);
    // Memory is the limit here, so the next operand arrives a line at a time during each product.
    Prefetcher coming(values, divide_up(keys.size(), Vec::kSize) * problem_.depth / 4);
    const auto fetch = [&coming]() KITCHEN_LAMBDA { coming.step(); };
    for (Index first = keys.begin; first < keys.end; first += Vec::kSize) {
      const Index count = smaller(Vec::kSize, keys.end - first);
      pack(source.with_rows(first - keys.begin, count).transposed(), keys_, Vec::kSize);
      multiply_into<1>(rows, {panels_, Vec::kSize, keys_, Vec::kSize, problem_.depth}, {},
                       scoring_.factor, scores_ + first, kKeyBlock, fetch);
    }

    const bool plain = seen.size() == kKeyBlock && queries_.see_all(queries_.all(), block, seen);
    if (!plain) {
      queries_.bias_by_row(block, keys, bias_);
    }
    scoring_.finish(scores_, plain ? nullptr : bias_, rows * kKeyBlock / Vec::kSize);
    for (Index row = 0; row < rows; ++row) {
      float* const scores = scores_ + row * kKeyBlock;
      RowMax most;
      sum_each_vector(kKeyBlock, [&](auto at) KITCHEN_LAMBDA { most.add(at, at.load(scores)); });
      const Vec peak = ceiling(Vec(most.result()));
      RowSum total;
      sum_each_vector(kKeyBlock, [&](auto at) KITCHEN_LAMBDA {
        const Vec weight = portable::exp2(at.load(scores) - peak);
        at.keep(scores, weight);
        total.add(at, weight);
      });
      peak_of(state, row) = peak.low[0];
      total_of(state, row) = total.total();
    }

    pack(values, values_, value_pitch_);
    coming = key_reader_.after(*queries_.sequence, head_, block,
                               divide_up(problem_.value_depth, Vec::kSize) * seen.size() / 4);
    const bool selects = !queries_.see_all(queries_.all(), block, seen) &&
                         !all_finite(values_, seen.size(), problem_.value_depth, value_pitch_);
    for (Index channel = 0; channel < problem_.value_depth; channel += Vec::kSize) {
      multiply_into<kKeyBlock>(
          rows, {scores_ + seen.begin, 1, values_ + channel, value_pitch_, seen.size()},
          {selects ? bias_ + seen.begin : nullptr}, 1.0f, state + channel, value_pitch_, fetch);
    }
  }

  // Folds the blocks, whose states `state_of(block)` returns, and stores the results.
  template <class StateOf>
  void fold(StateOf state_of) {
    clear(state_, queries_.count * value_pitch_);
    for (Index row = 0; row < queries_.count; ++row) {
      peak_of(state_, row) = kLowest;
    }
    for (Index block = blocks().begin; block < blocks().end; ++block) {
      float* const more = state_of(block);
      for (Index row = 0; row < queries_.count; ++row) {
        const Rescaling<float> rescaled(peak_of(state_, row), peak_of(more, row));
        peak_of(state_, row) = rescaled.peak;
        total_of(state_, row) = rescaled(total_of(state_, row), total_of(more, row));
        for_each_sum(row, [&](Index at) KITCHEN_LAMBDA {
          keep(state_ + at, rescaled(load(state_ + at), load(more + at)));
        });
      }
    }
    const Matrix target = queries_.rows_of(out_);
    for (Index row = 0; row < queries_.count; ++row) {
      const float total = total_of(state_, row);
      for_each_sum(row, [&](Index at) KITCHEN_LAMBDA {
        keep(state_ + at, normalised(load(state_ + at), total));
      });
      store_row(target, row, state_ + row * value_pitch_);
      store_lse(row, peak_of(state_, row), total);
    }
  }

  void run() {
    fold([&](Index block) {
      run_block(block, block_state_);
      return block_state_;
    });
  }

 private:
  // The pitch leaves room after the last vector of a row.
  float& peak_of(float* state, Index row) const { return state[(row + 1) * value_pitch_ - 2]; }
  float& total_of(float* state, Index row) const { return state[(row + 1) * value_pitch_ - 1]; }

  template <class Body>
  KITCHEN_INLINE void for_each_sum(Index row, Body body) const {
    for (Index channel = 0; channel < problem_.value_depth; channel += Vec::kSize) {
      body(row * value_pitch_ + channel);
    }
  }

  float *state_, *block_state_;
};

// For any number of rows, in panels one vector wide.
class ManyRows : public FewRows {
 public:
  ManyRows(const Problem& problem, const View& out, const View& lse, Index rows)
      : FewRows(problem, out, lse, rows),
        sums_size_(round_up(problem.value_depth, kTileStep) * Vec::kSize),
        sums_(scratch_.take(divide_up(rows, Vec::kSize) * sums_size_)),
        peaks_(scratch_.take(round_up(rows, Vec::kSize))),
        totals_(scratch_.take(round_up(rows, Vec::kSize))) {}

  void run() {
    if (queries_.count < Vec::kSize) {
      return FewRows::run();
    }
    clear(sums_, divide_up(queries_.count, Vec::kSize) * sums_size_);
    for (Index first = 0; first < queries_.count; first += Vec::kSize) {
      keep(peaks_ + first, kLowest);
      keep(totals_ + first, 0.0f);
    }
    for (Index block = blocks().begin; block < blocks().end; ++block) {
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
        pack(read(key_reader_, block, all).transposed(), keys_, kKeyPitch);
        pack(read(value_reader_, block, all), values_, value_pitch_);
        const Index panels = divide_up(queries_.count - first, Vec::kSize);
        next_keys = key_reader_.after(*queries_.sequence, head_, block, panels);
        next_values = value_reader_.after(*queries_.sequence, head_, block, panels);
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
    const Index start = keys.begin / kTileStep * kTileStep;
    const float* const queries = panels_ + panel * panel_size(problem_.depth);
    multiply_into<1>(keys.end - start,
                     {keys_ + start, kKeyPitch, queries, Vec::kSize, problem_.depth}, {},
                     scoring_.factor, scores_ + start * Vec::kSize, Vec::kSize);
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

  const Index sums_size_;
  float *sums_, *peaks_, *totals_;
};

// Numbers the tasks. Late queries see most keys, so they come first.
class TaskList {
 public:
  TaskList(const Problem& problem, Index rows, Scratch& scratch)
      : problem_(problem), rows_(rows), firsts_(scratch.take<Index>(problem.batches + 1)) {
    firsts_[0] = 0;
    for (Index batch = 0; batch < problem.batches; ++batch) {
      firsts_[batch + 1] = firsts_[batch] + tiles(batch) * problem.responses * problem.key_heads;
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
    return {{batch, index % problem_.responses, tile / tiles(batch)},
            {first, smaller(first + rows_, rows_of(batch))}};
  }

 private:
  Index rows_of(Index batch) const { return problem_.sequences[batch].queries * problem_.group; }
  Index tiles(Index batch) const { return divide_up(rows_of(batch), rows_); }

  const Problem& problem_;
  Index rows_;
  Index* firsts_;
};

// With too few tasks for the threads, they share the blocks of each, and fold them afterwards.
void share_blocks(const Problem& problem, const View& out, const View& lse, const TaskList& list,
                  Index rows, Scratch& scratch) {
  const Index blocks = divide_up(problem.most_keys, kKeyBlock);
  const Index size = FewRows::state_size(problem, rows);
  float* const states = scratch.take(list.size() * blocks * size);
  parallel_for(list.size() * blocks, kKeyBlock * problem.depth * 2 + 1,
               [&](Index begin, Index end) {
                 FewRows worker(problem, out, lse, rows);
                 for (Index item = begin; item < end; ++item) {
                   const Index block = item % blocks;
                   if (item == begin || block == 0) {
                     worker.select(list[item / blocks]);
                   }
                   if (block >= worker.blocks().begin && block < worker.blocks().end) {
                     worker.run_block(block, states + item * size);
                   }
                 }
               });
  parallel_for(list.size(), blocks * size, [&](Index begin, Index end) {
    FewRows worker(problem, out, lse, rows);
    for (Index task = begin; task < end; ++task) {
      worker.select(list[task]);
      worker.fold([&](Index block) { return states + (task * blocks + block) * size; });
    }
  });
}

// `options` start at `causal`, and the results follow so many inputs.
void forward(Form form, const Tensor* tensors, int inputs, const double* options) {
  Scratch scratch;
  const Problem problem(form, tensors, options, scratch);
  const View out = problem.like_queries(tensors[inputs]);
  const View lse = problem.like_lse(tensors[inputs + 1]);
  const Index key_heads = problem.responses * problem.key_heads;
  const Index threads = threads_for(key_heads * problem.pairs * (problem.group / 8 + 1) *
                                    (problem.depth + problem.value_depth));

  const Index all_rows = problem.most_queries * problem.group;
  Index rows = kMostRows;
  while (rows > Vec::kSize && threads > 1 &&
         problem.batches * key_heads * divide_up(all_rows, rows) < 4 * threads) {
    rows /= 2;
  }
  rows = smaller(rows, all_rows);
  const TaskList list(problem, rows, scratch);
  if (rows < Vec::kSize && list.size() < 4 * threads && list.size() % threads != 0 &&
      problem.most_keys > 4 * kKeyBlock) {
    return share_blocks(problem, out, lse, list, rows, scratch);
  }
  Tasks tasks(list.size());
  tasks.run(threads, [&] {
    ManyRows worker(problem, out, lse, rows);
    for (Index task; tasks.take(task);) {
      worker.select(list[task]);
      worker.run();
    }
  });
}

}  // namespace

KITCHEN_KERNEL(attention) { forward(Form::kBatched, call.tensors, 5, call.scalars); }
KITCHEN_KERNEL(attention_varlen) { forward(Form::kPacked, call.tensors, 5, call.scalars); }
KITCHEN_KERNEL(prefix_shared_attention) {
  forward(Form::kSharedPrefix, call.tensors, 5, call.scalars);
}
KITCHEN_KERNEL(paged_attention) { forward(Form::kPaged, call.tensors, 6, call.scalars + 1); }
KITCHEN_KERNEL(decode_attention) { forward(Form::kDecode, call.tensors, 4, call.scalars); }

}  // namespace kitchen::cpu::KITCHEN_ISA
