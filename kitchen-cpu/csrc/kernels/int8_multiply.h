// The product behind quant_gemm, int8_linear and convrot_w4a4_linear. Its sums are exact.
//
//   y = sum * (token_scale * weight_scale) + bias      out = y * residual_scale + residual
#pragma once

#include "kernels/matrix.h"
#include "simd/dots.h"

namespace kitchen::cpu::KITCHEN_ISA {

// The rows of the left operand, which are made as they are needed.
class TokenCodes {
 public:
  // Writes the codes of a token, and returns its scale. For a 4-bit weight, those of the even
  // features come first, and then those of the odd ones.
  virtual float read(Index token, std::int8_t* codes) const = 0;

 protected:
  ~TokenCodes() = default;
};

// What a token's sums need at the end.
struct Token {
  float scale;
  std::uint32_t excess;  // From the engine's offset.
};

// All but `weight` have the shape of the result.
struct IntegerProduct {
  const TokenCodes& tokens;
  Matrix weight;
  Index codes_in_byte;
  Matrix out, weight_scale, bias, residual{}, residual_scale{};

  // A token's codes are one segment for each code in a byte of the weight. Zeros fill each up to
  // whole registers, and whole rows of an AMX tile.
  Index segment() const { return round_up(larger(weight.columns.size, 1), 64); }

  // Writes the segments of a token as an engine takes them.
  template <class Engine>
  Token load(Index token, void* target) const {
    Scratch scratch;
    const Index width = weight.columns.size;
    std::int8_t* const codes = scratch.take<std::int8_t>(codes_in_byte * segment());
    Token result{tokens.read(token, codes), 0};
    if (codes_in_byte == 2 && width < segment()) {
      std::memmove(codes + segment(), codes + width, width);
    }
    for (Index part = 0; part < codes_in_byte; ++part) {
      std::memset(codes + part * segment() + width, 0, segment() - width);
    }
    simd::Unsigned excess{};
    for (Index at = 0; at < codes_in_byte * segment(); at += kCodesInRegister<Engine>) {
      const simd::Unsigned some = Engine::widened(codes + at);
      simd::keep_as(static_cast<typename Engine::Code*>(target) + at, some);
      if constexpr (Engine::kOffset != 0) {
        Engine::add(excess, Engine::left(simd::Unsigned{}), some);
      }
    }
    result.excess = total(excess);
    return result;
  }

  KITCHEN_INLINE static std::uint32_t total(simd::Unsigned sums) {
    return simd::joined(sums, [](auto a, auto b) KITCHEN_LAMBDA { return a + b; });
  }
};

// Makes some columns of the result from their sums, a token at a time.
class Epilogue {
 public:
  Epilogue(const IntegerProduct& product, Index most_columns, Scratch& scratch);

  void select(Index first, Index count);

  // `sums` is filled up to whole vectors.
  void finish(Index index, Token token, const std::uint32_t* sums) const;

 private:
  const IntegerProduct& product_;
  float *scales_, *bias_, *residual_, *residual_scales_;
  Index first_ = 0, count_ = 0;
};

// A register of the weight's codes, for segment `part`. Those of 4 bits come 16 times as large.
template <class Engine, int CodesInByte>
KITCHEN_INLINE simd::Unsigned weight_codes(simd::Unsigned widened, Index part) {
  if constexpr (CodesInByte == 1) {
    return Engine::left(widened);
  } else {
    return Engine::left(part == 0 ? Engine::low_bits(widened) : Engine::high_bits(widened));
  }
}

void multiply(const IntegerProduct& product);

// With so few tokens, memory is the limit, and the weight is used straight from where it lies.
bool has_few_tokens(const IntegerProduct& product);
void multiply_few_tokens(const IntegerProduct& product);

}  // namespace kitchen::cpu::KITCHEN_ISA
