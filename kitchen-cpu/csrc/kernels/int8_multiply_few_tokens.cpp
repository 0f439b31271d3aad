// The integer product of a few tokens, as in decoding. Lanes run along K, so the weight is read
// once, from where it lies, and decoded in registers.
#include "kernels/int8_multiply.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// From here on, the blocked product wins although its lanes are not all used.
constexpr Index kMostTokens = Vec::kSize * 3 / 4;
constexpr int kTokensAtOnce = 4;
// The sums of a piece of the result stay in the L1 cache.
constexpr Index kPieceColumns = 512;
constexpr Index kSumPitch = pitch_for(kPieceColumns);
// How many bytes ahead to fetch in a stream of the weight's rows.
constexpr Index kAhead = 1024;

// Some tokens times some rows of the weight.
struct Piece {
  Matrix weight;
  const char* codes;
  Index segment;
  std::uint32_t* sums;
};

// Each of a tile's rows of the weight works through its own run of them, which makes long streams
// for the memory.
template <class Engine, int CodesInByte, int Tokens>
[[gnu::noinline]] void multiply_piece(const Piece& piece) {
  using simd::Unsigned;
  constexpr int kStreams = Tokens * 4 <= simd::kRegisters / 2 ? 4 : 2;
  constexpr Index kStep = kCodesInRegister<Engine>;
  const auto* const codes = reinterpret_cast<const typename Engine::Code*>(piece.codes);
  const Index rows = piece.weight.rows.size, width = piece.weight.columns.size;
  const Index segment = piece.segment;
  const Index run = divide_up(rows, kStreams);
  for (Index first = 0; first < run; ++first) {
    const std::int8_t* weights[kStreams];
    Unsigned sums[kStreams][Tokens];
    unrolled<kStreams>([&](int stream) KITCHEN_LAMBDA {
      const Index row = smaller(stream * run + first, rows - 1);
      weights[stream] = reinterpret_cast<const std::int8_t*>(piece.weight.row(row));
      unrolled<Tokens>([&](int token) KITCHEN_LAMBDA { sums[stream][token] = Unsigned{}; });
    });
    const auto add = [&](int stream, const std::int8_t* bytes, Index at) KITCHEN_LAMBDA {
      const Unsigned widened = Engine::widened(bytes);
      unrolled<CodesInByte>([&](int part) KITCHEN_LAMBDA {
        const Unsigned left = weight_codes<Engine, CodesInByte>(widened, part);
        unrolled<Tokens>([&](int token) KITCHEN_LAMBDA {
          const auto* const right = codes + (token * CodesInByte + part) * segment + at;
          Engine::add(sums[stream][token], left, simd::load_as<Unsigned>(right));
        });
      });
    };
    Index at = 0;
    for (; at + 64 <= width; at += 64) {
      unrolled<kStreams>([&](int stream)
                             KITCHEN_LAMBDA { simd::prefetch(weights[stream] + at + kAhead); });
#pragma GCC unroll 4
      for (Index within = at; within < at + 64; within += kStep) {
        unrolled<kStreams>([&](int stream)
                               KITCHEN_LAMBDA { add(stream, weights[stream] + within, within); });
      }
    }
    if (at < width) {
      alignas(64) std::int8_t tails[kStreams][64] = {};
      for (int stream = 0; stream < kStreams; ++stream) {
        for (Index index = at; index < width; ++index) {
          tails[stream][index - at] = weights[stream][index];
        }
      }
      for (Index within = 0; at + within < width; within += kStep) {
        unrolled<kStreams>(
            [&](int stream) KITCHEN_LAMBDA { add(stream, tails[stream] + within, at + within); });
      }
    }
    unrolled<kStreams>([&](int stream) KITCHEN_LAMBDA {
      unrolled<Tokens>([&](int token) KITCHEN_LAMBDA {
        piece.sums[token * kSumPitch + stream * run + first] =
            IntegerProduct::total(sums[stream][token]);
      });
    });
  }
}

template <class Engine>
void multiply_with(const IntegerProduct& product) {
  const Index count = product.out.rows.size, columns = product.out.columns.size;
  const Index token_bytes = product.codes_in_byte * product.segment() * 4 / Engine::kDepth;
  Scratch outer;
  char* const codes = outer.take<char>(count * token_bytes);
  Token tokens[kMostTokens];
  for (Index token = 0; token < count; ++token) {
    tokens[token] = product.load<Engine>(token, codes + token * token_bytes);
  }

  void (*kernels[kTokensAtOnce])(const Piece&);
  unrolled<kTokensAtOnce>([&](auto index) {
    kernels[index] = product.codes_in_byte == 1 ? multiply_piece<Engine, 1, index + 1>
                                                : multiply_piece<Engine, 2, index + 1>;
  });
  // Later tokens find a piece of the weight in the L2 cache.
  const Index cached = larger(1, (128 << 10) / product.segment() / Vec::kSize) * Vec::kSize;
  const Index widest = count > kTokensAtOnce ? smaller(cached, kPieceColumns) : kPieceColumns;

  const Index work = Vec::kSize * (product.segment() * (count + 1) / 4 + 1);
  parallel_for(divide_up(columns, Vec::kSize), work, [&](Index begin, Index end) {
    Scratch scratch;
    Epilogue epilogue(product, kPieceColumns, scratch);
    std::uint32_t* const sums = scratch.take<std::uint32_t>(kTokensAtOnce * kSumPitch);
    const Index last = smaller(end * Vec::kSize, columns);
    for (Index first = begin * Vec::kSize; first < last; first += widest) {
      const Matrix weight = product.weight.with_rows(first, smaller(widest, last - first));
      epilogue.select(first, weight.rows.size);
      for (Index token = 0; token < count; token += kTokensAtOnce) {
        const Index together = smaller(kTokensAtOnce, count - token);
        kernels[together - 1]({weight, codes + token * token_bytes, product.segment(), sums});
        for (Index row = 0; row < together; ++row) {
          epilogue.finish(token + row, tokens[token + row], sums + row * kSumPitch);
        }
      }
    }
  });
}

}  // namespace

bool has_few_tokens(const IntegerProduct& product) {
  return product.out.rows.size <= kMostTokens && product.weight.columns.adjacent(DType::kInt8);
}

void multiply_few_tokens(const IntegerProduct& product) {
  with_dot_engine([&]<class Engine>() { multiply_with<Engine>(product); });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
