// Attention in floats, in the order of attention_forward.h.
//
// With many rows, lanes run across them. With few, as in decoding, lanes run across the keys and
// then across the channels. Each element goes through the same operations either way.
#include <optional>

#include "kernels/attention_forward.h"
#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// The states and the queries of so many heads stay in the L2 cache.
constexpr Index kMostHeads = 8;

// The products of ManyRows, each one chain of fma.
class FloatProducts {
 public:
  FloatProducts(const Problem& problem, Index rows, Scratch& scratch)
      : depth_(problem.depth),
        factor_(Scoring(problem).factor),
        reader_(problem, problem.k, scratch),
        panels_(scratch.take(divide_up(rows, Vec::kSize) * panel_size(depth_))),
        keys_(scratch.take(depth_ * kKeyPitch)) {}

  void take_queries(const Matrix& rows) { pack_panels(rows.transposed(), panels_, depth_); }

  Prefetcher take_keys(const Sequence& sequence, Head at, Index block, Index count, Index steps) {
    pack(reader_.read(sequence, at, in_sequence(block, {0, count})).transposed(), keys_, kKeyPitch);
    return reader_.ahead(sequence, at, block + 1, steps);
  }

  void multiply(Index panel, Range keys, float* scores) const {
    const Index start = keys.begin / kTileStep * kTileStep;
    const float* const queries = panels_ + panel * panel_size(depth_);
    multiply_into<1>(keys.end - start, {keys_ + start, kKeyPitch, queries, Vec::kSize, depth_}, {},
                     factor_, scores + start * Vec::kSize, Vec::kSize);
  }

 private:
  const Index depth_;
  const float factor_;
  KeyReader reader_;
  float *panels_, *keys_;
};

// For fewer rows than a vector has lanes. A state holds each row's sums, and then its peak and
// total. The heads of a task take turns at each block, and see the same keys of it.
class FewRows : Worker {
 public:
  FewRows(const Problem& problem, const View& out, const View& lse, Index rows, Index heads)
      : Worker(problem, out, lse, rows),
        state_size_(state_size(problem, rows)),
        key_reader_(problem, problem.k, scratch_),
        panels_(scratch_.take(heads * panel_size(problem.depth))),
        keys_(scratch_.take(problem.depth * Vec::kSize)),
        states_(scratch_.take(heads * state_size_)),
        block_state_(scratch_.take(state_size_)) {}

  static Index state_size(const Problem& problem, Index rows) {
    return round_up(rows, kTileStep) * pitch_for(problem.value_depth);
  }

  void select(const Task& task) {
    task_ = task;
    for (Index head = 0; head < task.heads; ++head) {
      Worker::select(task, head);
      pack(queries_.rows_of(problem_.q).transposed(), panels_ + head * panel_size(problem_.depth),
           Vec::kSize);
    }
  }

  Range blocks() const { return queries_.blocks(); }

  // Finds the state of one block alone, for one of the task's heads.
  void run_block(Index block, Index head, float* state) {
    head_.head = task_.keys.head + head;
    const float* const panel = panels_ + head * panel_size(problem_.depth);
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
      multiply_into<1>(rows, {panel, Vec::kSize, keys_, Vec::kSize, problem_.depth}, {},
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
    Head next = task_.keys;
    next.head += (head + 1) % task_.heads;
    coming = key_reader_.ahead(*queries_.sequence, next, block + (head + 1) / task_.heads,
                               divide_up(problem_.value_depth, Vec::kSize) * seen.size() / 4);
    const bool selects = !queries_.see_all(queries_.all(), block, seen) &&
                         !all_finite(values_, seen.size(), problem_.value_depth, value_pitch_);
    for (Index channel = 0; channel < problem_.value_depth; channel += Vec::kSize) {
      multiply_into<kKeyBlock>(
          rows, {scores_ + seen.begin, 1, values_ + channel, value_pitch_, seen.size()},
          {selects ? bias_ + seen.begin : nullptr}, 1.0f, state + channel, value_pitch_, fetch);
    }
  }

  // Folds the blocks, whose states `state_of(block, head)` returns, and stores the results.
  template <class StateOf>
  void fold(StateOf state_of) {
    clear(states_, task_.heads * state_size_);
    for (Index head = 0; head < task_.heads; ++head) {
      for (Index row = 0; row < queries_.count; ++row) {
        peak_of(states_ + head * state_size_, row) = kLowest;
      }
    }
    for (Index block = blocks().begin; block < blocks().end; ++block) {
      for (Index head = 0; head < task_.heads; ++head) {
        add(states_ + head * state_size_, state_of(block, head));
      }
    }
    for (Index head = 0; head < task_.heads; ++head) {
      Worker::select(task_, head);
      store(states_ + head * state_size_);
    }
  }

  void run(const Task& task) {
    select(task);
    fold([&](Index block, Index head) {
      run_block(block, head, block_state_);
      return block_state_;
    });
  }

 private:
  void add(float* state, float* more) const {
    for (Index row = 0; row < queries_.count; ++row) {
      const Rescaling<float> rescaled(peak_of(state, row), peak_of(more, row));
      peak_of(state, row) = rescaled.peak;
      total_of(state, row) = rescaled(total_of(state, row), total_of(more, row));
      for_each_sum(row, [&](Index at) KITCHEN_LAMBDA {
        keep(state + at, rescaled(load(state + at), load(more + at)));
      });
    }
  }

  void store(float* state) {
    const Matrix target = queries_.rows_of(out_);
    for (Index row = 0; row < queries_.count; ++row) {
      const float total = total_of(state, row);
      for_each_sum(row, [&](Index at) KITCHEN_LAMBDA {
        keep(state + at, normalised(load(state + at), total));
      });
      store_row(target, row, state + row * value_pitch_);
      store_lse(row, peak_of(state, row), total);
    }
  }

  // The pitch leaves room after the last vector of a row.
  float& peak_of(float* state, Index row) const { return state[(row + 1) * value_pitch_ - 2]; }
  float& total_of(float* state, Index row) const { return state[(row + 1) * value_pitch_ - 1]; }

  template <class Body>
  KITCHEN_INLINE void for_each_sum(Index row, Body body) const {
    for (Index channel = 0; channel < problem_.value_depth; channel += Vec::kSize) {
      body(row * value_pitch_ + channel);
    }
  }

  const Index state_size_;
  KeyReader key_reader_;
  Task task_{};
  float *panels_, *keys_, *states_, *block_state_;
};

// With too few tasks for the threads, they share the blocks of each, and fold them afterwards.
void share_blocks(const Problem& problem, const View& out, const View& lse, const TaskList& list,
                  Index rows, Scratch& scratch) {
  const Index blocks = divide_up(problem.most_keys, kKeyBlock);
  const Index size = FewRows::state_size(problem, rows);
  float* const states = scratch.take(list.size() * blocks * size);
  parallel_for(list.size() * blocks, kKeyBlock * problem.depth * 2 + 1,
               [&](Index begin, Index end) {
                 FewRows worker(problem, out, lse, rows, 1);
                 for (Index item = begin; item < end; ++item) {
                   const Index block = item % blocks;
                   if (item == begin || block == 0) {
                     worker.select(list[item / blocks]);
                   }
                   if (block >= worker.blocks().begin && block < worker.blocks().end) {
                     worker.run_block(block, 0, states + item * size);
                   }
                 }
               });
  parallel_for(list.size(), blocks * size, [&](Index begin, Index end) {
    FewRows worker(problem, out, lse, rows, 1);
    for (Index task = begin; task < end; ++task) {
      worker.select(list[task]);
      worker.fold([&](Index block, Index) { return states + (task * blocks + block) * size; });
    }
  });
}

// Where the heads of a token or of a page lie side by side, to decode one head at a time would take
// a little from each page of memory, and come back to it for every head. So a task takes several
// heads, as long as the threads stay evenly loaded. Only a mask gives heads different keys.
Index heads_in_task(const Problem& problem, Index threads) {
  const View& keys = problem.k.shared;
  const bool side_by_side = problem.sequences->pages || keys.head < keys.rows.rows.stride;
  if (!side_by_side || problem.mask.present()) {
    return 1;
  }
  const bool alike = problem.pairs * 8 >= problem.batches * problem.most_pairs * 7;
  Index heads = smaller(problem.key_heads, kMostHeads);
  for (; heads > 1 && threads > 1; --heads) {
    const Index tasks = problem.batches * problem.responses * divide_up(problem.key_heads, heads);
    const bool even = alike && problem.key_heads % heads == 0 && tasks % threads == 0;
    const bool short_enough = problem.most_pairs * heads * threads * 4 <=
                              problem.pairs * problem.responses * problem.key_heads;
    if (even || short_enough) {
      break;
    }
  }
  return heads;
}

// `options` start at `causal`, and the results follow so many inputs.
void forward(Form form, const Tensor* tensors, int inputs, const double* options) {
  Scratch scratch;
  const Problem problem(form, tensors, options, scratch);
  const View out = problem.like_queries(tensors[inputs]);
  const View lse = problem.like_lse(tensors[inputs + 1]);
  const Index threads = threads_for_attention(problem);
  const Index rows = rows_in_task(problem, threads), heads = heads_in_task(problem, threads);
  const TaskList list(problem, rows, heads, scratch);
  if (rows < Vec::kSize && heads == 1 && list.size() < 4 * threads && list.size() % threads != 0 &&
      problem.most_keys > 4 * kKeyBlock) {
    return share_blocks(problem, out, lse, list, rows, scratch);
  }
  Tasks tasks(list.size());
  tasks.run(threads, [&] {
    FewRows few(problem, out, lse, smaller(rows, Vec::kSize), heads);
    std::optional<ManyRows<FloatProducts>> many;
    if (rows >= Vec::kSize) {
      many.emplace(problem, out, lse, rows);
    }
    for (Index index; tasks.take(index);) {
      const Task task = list[index];
      task.rows.size() < Vec::kSize ? few.run(task) : many->run(task);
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
