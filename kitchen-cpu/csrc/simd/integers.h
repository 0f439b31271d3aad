// Registers of 32-bit integers, and whole numbers on their way between int8 and a Vec.
#pragma once

#include "simd/vec.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace simd {

using Integers = std::int32_t __attribute__((vector_size(sizeof(Register))));
using Unsigned = std::uint32_t __attribute__((vector_size(sizeof(Register))));

// A register's worth of memory at any alignment, as it is.
template <class V>
KITCHEN_INLINE V load_as(const void* source) {
  V bits;
  std::memcpy(&bits, source, sizeof bits);
  return bits;
}

template <class V>
KITCHEN_INLINE void keep_as(void* target, V bits) {
  std::memcpy(target, &bits, sizeof bits);
}

template <class V>
KITCHEN_INLINE V least(V a, V b) {
  return a < b ? a : b;
}

template <class V>
KITCHEN_INLINE V most(V a, V b) {
  return a > b ? a : b;
}

// The register whose lane i is `lane(i)`.
template <class V, class Lane>
KITCHEN_INLINE V from_lanes(Lane lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>) KITCHEN_LAMBDA {
    return V{lane(I)...};
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(V{}[0])>());
}

// Lane i takes lane `i ^ Distance`.
template <int Distance, class V>
KITCHEN_INLINE V exchanged(V x) {
  return from_lanes<V>([&](int lane) KITCHEN_LAMBDA { return x[lane ^ Distance]; });
}

// Joins all lanes by an operation whose order does not matter.
template <int Distance = kLanes / 2, class V, class Join>
KITCHEN_INLINE auto joined(V x, Join join) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return joined<Distance / 2>(join(x, exchanged<Distance>(x)), join);
  }
}

KITCHEN_INLINE Register to_floats(Integers x) { return __builtin_convertvector(x, Register); }

// `load_integers` widens kLanes bytes. `store_bytes` narrows twice as many whole numbers, which
// are in the range of int8.
#if defined(KITCHEN_IS_AVX512)
KITCHEN_INLINE Integers load_integers(const std::int8_t* source) {
  return Integers(_mm512_cvtepi8_epi32(load_as<__m128i>(source)));
}
KITCHEN_INLINE void store_bytes(std::int8_t* target, Pair x) {
  keep_as(target, _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(x.low)));
  keep_as(target + kLanes, _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(x.high)));
}
#elif defined(KITCHEN_IS_AVX2)
KITCHEN_INLINE Integers load_integers(const std::int8_t* source) {
  return Integers(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}
KITCHEN_INLINE void store_bytes(std::int8_t* target, Pair x) {
  const __m256i halves =
      _mm256_packs_epi32(_mm256_cvttps_epi32(x.low), _mm256_cvttps_epi32(x.high));
  const __m256i in_order = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(halves, halves),
                                                       _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0));
  keep_as(target, _mm256_castsi256_si128(in_order));
}
#else
using Quarter = std::int8_t __attribute__((vector_size(kLanes)));
KITCHEN_INLINE Integers load_integers(const std::int8_t* source) {
  return __builtin_convertvector(load_as<Quarter>(source), Integers);
}
KITCHEN_INLINE void store_bytes(std::int8_t* target, Pair x) {
  const auto narrowed = [](Register half) KITCHEN_LAMBDA {
    return __builtin_convertvector(__builtin_convertvector(half, Integers), Quarter);
  };
  keep_as(target, narrowed(x.low));
  keep_as(target + kLanes, narrowed(x.high));
}
#endif

}  // namespace simd

KITCHEN_INLINE Vec load_codes(Whole at, const std::int8_t* row) {
  return {simd::to_floats(simd::load_integers(row + at.index)),
          simd::to_floats(simd::load_integers(row + at.index + simd::kLanes))};
}

KITCHEN_INLINE Vec load_codes(Tail at, const std::int8_t* row) {
  std::int8_t padded[Vec::kSize] = {};
  std::memcpy(padded, row + at.index, at.count);
  return load_codes(Whole{0}, padded);
}

KITCHEN_INLINE void store_codes(Whole at, std::int8_t* row, Vec codes) {
  simd::store_bytes(row + at.index, codes);
}

KITCHEN_INLINE void store_codes(Tail at, std::int8_t* row, Vec codes) {
  std::int8_t padded[Vec::kSize];
  simd::store_bytes(padded, codes);
  std::memcpy(row + at.index, padded, at.count);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
