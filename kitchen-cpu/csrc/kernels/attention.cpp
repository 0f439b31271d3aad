// Attention in floats, in the order of attention_forward.h.
//
// With many rows, lanes run across them. With few, as in decoding, lanes run across the keys and
// then across the channels. Each element goes through the same operations either way.
#include <optional>

#include "kernels/attention_forward.h"
#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// A block of keys and one of values, of so many heads, stay in the L2 cache.
constexpr Index kMostHeads = 8;
// More floats of states than this would not fit a thread's scratch, and cost page faults.
constexpr Index kMostSharedStates = 1 << 20;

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
        weights_size_(round_up(rows, kTileStep) * kKeyBlock),
        by_token_(heads > 1 && problem.k.shared.heads_adjacent() &&
                  problem.v.shared.heads_adjacent()),
        key_reader_(problem, problem.k, scratch_),
        panels_(scratch_.take(heads * panel_size(problem.depth))),
        keys_(scratch_.take(problem.depth * Vec::kSize)),
        states_(scratch_.take(heads * state_size_)),
        block_states_(scratch_.take(heads * state_size_)),
        weights_(scratch_.take(heads * weights_size_)) {}

  static Index state_size(const Problem& problem, Index rows) {
    return round_up(rows, kTileStep) * pitch_for(problem.value_depth);
  }

  void select(const Task& task) {
    task_ = task;
    for (Index head = 0; head < task.heads; ++head) {
      Worker::select(task, head);
      pack(queries_.rows_of(problem_.q).transposed(), keys_, Vec::kSize);
      float* const panel = panels_ + head * panel_size(problem_.depth);
      for (Index channel = 0; channel < problem_.depth; ++channel) {
        keep(panel + channel * panel_pitch(), load(keys_ + channel * Vec::kSize));
      }
    }
  }

  Range blocks() const { return queries_.blocks(); }

  // Finds the state of one block alone, for each of the task's heads.
  void run_block(Index block, float* states) {
    const Index turn = by_token_ ? task_.heads : 1;
    for (Index first = 0; first < task_.heads; first += turn) {
      for (Index head = first; head < first + turn; ++head) {
        find_weights(block, head, states + head * state_size_);
      }
      for (Index head = first; head < first + turn; ++head) {
        sum_values(block, head, states + head * state_size_);
      }
    }
  }

  // Folds the blocks, whose states `states_of(block)` returns, and stores the results.
  template <class StatesOf>
  void fold(StatesOf states_of) {
    clear(states_, task_.heads * state_size_);
    for (Index head = 0; head < task_.heads; ++head) {
      for (Index row = 0; row < queries_.count; ++row) {
        peak_of(states_ + head * state_size_, row) = kLowest;
      }
    }
    for (Index block = blocks().begin; block < blocks().end; ++block) {
      float* const more = states_of(block);
      for (Index head = 0; head < task_.heads; ++head) {
        add(states_ + head * state_size_, more + head * state_size_);
      }
    }
    for (Index head = 0; head < task_.heads; ++head) {
      Worker::select(task_, head);
      store(states_ + head * state_size_);
    }
  }

  void run(const Task& task) {
    select(task);
    fold([&](Index block) {
      run_block(block, block_states_);
      return block_states_;
    });
  }

 private:
  // Memory is the limit here, so a later operand arrives a line at a time during each product. If a
  // token's heads are adjacent, it comes in the order of the addresses: each head of the task asks
  // for all heads of some tokens.
  Prefetcher ahead(KeyReader& reader, Index block, Index head, Index steps) const {
    const Sequence& sequence = *queries_.sequence;
    if (!by_token_) {
      return reader.ahead(sequence, head_at(head), block, steps);
    }
    const Index count = smaller(kKeyBlock, sequence.kept - block * kKeyBlock);
    const Range keys{count * head / task_.heads, count * (head + 1) / task_.heads};
    if (keys.empty()) {
      return {};
    }
    Matrix tokens = reader.read(sequence, task_.keys, in_sequence(block, keys));
    tokens.columns.size *= task_.heads;
    return {tokens, steps};
  }

  // The channels of the queries follow each other without a gap, and so take few cache lines.
  Index panel_pitch() const { return queries_.count; }

  Head head_at(Index head) const {
    return {task_.keys.batch, task_.keys.response, task_.keys.head + head};
  }

  // Leaves the weights of a head, and stores their peaks and totals.
  void find_weights(Index block, Index head, float* state) {
    head_ = head_at(head);
    float* const weights = weights_ + head * weights_size_;
    const float* const panel = panels_ + head * panel_size(problem_.depth);
    const Index rows = queries_.count;
    const Range seen = queries_.seen(queries_.all(), block);
    const Range keys{seen.begin / Vec::kSize * Vec::kSize, seen.end};
    const Matrix source = read(key_reader_, block, keys);
    Prefetcher coming =
        ahead(value_reader_, block, head, divide_up(keys.size(), Vec::kSize) * problem_.depth / 4);
    const auto fetch = [&coming]() KITCHEN_LAMBDA { coming.step(); };
    for (Index first = keys.begin; first < keys.end; first += Vec::kSize) {
      const Index count = smaller(Vec::kSize, keys.end - first);
      pack(source.with_rows(first - keys.begin, count).transposed(), keys_, Vec::kSize);
      multiply_into<1>(rows, {panel, panel_pitch(), keys_, Vec::kSize, problem_.depth}, {},
                       scoring_.factor, weights + first, kKeyBlock, fetch);
    }

    const bool plain = seen.size() == kKeyBlock && queries_.see_all(queries_.all(), block, seen);
    if (!plain) {
      queries_.bias_by_row(block, keys, bias_);
    }
    scoring_.finish(weights, plain ? nullptr : bias_, rows * kKeyBlock / Vec::kSize);
    for (Index row = 0; row < rows; ++row) {
      float* const scores = weights + row * kKeyBlock;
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
  }

  void sum_values(Index block, Index head, float* state) {
    head_ = head_at(head);
    const float* const weights = weights_ + head * weights_size_;
    const Range seen = queries_.seen(queries_.all(), block);
    pack(read(value_reader_, block, seen), values_, value_pitch_);
    const Index steps = divide_up(problem_.value_depth, Vec::kSize) * seen.size() / 4;
    const Index next = by_token_ ? head + task_.heads : head + 1;
    Prefetcher coming = ahead(key_reader_, block + next / task_.heads, next % task_.heads, steps);
    const auto fetch = [&coming]() KITCHEN_LAMBDA { coming.step(); };
    const bool selects = !queries_.see_all(queries_.all(), block, seen) &&
                         !all_finite(values_, seen.size(), problem_.value_depth, value_pitch_);
    for (Index channel = 0; channel < problem_.value_depth; channel += Vec::kSize) {
      multiply_into<kKeyBlock>(
          queries_.count, {weights + seen.begin, 1, values_ + channel, value_pitch_, seen.size()},
          {selects ? bias_ + seen.begin : nullptr}, 1.0f, state + channel, value_pitch_, fetch);
    }
  }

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

  const Index state_size_, weights_size_;
  const bool by_token_;
  KeyReader key_reader_;
  Task task_{};
  float *panels_, *keys_, *states_, *block_states_, *weights_;
};

// How the work is cut up.
struct Plan {
  Index rows, heads;   // The most in one task.
  bool shares_blocks;  // The threads share the blocks of each task, and fold them afterwards.
};

// In a token-major or a paged cache, to decode one head at a time would take a little from each
// page of memory, and come back to it for every head. So a task takes as many heads as leave the
// threads evenly loaded. With a mask it cannot, since that gives each head its own keys.
Plan plan_for(const Problem& problem, Index threads) {
  const Index rows = rows_in_task(problem, threads);
  const Index blocks = divide_up(problem.most_keys, kKeyBlock);
  const Index sequences = problem.batches * problem.responses;
  const bool may_share = rows < Vec::kSize && blocks > 4;
  const bool alike = 8 * problem.pairs >= 7 * problem.batches * problem.most_pairs;
  const View& keys = problem.k.shared;
  const bool scattered = problem.sequences->pages || keys.head < keys.rows.rows.stride;
  const bool spans = scattered && !problem.mask.present() && !problem.k.own.present();

  for (Index heads = spans ? smaller(problem.key_heads, kMostHeads) : 1; heads > 1; --heads) {
    if (problem.key_heads % heads != 0) {
      continue;
    }
    const Index tasks = sequences * problem.key_heads / heads;
    const Index all_pairs = problem.pairs * problem.responses * problem.key_heads;
    if (threads == 1 || (alike && tasks % threads == 0) ||
        3 * threads * heads * problem.most_pairs <= all_pairs) {
      return {rows, heads, false};
    }
    // A window would leave most blocks, and so most threads, with nothing to do.
    const bool all_seen = problem.most_pairs >= problem.most_keys;
    if (may_share && alike && all_seen && tasks * blocks >= 4 * threads &&
        tasks * blocks * heads * FewRows::state_size(problem, rows) <= kMostSharedStates) {
      return {rows, heads, true};
    }
  }
  const Index tasks = sequences * problem.key_heads;
  return {rows, 1, may_share && tasks < 4 * threads && tasks % threads != 0};
}

void share_blocks(const Problem& problem, const View& out, const View& lse, const TaskList& list,
                  Plan plan, Scratch& scratch) {
  const Index blocks = divide_up(problem.most_keys, kKeyBlock);
  const Index size = FewRows::state_size(problem, plan.rows);
  float* const states = scratch.take(list.size() * blocks * plan.heads * size);
  parallel_for(list.size() * blocks, plan.heads * kKeyBlock * problem.depth * 2 + 1,
               [&](Index begin, Index end) {
                 FewRows worker(problem, out, lse, plan.rows, plan.heads);
                 for (Index item = begin; item < end; ++item) {
                   const Index block = item % blocks;
                   if (item == begin || block == 0) {
                     worker.select(list[item / blocks]);
                   }
                   if (block >= worker.blocks().begin && block < worker.blocks().end) {
                     worker.run_block(block, states + item * plan.heads * size);
                   }
                 }
               });
  parallel_for(list.size() * plan.heads, blocks * size, [&](Index begin, Index end) {
    FewRows worker(problem, out, lse, plan.rows, 1);
    for (Index item = begin; item < end; ++item) {
      const Index index = item / plan.heads, head = item % plan.heads;
      Task task = list[index];
      task.keys.head += head;
      task.heads = 1;
      worker.select(task);
      worker.fold([&](Index block) {
        return states + ((index * blocks + block) * plan.heads + head) * size;
      });
    }
  });
}

// `options` start at `causal`, and the results follow so many inputs.
void forward(Form form, const Tensor* tensors, int inputs, const double* options) {
  Scratch scratch;
  const Problem problem(form, tensors, options, scratch);
  const View out = problem.like_queries(tensors[inputs]);
  const View lse = problem.like_lse(tensors[inputs + 1]);
  const Index threads = threads_for_attention(problem);
  const Plan plan = plan_for(problem, threads);
  const TaskList list(problem, plan.rows, plan.heads, scratch);
  if (plan.shares_blocks) {
    return share_blocks(problem, out, lse, list, plan, scratch);
  }
  Tasks tasks(list.size());
  tasks.run(threads, [&] {
    FewRows few(problem, out, lse, smaller(plan.rows, Vec::kSize), plan.heads);
    std::optional<ManyRows<FloatProducts>> many;
    if (plan.rows >= Vec::kSize) {
      many.emplace(problem, out, lse, plan.rows);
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
