// Attention of a few queries over a cache, with the keys of a sequence split over the GPU.
//
// The order folds the blocks of 64 keys from left to right, and so only a sequence's first blocks
// can be folded apart from the others. They are its lead. Each later block leaves a state of its
// own, and `join_states` folds those. So where a sequence is cut changes no bit.
//
// The host knows no length. `plan_split` deals out the slots for states on the device.
#pragma once

#include "attention_fold.cuh"
#include "attention_problem.cuh"
#include "prefix_sums.cuh"
#include "teams.cuh"
#include "tile.cuh"

namespace kitchen::gpu {

// A task is so many rows, which share their keys, and so many channels of their results.
constexpr int kTaskRows = 4;
constexpr int kTaskChannels = 4 * kWarp;

struct Split {
  Problem problem;
  Tensor ends;           // For each sequence, the later blocks of it and of those before it.
  Tensor weights, sums;  // (slot, key head, row, ...). All leads come first.
  Tensor out, lse;
  Index tasks;  // In one slot.
  Index room;   // The slots for later blocks.
  Index warps;  // That the GPU runs at once.
  Index pages;  // In the cache.

  // A row is a query of a head. Those of a sequence with more queries are left to the tiles.
  KITCHEN_INLINE int rows(const Sequence& sequence) const {
    return sequence.queries <= problem.few ? sequence.queries * static_cast<int>(problem.group) : 0;
  }

  // The keys that any query sees.
  KITCHEN_INLINE Span keys(const Sequence& sequence) const {
    return rows(sequence) == 0 ? Span{}
                               : Span{problem.visible(sequence, 0).begin,
                                      problem.visible(sequence, sequence.queries - 1).end};
  }

  KITCHEN_INLINE Index later_before(Index batch) const {
    return batch == 0 ? 0 : reinterpret_cast<const int*>(ends.data)[batch - 1];
  }

  KITCHEN_INLINE Index state(Index slot, Index key_head, Index row) const {
    return (slot * problem.key_heads + key_head) * problem.few * problem.group + row;
  }
  KITCHEN_INLINE Weights& weights_of(Index state) const {
    return reinterpret_cast<Weights*>(weights.data)[state];
  }
  KITCHEN_INLINE Row<float> sums_of(Index state) const {
    return Row<float>{sums.data}.moved(state * sums.width());
  }
};

KITCHEN_INLINE Span blocks_of(Span keys) {
  return {keys.begin / kKeyBlock, (keys.end + kKeyBlock - 1) / kKeyBlock};
}

constexpr int kCheckedAtOnce = 8;

// Checks a stretch of a row of the block table.
KITCHEN_INLINE void check_pages(const Split& call, Index batch) {
  const Problem& problem = call.problem;
  const Index width = problem.table.width(), stretch = kCheckedAtOnce * blockDim.x;
  const Index first = take_digit(batch, (width - 1) / stretch + 1) * stretch + threadIdx.x;
  const Index length = smaller(integer(problem.lengths, batch), problem.keys);
  bool sound = true;
  unrolled<kCheckedAtOnce>([&](int i) {
    const Index column = first + i * blockDim.x;
    if (column * problem.page_size < length) {
      const Index page = problem.page(batch, column);
      sound &= page >= 0 && page < call.pages;
    }
  });
  if (!sound) {
    fail("`block_table` must name blocks of the cache");
  }
}

// One warp checks the lengths and plans. The blocks after its own check the table.
//
// A lead is one warp's fair share of all the work, so a batch that fills the GPU as it is has no
// later blocks. If there are more than there is room for, each lead grows in proportion.
KITCHEN_INLINE void plan_split(const Split& call) {
  if (blockIdx.x > 0) {
    return check_pages(call, blockIdx.x - 1);
  }
  if (threadIdx.x >= kWarp) {
    return;
  }
  const Problem& problem = call.problem;
  const auto blocks = [&](Index batch) -> Index {
    const Index length = integer(problem.lengths, batch);
    if (length < 0 || length > problem.keys) {
      fail("`kv_lengths` must be from 0 to the keys that there is room for");
      return 0;
    }
    const Span found = blocks_of(call.keys(problem.sequence(batch)));
    return found.end - found.begin;
  };
  const auto total = [&](auto count) {
    return prefix_sums(problem.batches, count, [](Index, Index) {});
  };
  const Index lead = larger<Index>(1, total(blocks) * call.tasks / call.warps);
  const auto wanted = [&](Index batch) { return larger<Index>(0, blocks(batch) - lead); };
  const Index demand = total(wanted);
  const auto granted = [&](Index batch) {
    return demand <= call.room ? wanted(batch) : wanted(batch) * call.room / demand;
  };
  prefix_sums(problem.batches, granted, [&](Index batch, Index end) {
    reinterpret_cast<int*>(call.ends.data)[batch] = static_cast<int>(end);
  });
}

// N channels of a row as they lie in memory, or with `Any` as fp32. Past its end they are zeros.
template <class T>
struct Channels {
  using Stored = T;

  template <int N>
  KITCHEN_INLINE static Raw<N * sizeof(T)> fetch(const Tensor& tensor, char* row, Index first) {
    return first < tensor.width() ? Row<T>{row}.fetch(At<N>{first}) : Raw<N * sizeof(T)>{};
  }
};

template <>
struct Channels<Any> {
  using Stored = float;

  template <int N>
  KITCHEN_INLINE static Raw<4 * N> fetch(const Tensor& tensor, char* row, Index first) {
    const Row<Any> source{row, tensor.step() * size_of(tensor.dtype), tensor.dtype};
    Raw<4 * N> raw{};
#pragma unroll 1
    for (int i = N - 1; i >= 0; --i) {  // Registers have no index, so the words move up instead.
      unrolled<N - 1>([&](int word) { raw.word[N - 1 - word] = raw.word[N - 2 - word]; });
      raw.word[0] = first + i < tensor.width() ? to_bits(source[first + i]) : 0;
    }
    return raw;
  }
};

// The two products of a block of keys, by one warp. Each is a chain, so for the scores a lane takes
// two keys, and for the values four channels.
template <class T>
class KeyBlock {
  using Stored = typename Channels<T>::Stored;
  // Four lanes load 64 adjacent bytes of a key. Shared memory brings them to the key's own lane.
  static constexpr int kUnit = 16 / sizeof(Stored), kUnits = 4, kPiece = kUnits * kUnit;
  // The typed kernels have 4 KiB on their way. `Any` waits for each element anyway.
  static constexpr int kValuesAhead = kLanes<T> == 1 ? 2 : 32 / sizeof(Stored);
  static constexpr int kKeysAhead = kLanes<T> == 1 ? 1 : 8;

 public:
  struct alignas(16) Memory {
    char keys[kKeyBlock][16 * (kUnits + 1)];  // The gap keeps lanes out of each other's banks.
    float queries[kPiece][kTaskRows];
    float weights[kKeyBlock][kTaskRows];
    // In bytes. Of a pointer from here, the compiler would not know that it is to global memory.
    Index key_rows[kKeyBlock], value_rows[kKeyBlock];
  };

  // Keys outside `keys` may not exist. The nearest one stands in for them, and is not seen.
  KITCHEN_INLINE KeyBlock(Memory& memory, const Problem& problem, Head key_head, Span keys,
                          int first)
      : memory_(memory), problem_(problem) {
    unrolled<2>([&](int half) {
      Head at = key_head;
      const int place =
          problem.turn_to_page(at, larger(keys.begin, smaller(keys.end - 1, first + key(half))));
      memory.key_rows[key(half)] = row_of(problem.k, at, place).data - problem.k.data;
      values_[half] = row_of(problem.v, at, place).data - problem.v.data;
    });
    __syncthreads();
  }

  KITCHEN_INLINE static int key(int half) { return half * kWarp + threadIdx.x; }

  // Adds the products of the rows with this lane's keys. Each lane gives row `lane % 4` of q.
  KITCHEN_INLINE void dots(Lanes<kTaskRows> (&sums)[2], char* query) {
    const int lane = threadIdx.x, unit = lane % kUnits;
    const Index depth = problem_.k.width();
#pragma unroll 1
    for (Index first = 0; first < depth; first += kPiece) {
      constexpr int kOwn = kPiece * kTaskRows / kWarp;
      const int own = lane / kTaskRows * kOwn;
      const auto q = Channels<T>::template fetch<kOwn>(problem_.q, query, first + own);
#pragma unroll 1
      for (int top = lane / kUnits; top < kKeyBlock; top += 8 * kKeysAhead) {
        Raw<16> fetched[kKeysAhead];
        unrolled<kKeysAhead>([&](int i) {
          fetched[i] = Channels<T>::template fetch<kUnit>(
              problem_.k, problem_.k.data + memory_.key_rows[top + 8 * i], first + unit * kUnit);
        });
        unrolled<kKeysAhead>(
            [&](int i) { fetched[i].store(memory_.keys[top + 8 * i] + 16 * unit); });
      }
      const Lanes<kOwn> wide = widened<Stored, kOwn>(q);
      unrolled<kOwn>([&](int i) { memory_.queries[own + i][lane % kTaskRows] = wide[i]; });
      __syncthreads();
#pragma unroll 1
      for (int channel = 0; channel < kPiece; channel += kUnit) {
        unrolled<2>([&](int half) {
          const auto k = Row<Stored>{memory_.keys[key(half)]}(At<kUnit>{channel});
          unrolled<kUnit>([&](int i) {
            sums[half] = fused(rows_at(memory_.queries[channel + i]), k[i], sums[half]);
          });
        });
      }
      __syncthreads();
    }
  }

  KITCHEN_INLINE void set_weights(const Lanes<kTaskRows> (&weights)[2]) {
    unrolled<2>([&](int half) {
      Raw<16> raw;
      unrolled<kTaskRows>([&](int row) { raw.word[row] = to_bits(weights[half][row]); });
      raw.store(reinterpret_cast<char*>(memory_.weights[key(half)]));
      memory_.value_rows[key(half)] = values_[half];
    });
    __syncthreads();
  }

  // Adds `weights @ values` over the first `count` keys, for four channels.
  KITCHEN_INLINE void add_weighted(Lanes<4> (&sums)[kTaskRows], Index channel, int count) {
#pragma unroll 1
    for (int first = 0; first < count; first += kValuesAhead) {
      Raw<4 * sizeof(Stored)> fetched[kValuesAhead];
      unrolled<kValuesAhead>([&](int i) {
        fetched[i] = Channels<T>::template fetch<4>(
            problem_.v, problem_.v.data + memory_.value_rows[first + i], channel);
      });
      unrolled<kValuesAhead>([&](int i) {
        const Lanes<4> v = Row<Stored>::value(fetched[i]);
        const Lanes<kTaskRows> weights = rows_at(memory_.weights[first + i]);
        unrolled<kTaskRows>(
            [&](int row) { sums[row] = fused_or_skipped(weights[row], v, sums[row]); });
      });
    }
  }

 private:
  KITCHEN_INLINE static Lanes<kTaskRows> rows_at(float* place) {
    return Row<float>{reinterpret_cast<char*>(place)}(At<kTaskRows>{0});
  }

  Memory& memory_;
  const Problem& problem_;
  Index values_[2];
};

template <class T>
KITCHEN_INLINE void make_state(const Split& call, typename KeyBlock<T>::Memory& memory,
                               Index slot) {
  const Problem& problem = call.problem;
  const int group = static_cast<int>(problem.group);
  const Index channel_tiles = larger<Index>(0, call.out.width() - 1) / kTaskChannels + 1;
  const Index channel = take_digit(slot, channel_tiles) * kTaskChannels + 4 * threadIdx.x;
  const int first_row =
      static_cast<int>(take_digit(slot, (problem.few * group - 1) / kTaskRows + 1)) * kTaskRows;
  const Index key_head = take_digit(slot, problem.key_heads), later = slot - problem.batches;
  const auto has_ended = [&](Index batch) { return call.later_before(batch + 1) <= later; };
  const Index batch = later < 0 ? slot : count_while(problem.batches, has_ended);
  const Sequence sequence = problem.sequence(batch);
  const int rows = call.rows(sequence);
  if (first_row >= rows) {
    return;
  }

  const Span keys = call.keys(sequence);
  Span blocks = blocks_of(keys);
  const Index after = call.later_before(batch + 1) - larger(later + 1, call.later_before(batch));
  blocks.end -= static_cast<int>(after);
  blocks.begin = later < 0 ? blocks.begin : blocks.end - 1;

  // Rows past the last repeat it, and are not stored.
  const auto row_number = [&](int row) { return smaller(rows - 1, first_row + row); };
  Span spans[kTaskRows];
  unrolled<kTaskRows>(
      [&](int row) { spans[row] = problem.visible(sequence, row_number(row) / group); });
  const int own = row_number(threadIdx.x % kTaskRows);
  char* const query = row_of(problem.q, {batch, 0, key_head * group + own % group},
                             sequence.first_query + own / group)
                          .data;

  Weights folded[kTaskRows];
  Lanes<4> sums[kTaskRows] = {};
#pragma unroll 1
  for (int first = blocks.begin * kKeyBlock; first < blocks.end * kKeyBlock; first += kKeyBlock) {
    KeyBlock<T> block(memory, problem, {batch, 0, key_head}, keys, first);
    Lanes<kTaskRows> weights[2] = {};
    block.dots(weights, query);
    Rescale rescales[kTaskRows];
    unrolled<kTaskRows>([&](int row) {
      Score scores[2];
      unrolled<2>([&](int half) {
        scores[half] = problem.score(weights[half][row], spans[row].has(first + block.key(half)));
      });
      const float peak = ceilf(largest(fmaxf(fmaxf(kLowest, scores[0].value), scores[1].value)));
      const auto powers =
          Lanes<2>::of([&](int i) { return portable::exp2(scores[i].value - peak); });
      unrolled<2>([&](int i) { weights[i].lane[row] = scores[i].seen ? powers[i] : kSkipped; });
      rescales[row] = folded[row].add({peak, Warp::fold(powers[0] + powers[1])});
    });
    block.set_weights(weights);
    Lanes<4> more[kTaskRows] = {};
    block.add_weighted(more, channel, smaller(kKeyBlock, keys.end - first));
    unrolled<kTaskRows>([&](int row) { sums[row] = rescales[row](sums[row], more[row]); });
  }

  unrolled<kTaskRows>([&](int row) {
    const Index state = call.state(slot, key_head, first_row + row);
    if (first_row + row < rows && channel < call.sums.width()) {
      call.sums_of(state).store(At<4>{channel}, sums[row]);
    }
    if (first_row + row < rows && channel == 0) {
      call.weights_of(state) = folded[row];
    }
  });
}

// A block is one warp. The first ones make a lead each, and the others share the later blocks.
template <class T>
KITCHEN_INLINE void make_states(const Split& call) {
  __shared__ typename KeyBlock<T>::Memory memory;
  const Index batches = call.problem.batches, leads = batches * call.tasks;
  const Index end = leads + call.later_before(batches) * call.tasks;
  const Index step = blockIdx.x < leads ? end : gridDim.x - leads;
#pragma unroll 1
  for (Index task = blockIdx.x; task < end; task += step) {
    make_state<T>(call, memory, task);
  }
}

// A thread for each element of the result. The chain is long, so many states are on their way.
KITCHEN_INLINE void join_states(const Split& call) {
  constexpr int kAhead = 16;
  const Problem& problem = call.problem;
  Index batch = thread_in_grid();
  const Index channel = take_digit(batch, call.sums.width());
  const Index row = take_digit(batch, problem.few * problem.group);
  const Index key_head = take_digit(batch, problem.key_heads);
  if (batch >= problem.batches) {
    return;
  }
  const Sequence sequence = problem.sequence(batch);
  if (row >= call.rows(sequence)) {
    return;
  }
  const Index lead = call.state(batch, key_head, row), step = call.state(1, 0, 0);
  const Index later = call.state(problem.batches + call.later_before(batch), key_head, row);
  const int count = static_cast<int>(call.later_before(batch + 1) - call.later_before(batch));
  Weights folded = call.weights_of(lead);
  float sum = call.sums_of(lead)[channel];
#pragma unroll 1
  for (int first = 0; first < count; first += kAhead) {
    Weights weights[kAhead];
    float sums[kAhead];
    unrolled<kAhead>([&](int i) {
      const Index state = later + smaller(first + i, count - 1) * step;
      weights[i] = call.weights_of(state);
      sums[i] = call.sums_of(state)[channel];
    });
    unrolled<kAhead>([&](int i) {
      if (first + i < count) {
        sum = folded.add(weights[i])(sum, sums[i]);
      }
    });
  }
  const Head head{batch, 0, key_head * problem.group + row % problem.group};
  const Index query = sequence.first_query + row / problem.group;
  if (channel < call.out.width()) {
    row_of(call.out, head, query).store(At<1>{channel}, folded.result(sum));
  }
  if (call.lse.present() && channel == 0) {
    folded.store_lse(row_of(call.lse, head, query));
  }
}

}  // namespace kitchen::gpu
