// Attention whose scores are exact int8 products. docs/serving.md has each operation.
//
// The keys lose their mean and are quantized once for the call, and the queries once for each task.
// From the scores on, all is as in attention_forward.h.
#include <limits>

#include "kernels/attention_forward.h"
#include "kernels/int8_rows.h"
#include "kernels/kernels.h"
#include "simd/dots.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// A row of codes is filled up with zeros to a multiple of this, which any engine takes whole.
constexpr Index kCodeStep = sizeof(simd::Register);

// Quantizes a row of floats, and returns its scale.
float quantize_padded(const float* values, Index depth, std::int8_t* codes) {
  std::memset(codes + depth, 0, round_up(depth, kCodeStep) - depth);
  return quantize_row(values, depth, codes);
}

// The codes of the keys of all heads. Each head has room for whole blocks.
class QuantizedKeys {
 public:
  QuantizedKeys(const Problem& problem, Scratch& scratch)
      : pitch(round_up(problem.depth, kCodeStep)),
        problem_(problem),
        heads_(problem.batches * problem.key_heads),
        blocks_(divide_up(problem.most_keys, kKeyBlock)),
        float_pitch_(pitch_for(problem.depth)),
        codes_(scratch.take<std::int8_t>(heads_ * blocks_ * kKeyBlock * pitch)),
        scales_(scratch.take(heads_ * blocks_ * kKeyBlock)) {
    Scratch brief;
    float* const sums = brief.take(heads_ * blocks_ * float_pitch_);
    Index* const counts = brief.take<Index>(heads_ * blocks_);
    for_each_block([&](Index index, Head at, Range keys, float* rows) {
      counts[index] = add_used(at, keys, rows, sums + index * float_pitch_);
    });
    for (Index first = 0; first < heads_ * blocks_; first += blocks_) {
      average(sums + first * float_pitch_, counts + first);
    }
    for_each_block([&](Index index, Head, Range keys, float* rows) {
      const float* const mean = sums + index / blocks_ * blocks_ * float_pitch_;
      for (Index key = 0; key < keys.size(); ++key, rows += float_pitch_) {
        for_each_vector(problem.depth, [=](auto at) KITCHEN_LAMBDA {
          at.keep(rows, at.load(rows) - at.load(mean));
        });
        const Index place = index * kKeyBlock + key;
        scales_[place] = quantize_padded(rows, problem.depth, codes_ + place * pitch);
      }
    });
  }

  // The codes and the scales of a block. Those past the last key mean nothing.
  const std::int8_t* codes(Head at, Index block) const { return codes_ + place(at, block) * pitch; }
  const float* scales(Head at, Index block) const { return scales_ + place(at, block); }

  Prefetcher ahead(Head at, Index block, Index steps) const {
    if (block >= blocks_) {
      return {};
    }
    char* const data = reinterpret_cast<char*>(codes_ + place(at, block) * pitch);
    return {{data, DType::kInt8, {1, 0}, {kKeyBlock * pitch, 1}}, steps};
  }

  const Index pitch;

 private:
  Index place(Head at, Index block) const {
    return ((at.batch * problem_.key_heads + at.head) * blocks_ + block) * kKeyBlock;
  }

  // Calls `body(index, head, keys, rows)` for the blocks of all heads, with their keys in fp32.
  template <class Body>
  void for_each_block(const Body& body) const {
    parallel_for(heads_ * blocks_, kKeyBlock * float_pitch_, [&](Index begin, Index end) {
      Scratch scratch;
      float* const rows = scratch.take(kKeyBlock * float_pitch_);
      for (Index index = begin; index < end; ++index) {
        const Index head = index / blocks_, first = index % blocks_ * kKeyBlock;
        const Head at{head / problem_.key_heads, 0, head % problem_.key_heads};
        const Range keys{first, smaller(first + kKeyBlock, problem_.most_keys)};
        pack(problem_.k.shared.of(at).with_rows(first, keys.size()), rows, float_pitch_);
        body(index, at, keys, rows);
      }
    });
  }

  // Returns a bit for each key of a block that some query sees. Under a causal mask the last query
  // sees all, so the search starts there.
  std::uint64_t used(Head at, Range keys) const {
    static_assert(kKeyBlock == 64);
    const View& mask = problem_.mask;
    const std::uint64_t all = ~std::uint64_t{0} >> (kKeyBlock - keys.size());
    if (!mask.present()) {
      return all;
    }
    const Index heads = mask.head ? problem_.group : 1;
    const Index queries = mask.rows.rows.stride ? problem_.most_queries : 1;
    std::uint64_t found = 0;
    for (Index row = heads * queries - 1; row >= 0 && found != all; --row) {
      const Matrix own = mask.of({at.batch, 0, at.head * problem_.group + row % heads});
      float bias[kKeyBlock];
      pack(own.with_rows(row / heads, 1).with_columns(keys.begin, keys.size()), bias, kKeyBlock);
      for (Index key = 0; key < keys.size(); ++key) {
        found |= std::uint64_t{bias[key] != -kInfinity} << key;
      }
    }
    return found;
  }

  // Sums the keys of a block that are used, and returns their number.
  Index add_used(Head at, Range keys, const float* rows, float* sums) const {
    const std::uint64_t marks = used(at, keys);
    Index count = 0;
    clear(sums, problem_.depth);
    for (Index key = 0; key < keys.size(); ++key) {
      if (marks >> key & 1) {
        add_to(sums, rows + key * float_pitch_, problem_.depth);
        ++count;
      }
    }
    return count;
  }

  // Leaves the mean of a head in place of the sums of its first block.
  void average(float* sums, const Index* counts) const {
    Index count = counts[0];
    for (Index block = 1; block < blocks_; ++block) {
      add_to(sums, sums + block * float_pitch_, problem_.depth);
      count += counts[block];
    }
    const Vec divisor = static_cast<float>(count);
    for_each_vector(problem_.depth,
                    [=](auto at) KITCHEN_LAMBDA { at.keep(sums, at.load(sums) / divisor); });
  }

  const Problem& problem_;
  const Index heads_, blocks_, float_pitch_;
  std::int8_t* codes_;
  float* scales_;
};

// The products of ManyRows. A word holds a few channels of one row. A panel has the queries' words
// side by side, and each word of a key is repeated across them.
template <class Engine>
class Int8Products {
 public:
  Int8Products(const Problem& problem, Index rows, Scratch& scratch, const QuantizedKeys& keys)
      : source_(keys),
        depth_(problem.depth),
        words_(keys.pitch / Engine::kDepth),
        factor_(Scoring(problem).factor),
        row_(scratch.take(pitch_for(depth_))),
        codes_(scratch.take<std::int8_t>(keys.pitch)),
        panels_(scratch.take<Word>(round_up(rows, Vec::kSize) * words_)),
        query_scales_(scratch.take(round_up(rows, Vec::kSize))),
        keys_(scratch.take<Word>(words_ / simd::kLanes * kSlicePitch)) {}

  void take_queries(const Matrix& rows) {
    // Stale scales could be subnormal, which is slow.
    clear(query_scales_, round_up(rows.rows.size, Vec::kSize));
    for (Index row = 0; row < rows.rows.size; ++row) {
      pack(rows.with_rows(row, 1), row_, 0);
      query_scales_[row] = quantize_padded(row_, depth_, codes_) * factor_;
      Word* const lane = panels_ + row / Vec::kSize * Vec::kSize * words_ + row % Vec::kSize;
      for (Index word = 0; word < words_; word += simd::kLanes) {
        const simd::Unsigned words = Engine::left(Engine::widened(codes_ + word * Engine::kDepth));
        for (Index next = 0; next < simd::kLanes; ++next) {
          lane[(word + next) * Vec::kSize] = words[next];
        }
      }
    }
  }

  Prefetcher take_keys(const Sequence&, Head at, Index block, Index count, Index steps) {
    const std::int8_t* codes = source_.codes(at, block);
    const Index slices = words_ / simd::kLanes;
    for (Index key = 0; key < count; ++key) {
      Word* const target = keys_ + key * simd::kLanes;
      simd::Unsigned excess{};
      for (Index slice = 0; slice < slices; ++slice, codes += kCodesInRegister<Engine>) {
        const simd::Unsigned words = Engine::widened(codes);
        simd::keep_as(target + slice * kSlicePitch, words);
        if constexpr (Engine::kOffset != 0) {
          Engine::add(excess, Engine::left(simd::Unsigned{}), words);
        }
      }
      starts_[key] = -simd::joined(excess, [](auto a, auto b) KITCHEN_LAMBDA { return a + b; });
    }
    std::memcpy(key_scales_, source_.scales(at, block), count * sizeof(float));
    return source_.ahead(at, block + 1, steps);
  }

  [[gnu::noinline]] void multiply(Index panel, Range keys, float* scores) const {
    const Index start = keys.begin / kTileStep * kTileStep;
    for_each_tile(keys.end - start, [&]<int Rows>(Tile<Rows>, Index first) KITCHEN_LAMBDA {
      multiply_tile<Rows>(panel, start + first, scores);
    });
  }

 private:
  using Word = std::uint32_t;

  // A slice has one register of words from each key of the block, so a tile finds its keys at
  // constant offsets. The extra cache line spreads the slices over the sets.
  static constexpr Index kSlicePitch = kKeyBlock * simd::kLanes + 16;

  template <int Rows>
  KITCHEN_INLINE void multiply_tile(Index panel, Index first, float* scores) const {
    simd::Unsigned low[Rows], high[Rows];
    unrolled<Rows>([&](auto row) KITCHEN_LAMBDA {
      low[row] = high[row] = simd::Unsigned{} + (Engine::kOffset ? starts_[first + row] : 0);
    });
    const Word* queries = panels_ + panel * Vec::kSize * words_;
    const Word* const end = queries + Vec::kSize * words_;
    const Word* keys = keys_ + first * simd::kLanes;
    while (queries < end) {
      unrolled<simd::kLanes>([&](auto word) KITCHEN_LAMBDA {
        const auto of_low = simd::load_as<simd::Unsigned>(queries);
        const auto of_high = simd::load_as<simd::Unsigned>(queries + simd::kLanes);
        queries += Vec::kSize;
        unrolled<Rows>([&](auto row) KITCHEN_LAMBDA {
          const simd::Unsigned key = simd::Unsigned{} + keys[row * simd::kLanes + word];
          Engine::add(low[row], of_low, key);
          Engine::add(high[row], of_high, key);
        });
      });
      keys += kSlicePitch;
    }
    const Vec query_scales = load(query_scales_ + panel * Vec::kSize);
    unrolled<Rows>([&](auto row) KITCHEN_LAMBDA {
      const Vec sums(simd::to_floats(simd::Integers(low[row])),
                     simd::to_floats(simd::Integers(high[row])));
      keep(scores + (first + row) * Vec::kSize, sums * key_scales_[first + row] * query_scales);
    });
  }

  const QuantizedKeys& source_;
  const Index depth_, words_;
  const float factor_;
  float* row_;
  std::int8_t* codes_;
  Word* panels_;
  float* query_scales_;
  Word* keys_;
  float key_scales_[kKeyBlock] = {};
  Word starts_[kKeyBlock] = {};  // They take out what the engine adds to the codes of a query.
};

}  // namespace

KITCHEN_KERNEL(int8_attention) {
  constexpr double kNone = std::numeric_limits<double>::quiet_NaN();
  const auto& [q, k, v, mask, result] = first<5>(call.tensors);
  const Tensor inputs[] = {q, k, v, kAbsent, mask};
  const double options[] = {false, call.scalars[0], kNone, kNone};
  Scratch scratch;
  const Problem problem(Form::kBatched, inputs, options, scratch);
  const View out = problem.like_queries(result), lse;
  const QuantizedKeys keys(problem, scratch);
  const Index threads = threads_for_attention(problem), rows = rows_in_task(problem, threads);
  const TaskList list(problem, rows, 1, scratch);
  Tasks tasks(list.size());
  with_dot_engine([&]<class Engine>() {
    tasks.run(threads, [&] {
      ManyRows<Int8Products<Engine>> worker(problem, out, lse, rows, keys);
      for (Index index; tasks.take(index);) {
        worker.run(list[index]);
      }
    });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
