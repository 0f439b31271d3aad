// Bytes in the registers of AVX-512. generic.h says what each primitive means.
#pragma once

#include "simd/codes/types.h"

namespace kitchen::cpu::avx512::codes {

KITCHEN_INLINE Shorts sign_extend(const Byte* source) {
  return Shorts(_mm512_cvtepi8_epi16(load_as<__m256i>(source)));
}
KITCHEN_INLINE Unsigned zero_extend(const Byte* source) {
  return Unsigned(_mm512_cvtepu8_epi32(load_as<__m128i>(source)));
}

// The packs work within 128-bit quarters.
KITCHEN_INLINE Bytes to_bytes(const Integers (&x)[4]) {
  const __m512i packed = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(x[0]), __m512i(x[1])),
                                            _mm512_packs_epi32(__m512i(x[2]), __m512i(x[3])));
  const Integers order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bytes(_mm512_permutexvar_epi32(__m512i(order), packed));
}

KITCHEN_INLINE void write(Byte* target, Bytes x, Cache cache) {
  simd::write(target, __m512i(x), cache);
}

KITCHEN_INLINE bool any(Integers mask) {
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
}

KITCHEN_INLINE Bytes look_up(const signed char (&table)[16], Bytes indices) {
  return Bytes(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_as<__m128i>(table)), __m512i(indices)));
}

KITCHEN_INLINE Integers dot(const Bytes (&a)[4], const Bytes (&b)[4]) {
  const auto pairs = [&](int part) KITCHEN_LAMBDA {
    return Shorts(_mm512_maddubs_epi16(__m512i(a[part]), __m512i(b[part])));
  };
  const Shorts sums = pairs(0) + pairs(1) + pairs(2) + pairs(3);
  return Integers(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}

}  // namespace kitchen::cpu::avx512::codes
