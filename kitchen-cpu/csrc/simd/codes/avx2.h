// Bytes in the registers of AVX2. generic.h says what each primitive means.
#pragma once

#include "simd/codes/types.h"

namespace kitchen::cpu::avx2::codes {

KITCHEN_INLINE Shorts sign_extend(const Byte* source) {
  return Shorts(_mm256_cvtepi8_epi16(load_as<__m128i>(source)));
}
KITCHEN_INLINE Unsigned zero_extend(const Byte* source) {
  return Unsigned(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

// The packs work within 128-bit halves.
KITCHEN_INLINE Bytes to_bytes(const Integers (&x)[4]) {
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                            _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3])));
  return Bytes(_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

KITCHEN_INLINE void write(Byte* target, Bytes x, Cache cache) {
  simd::write(target, __m256i(x), cache);
}

KITCHEN_INLINE bool any(Integers mask) { return _mm256_movemask_epi8(__m256i(mask)); }

KITCHEN_INLINE Bytes look_up(const signed char (&table)[16], Bytes indices) {
  const __m256i twice = _mm256_broadcastsi128_si256(load_as<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(twice, __m256i(indices)));
}

KITCHEN_INLINE Integers dot(const Bytes (&a)[4], const Bytes (&b)[4]) {
  const auto pairs = [&](int part) KITCHEN_LAMBDA {
    return Shorts(_mm256_maddubs_epi16(__m256i(a[part]), __m256i(b[part])));
  };
  const Shorts sums = pairs(0) + pairs(1) + pairs(2) + pairs(3);
  return Integers(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

}  // namespace kitchen::cpu::avx2::codes
