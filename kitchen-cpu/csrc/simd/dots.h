// Exact sums of products of int8. An engine takes registers of words, each with `kDepth` codes of
// the type `Code`, and adds the products within each word to that lane's sum. Sums wrap.
//
// `left` of the codes of the left operand adds `kOffset` to them, so the caller subtracts `kOffset`
// times the sum of the right operand's codes.
#pragma once

#include "runtime/dot_unit.h"
#include "simd/dot_instructions.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Two codes in 16 bits each, for any CPU. x86's multiplication of bytes would need no widening, but
// saturates when it adds two products.
struct Pairs {
  using Code = std::int16_t;
  using Codes = Code __attribute__((vector_size(sizeof(simd::Register))));
  static constexpr int kDepth = 2;
  static constexpr int kOffset = 0;

  KITCHEN_INLINE static simd::Unsigned widened(const std::int8_t* source) {
#if defined(KITCHEN_IS_AVX512)
    return simd::Unsigned(_mm512_cvtepi8_epi16(simd::load_as<__m256i>(source)));
#elif defined(KITCHEN_IS_AVX2)
    return simd::Unsigned(_mm256_cvtepi8_epi16(simd::load_as<__m128i>(source)));
#else
    using Bytes = std::int8_t __attribute__((vector_size(sizeof(Codes) / 2)));
    return simd::Unsigned(__builtin_convertvector(simd::load_as<Bytes>(source), Codes));
#endif
  }

  // 16 times the signed value of four bits of each byte.
  KITCHEN_INLINE static simd::Unsigned low_bits(simd::Unsigned codes) {
    return simd::Unsigned(Codes(codes << 12 & 0xf000f000u) >> 8);
  }
  KITCHEN_INLINE static simd::Unsigned high_bits(simd::Unsigned codes) {
    return codes & 0xfff0fff0u;
  }

  KITCHEN_INLINE static simd::Unsigned left(simd::Unsigned codes) { return codes; }

  // The assembly keeps a tile's products in order. Left free to reorder them, GCC spills its sums.
  KITCHEN_INLINE static void add(simd::Unsigned& sum, simd::Unsigned left, simd::Unsigned right) {
#if defined(KITCHEN_IS_AVX512) || defined(KITCHEN_IS_AVX2)
    simd::Unsigned products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(products)
                 : "v"(left), "v"(right));
#elif defined(KITCHEN_IS_NEON)
    const int16x8_t products = vmulq_s16(int16x8_t(left), int16x8_t(right));
    sum = simd::Unsigned(vpadalq_s16(int32x4_t(sum), products));
#else
    // Lanes that are not used may hold anything, and only an unsigned product may wrap.
    using Bits = std::uint16_t __attribute__((vector_size(sizeof(Codes))));
    const auto products = simd::Unsigned(Bits(left) * Bits(right));
    sum +=
        simd::Unsigned((simd::Integers(products) >> 16) + (simd::Integers(products << 16) >> 16));
#endif
  }
};

// Four codes as they are stored.
template <int Offset>
struct Bytes {
  using Code = std::int8_t;
  static constexpr int kDepth = 4;
  static constexpr int kOffset = Offset;

  KITCHEN_INLINE static simd::Unsigned widened(const std::int8_t* source) {
    return simd::load_as<simd::Unsigned>(source);
  }
  KITCHEN_INLINE static simd::Unsigned low_bits(simd::Unsigned codes) {
    return high_bits(codes << 4);
  }
  KITCHEN_INLINE static simd::Unsigned high_bits(simd::Unsigned codes) {
    return codes & 0xf0f0f0f0u;
  }
  KITCHEN_INLINE static simd::Unsigned left(simd::Unsigned codes) {
    return codes ^ Offset * 0x01010101u;
  }
};

#if defined(KITCHEN_HAS_QUADS)
// VNNI, or Arm's dot product.
struct Quads : Bytes<simd::kQuadOffset> {
  KITCHEN_INLINE static void add(simd::Unsigned& sum, simd::Unsigned left, simd::Unsigned right) {
    simd::add_quads(sum, left, right);
  }
};
#endif

// How many codes a register holds.
template <class Engine>
constexpr Index kCodesInRegister = Engine::kDepth * simd::kLanes;

// Calls `body.operator()<Engine>()` with the fastest engine that this CPU has.
template <class Body>
KITCHEN_INLINE void with_dot_engine(const Body& body) {
#if defined(KITCHEN_HAS_QUADS)
  if (dot_unit(simd::kLanes) >= DotUnit::kQuads) {
    return body.template operator()<Quads>();
  }
#endif
  body.template operator()<Pairs>();
}

}  // namespace kitchen::cpu::KITCHEN_ISA
