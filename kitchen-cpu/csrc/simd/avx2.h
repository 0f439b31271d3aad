// Registers of AVX2 with FMA and F16C. generic.h says what each primitive means.
#pragma once

#include <immintrin.h>

#include "simd/scalar.h"

#define KITCHEN_IS_AVX2

namespace kitchen::cpu::avx2::simd {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

using Register = __m256;

struct Pair {
  Register low, high;
};

KITCHEN_INLINE Register splat(float x) { return _mm256_set1_ps(x); }
KITCHEN_INLINE Register add(Register a, Register b) { return _mm256_add_ps(a, b); }
KITCHEN_INLINE Register subtract(Register a, Register b) { return _mm256_sub_ps(a, b); }
KITCHEN_INLINE Register multiply(Register a, Register b) { return _mm256_mul_ps(a, b); }
KITCHEN_INLINE Register divide(Register a, Register b) { return _mm256_div_ps(a, b); }
KITCHEN_INLINE Register negate(Register a) { return _mm256_xor_ps(a, splat(-0.0f)); }
KITCHEN_INLINE Register fused(Register a, Register b, Register c) {
  return _mm256_fmadd_ps(a, b, c);
}
KITCHEN_INLINE void accumulate(Register& sum, Register a, Register b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
KITCHEN_INLINE Register lesser(Register a, Register b) { return _mm256_min_ps(a, b); }
KITCHEN_INLINE Register greater(Register a, Register b) { return _mm256_max_ps(a, b); }
KITCHEN_INLINE Register magnitude(Register a) { return _mm256_andnot_ps(splat(-0.0f), a); }
KITCHEN_INLINE Register ceiling(Register a) { return _mm256_ceil_ps(a); }
KITCHEN_INLINE Register low_bits_as_exponent(Register a) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
}
KITCHEN_INLINE Register if_at_most(Register a, Register b, Register yes, Register no) {
  return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_LE_OQ));
}

KITCHEN_INLINE Register repeat_even(Register a) { return _mm256_moveldup_ps(a); }
KITCHEN_INLINE Register repeat_odd(Register a) { return _mm256_movehdup_ps(a); }

// Shuffles work within 128-bit halves, and leave the middle quarters swapped.
KITCHEN_INLINE Register swap_middle(Register a) {
  return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(a), 0xd8));
}
KITCHEN_INLINE Pair unzip(Register a, Register b) {
  return {swap_middle(_mm256_shuffle_ps(a, b, 0x88)), swap_middle(_mm256_shuffle_ps(a, b, 0xdd))};
}
KITCHEN_INLINE Pair zip(Register a, Register b) {
  return {_mm256_unpacklo_ps(swap_middle(a), swap_middle(b)),
          _mm256_unpackhi_ps(swap_middle(a), swap_middle(b))};
}

KITCHEN_INLINE float fold(Register a) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

KITCHEN_INLINE Register round_to(Float16, Register x) {
  return _mm256_cvtph_ps(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
KITCHEN_INLINE Register round_to(BFloat16, Register x) {
  const __m256i bits = _mm256_castps_si256(x);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  return _mm256_castsi256_ps(_mm256_and_si256(rounded, _mm256_set1_epi32(-0x10000)));
}

KITCHEN_INLINE __m128i load_eight(const void* source) {
  return _mm_loadu_si128(static_cast<const __m128i*>(source));
}

KITCHEN_INLINE Pair load(const float* source) {
  return {_mm256_loadu_ps(source), _mm256_loadu_ps(source + kLanes)};
}
KITCHEN_INLINE Pair load(const Float16* source) {
  return {_mm256_cvtph_ps(load_eight(source)), _mm256_cvtph_ps(load_eight(source + kLanes))};
}
// The load unit copies the elements to both halves for free, and one shuffle spreads them.
KITCHEN_INLINE Pair load(const BFloat16* source) {
  const __m256i spread = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                           0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  const auto eight = [&](const BFloat16* from) KITCHEN_LAMBDA {
    const __m256i twice = _mm256_broadcastsi128_si256(load_eight(from));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, spread));
  };
  return {eight(source), eight(source + kLanes)};
}

KITCHEN_INLINE Pair canonical(Pair x) {
  if (_mm256_movemask_ps(_mm256_cmp_ps(x.low, x.high, _CMP_UNORD_Q))) [[unlikely]] {
    const Register nan = splat(from_bits(kCanonicalNan));
    return {if_at_most(x.low, x.low, x.low, nan), if_at_most(x.high, x.high, x.high, nan)};
  }
  return x;
}

KITCHEN_INLINE void write(void* target, __m256i bits, Cache cache) {
  auto* vector = static_cast<__m256i*>(target);
  cache == Cache::kBypass ? _mm256_stream_si256(vector, bits) : _mm256_storeu_si256(vector, bits);
}

KITCHEN_INLINE void keep(float* target, Pair x) {
  _mm256_storeu_ps(target, x.low);
  _mm256_storeu_ps(target + kLanes, x.high);
}

KITCHEN_INLINE void store(float* target, Pair x, Cache cache) {
  x = canonical(x);
  write(target, _mm256_castps_si256(x.low), cache);
  write(target + kLanes, _mm256_castps_si256(x.high), cache);
}
KITCHEN_INLINE void store(Float16* target, Pair x, Cache cache) {
  x = canonical(x);
  write(target,
        _mm256_setr_m128i(_mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT)),
        cache);
}
// Gathers the kept and the dropped 16 bits of all elements, and so rounds 16 of them at once.
KITCHEN_INLINE void store(BFloat16* target, Pair x, Cache cache) {
  x = canonical(x);
  const __m256i split = _mm256_setr_epi32(0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a,
                                          0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a);
  const __m256i low = _mm256_shuffle_epi8(_mm256_castps_si256(x.low), split);
  const __m256i high = _mm256_shuffle_epi8(_mm256_castps_si256(x.high), split);
  const __m256i dropped = _mm256_unpacklo_epi64(low, high);
  const __m256i kept = _mm256_unpackhi_epi64(low, high);
  // The average is (dropped + odd + 0x7fff) / 2, so its top bit is the carry.
  const __m256i bias =
      _mm256_or_si256(_mm256_and_si256(kept, _mm256_set1_epi16(1)), _mm256_set1_epi16(0x7ffe));
  const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(dropped, bias), 15);
  const __m256i rounded = _mm256_permute4x64_epi64(_mm256_add_epi16(kept, carry), 0xd8);
  write(target, rounded, cache);
}

KITCHEN_INLINE void keep(float* target, Register x) { _mm256_storeu_ps(target, x); }

KITCHEN_INLINE __m128 load_words(const float* source) { return _mm_loadu_ps(source); }
KITCHEN_INLINE __m128 load_words(const Float16* source) {
  return _mm_cvtph_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
}
KITCHEN_INLINE __m128 load_words(const BFloat16* source) {
  return _mm_castsi128_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

// The loads place each row in its own 128 bits, which leaves only the cheap shuffles to do.
template <class Row>
KITCHEN_INLINE void transpose(Register (&words)[4], Row row) {
  const auto every_fourth = [&](int first) KITCHEN_LAMBDA {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(load_words(row(first))),
                                load_words(row(first + 4)), 1);
  };
  const Register a = every_fourth(0), b = every_fourth(1);
  const Register low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  const Register c = every_fourth(2), d = every_fourth(3);
  const Register next_low = _mm256_unpacklo_ps(c, d), next_high = _mm256_unpackhi_ps(c, d);
  words[0] = _mm256_shuffle_ps(low, next_low, 0x44);
  words[1] = _mm256_shuffle_ps(low, next_low, 0xee);
  words[2] = _mm256_shuffle_ps(high, next_high, 0x44);
  words[3] = _mm256_shuffle_ps(high, next_high, 0xee);
}

KITCHEN_INLINE Register first_of_pair(Register a) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 16));
}
KITCHEN_INLINE Register second_of_pair(Register a) {
  return _mm256_and_ps(a, _mm256_castsi256_ps(_mm256_set1_epi32(-0x10000)));
}

KITCHEN_INLINE void prefetch(const void* address) {
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
}

}  // namespace kitchen::cpu::avx2::simd
