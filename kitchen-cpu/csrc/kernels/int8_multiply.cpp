// The blocked integer product.
//
// Lanes run across the tokens, which are quantized and transposed once, a slab at a time. So the
// weight is never transposed: a strip of its rows is decoded into the L1 cache, and goes past a
// block of tokens that stays in the L2 cache. The sums are transposed back as they are finished.
#include "kernels/int8_multiply.h"

#include "kernels/int8_tiles.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// A span of a block's tokens is 256 KiB, and its sums are at most 200 KiB.
constexpr Index kSpanWords = 256;
constexpr Index kBlockTokens = 256;
constexpr Index kBlockColumns = 192;
constexpr Index kSlabBytesOfThread = 2 << 20;

constexpr Index kStripPitch = pitch_for(kSpanWords);
constexpr Index kSumPitch = pitch_for(kBlockTokens);
constexpr Index kRowPitch = pitch_for(kBlockColumns);

// Some consecutive tokens, in panels one vector wide.
struct Slab {
  Index first, count;
  std::uint32_t* panels;
  Index panel_pitch;
  Token* tokens;

  std::uint32_t* panel(Index token) const { return panels + token / Vec::kSize * panel_pitch; }
};

template <class Engine>
void fill(const IntegerProduct& product, const Slab& slab, Index padded, Index words) {
  parallel_for(padded / Vec::kSize, Vec::kSize * words * 8, [&](Index begin, Index end) {
    Scratch scratch;
    const Index pitch = pitch_for(words);
    std::uint32_t* const rows = scratch.take<std::uint32_t>(Vec::kSize * pitch);
    for (Index first = begin * Vec::kSize; first < end * Vec::kSize; first += Vec::kSize) {
      const Index count = smaller(Vec::kSize, slab.count - first);
      for (Index row = 0; row < count; ++row) {
        slab.tokens[first + row] =
            product.load<Engine>(slab.first + first + row, rows + row * pitch);
      }
      if (count > 0) {
        transpose_words(rows, count, words, pitch, slab.panel(first), Vec::kSize);
      } else {
        std::memset(slab.panel(first), 0, words * Vec::kSize * sizeof *rows);
      }
    }
  });
}

template <class Tiles>
class Worker {
 public:
  Worker(const IntegerProduct& product, const Slab& slab)
      : product_(product),
        slab_(slab),
        epilogue_(product, kBlockColumns, scratch_),
        strip_(scratch_.take<std::uint32_t>(Tiles::kRows * kStripPitch)),
        sums_(scratch_.take<std::uint32_t>(kBlockColumns * kSumPitch)),
        rows_(scratch_.take<std::uint32_t>(Vec::kSize * kRowPitch)) {
    std::memset(strip_, 0, Tiles::kRows * kStripPitch * sizeof *strip_);
  }

  void run(Index first_token, Index tokens, Index first_column, Index columns) {
    const Matrix weight = product_.weight.with_rows(first_column, columns);
    const Index segment = product_.segment();
    const auto strip = [&](Index row, Index code) {
      return weight.with_rows(row, smaller(Tiles::kRows, columns - row))
          .with_columns(code, larger(0, smaller(kSpan, weight.columns.size - code)));
    };
    for (Index code = 0; code < segment; code += kSpan) {
      const Index length = smaller(kSpan, segment - code);
      for (Index part = 0; part < product_.codes_in_byte; ++part) {
        const Index word = (part * segment + code) / Engine::kDepth;
        for (Index row = 0; row < columns; row += Tiles::kRows) {
          product_.codes_in_byte == 1 ? decode<1>(strip(row, code), part)
                                      : decode<2>(strip(row, code), part);
          const bool last = row + Tiles::kRows >= columns;
          next_ = {last ? strip(0, code + length) : strip(row + Tiles::kRows, code),
                   divide_up(tokens, Tiles::kColumns)};
          run_strip({strip_, slab_.panel(first_token) + word * Vec::kSize, slab_.panel_pitch,
                     length / Engine::kDepth},
                    word > 0, sums_ + row * kSumPitch, tokens);
        }
      }
    }
    epilogue_.select(first_column, columns);
    for (Index first = 0; first < tokens; first += Vec::kSize) {
      const Index count = smaller(Vec::kSize, tokens - first);
      transpose_words(sums_ + first, columns, Vec::kSize, kSumPitch, rows_, kRowPitch);
      for (Index row = 0; row < count; ++row) {
        const Index token = first_token + first + row;
        epilogue_.finish(slab_.first + token, slab_.tokens[token], rows_ + row * kRowPitch);
      }
    }
  }

 private:
  using Engine = typename Tiles::Engine;
  static constexpr Index kSpan = kSpanWords * Engine::kDepth;
  static_assert(kBlockColumns % Tiles::kRows == 0 && kBlockTokens % Tiles::kColumns == 0);

  // What an earlier strip left past the end of this one meets the tokens' zeros, or is not used.
  template <int CodesInByte>
  void decode(const Matrix source, Index part) {
    constexpr Index kStep = kCodesInRegister<Engine>;
    const Index width = source.columns.size, step = source.columns.stride;
    for (Index row = 0; row < source.rows.size; ++row) {
      const auto* const bytes = reinterpret_cast<const std::int8_t*>(source.row(row));
      auto* const target = reinterpret_cast<typename Engine::Code*>(strip_ + row * kStripPitch);
      const auto write = [=](Index at, const std::int8_t* from) KITCHEN_LAMBDA {
        simd::keep_as(target + at, weight_codes<Engine, CodesInByte>(Engine::widened(from), part));
      };
      Index at = 0;
      for (; step == 1 && at + kStep <= width; at += kStep) {
        write(at, bytes + at);
      }
      for (; at < width; at += kStep) {
        std::int8_t gathered[kStep] = {};
        for (Index index = 0; index < smaller(kStep, width - at); ++index) {
          gathered[index] = bytes[(at + index) * step];
        }
        write(at, gathered);
      }
    }
  }

  [[gnu::noinline]] void run_strip(WordOperands operands, bool adds, std::uint32_t* sums,
                                   Index tokens) {
    for (Index token = 0; token < tokens; token += Tiles::kColumns) {
      next_.step();
      Tiles::template multiply<kStripPitch>(operands, adds, sums + token, kSumPitch);
      operands.panel += Tiles::kColumns / Vec::kSize * operands.panel_pitch;
    }
  }

  const IntegerProduct& product_;
  const Slab& slab_;
  [[maybe_unused]] Tiles tiles_;
  Scratch scratch_;
  Epilogue epilogue_;
  std::uint32_t *strip_, *sums_, *rows_;
  Prefetcher next_;
};

// The size of pieces that are whole units, at most `longest`, and as even as can be.
Index piece_size(Index length, Index pieces, Index unit, Index longest) {
  return round_up(divide_up(length, larger(pieces, divide_up(length, longest))), unit);
}

template <class Tiles>
void multiply_blocks(const IntegerProduct& product) {
  using Engine = typename Tiles::Engine;
  const Index tokens = product.out.rows.size, columns = product.out.columns.size;
  const Index words = product.codes_in_byte * product.segment() / Engine::kDepth;
  const Index threads = threads_for(tokens * columns * (words / 16 + 1));
  const Index fitting = threads * kSlabBytesOfThread / (words * 4) / kBlockTokens * kBlockTokens;
  const Index slab_size = piece_size(tokens, 1, Tiles::kColumns, larger(fitting, kBlockTokens));

  Scratch scratch;
  Slab slab{0, 0, nullptr, panel_size(words), scratch.take<Token>(slab_size)};
  slab.panels = scratch.take<std::uint32_t>(slab_size / Vec::kSize * slab.panel_pitch);
  for (; slab.first < tokens; slab.first += slab_size) {
    slab.count = smaller(slab_size, tokens - slab.first);
    fill<Engine>(product, slab, round_up(slab.count, Tiles::kColumns), words);

    const Index height = piece_size(slab.count, 1, Tiles::kColumns, kBlockTokens);
    const Index down = divide_up(slab.count, height);
    const Index waves = divide_up(down * divide_up(columns, kBlockColumns), threads);
    const Index width = piece_size(columns, waves * threads / down, Tiles::kRows, kBlockColumns);
    Tasks tasks(down * divide_up(columns, width));
    tasks.run(threads, [&] {
      Worker<Tiles> worker(product, slab);
      for (Index task; tasks.take(task);) {
        const Index top = task % down * height, left = task / down * width;
        worker.run(top, smaller(height, slab.count - top), left, smaller(width, columns - left));
      }
    });
  }
}

}  // namespace

Epilogue::Epilogue(const IntegerProduct& product, Index most_columns, Scratch& scratch)
    : product_(product),
      scales_(scratch.take(pitch_for(most_columns))),
      bias_(product.bias.present() ? scratch.take(pitch_for(most_columns)) : nullptr),
      residual_(product.residual.present() ? scratch.take(pitch_for(most_columns)) : nullptr),
      residual_scales_(residual_ ? scratch.take(pitch_for(most_columns)) : nullptr) {}

void Epilogue::select(Index first, Index count) {
  first_ = first;
  count_ = count;
  const auto widen_into = [=](float* target, const Matrix& vector) {
    if (target) {
      pack(vector.with_rows(0, 1).with_columns(first, count), target, 0);
    }
  };
  widen_into(scales_, product_.weight_scale);
  widen_into(bias_, product_.bias);
  widen_into(residual_scales_, product_.residual_scale);
}

void Epilogue::finish(Index index, Token token, const std::uint32_t* sums) const {
  if (residual_) {
    pack(product_.residual.with_rows(index, 1).with_columns(first_, count_), residual_, 0);
  }
  const int shift = product_.codes_in_byte == 2 ? 4 : 0;
  const auto exact = [=](Index at) KITCHEN_LAMBDA {
    const simd::Unsigned sum = simd::load_as<simd::Unsigned>(sums + at) - token.excess;
    return simd::to_floats(simd::Integers(sum) >> shift);
  };
  with_float_type(product_.out.dtype, [&]<class T>() {
    T* const target = reinterpret_cast<T*>(product_.out.row(index)) + first_;
    for_each_vector(count_, [=, *this](auto at) KITCHEN_LAMBDA {
      const Vec sum(exact(at.index), exact(at.index + simd::kLanes));
      Vec y = sum * (load(scales_ + at.index) * token.scale);
      if (bias_) {
        y = y + load(bias_ + at.index);
      }
      if (residual_) {
        y = y * load(residual_scales_ + at.index) + load(residual_ + at.index);
      }
      at.store(target, y);
    });
  });
}

void multiply(const IntegerProduct& product) {
  if (has_few_tokens(product)) {
    return multiply_few_tokens(product);
  }
#if defined(KITCHEN_HAS_TILES)
  if (dot_unit(simd::kLanes) == DotUnit::kTiles) {
    return multiply_blocks<MatrixTiles>(product);
  }
#endif
  with_dot_engine([&]<class Engine>() { multiply_blocks<VectorTiles<Engine>>(product); });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
