// Registers of AVX-512 (F, BW, DQ and VL). generic.h says what each primitive means.
#pragma once

#include <immintrin.h>

#include "runtime/call.h"
#include "simd/scalar.h"

#define KITCHEN_IS_AVX512
#define KITCHEN_HAS_MASKS

namespace kitchen::cpu::avx512::simd {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;

using Register = __m512;

struct Pair {
  Register low, high;
};

KITCHEN_INLINE Register splat(float x) { return _mm512_set1_ps(x); }
KITCHEN_INLINE Register add(Register a, Register b) { return _mm512_add_ps(a, b); }
KITCHEN_INLINE Register subtract(Register a, Register b) { return _mm512_sub_ps(a, b); }
KITCHEN_INLINE Register multiply(Register a, Register b) { return _mm512_mul_ps(a, b); }
KITCHEN_INLINE Register divide(Register a, Register b) { return _mm512_div_ps(a, b); }
KITCHEN_INLINE Register negate(Register a) { return _mm512_xor_ps(a, splat(-0.0f)); }
KITCHEN_INLINE Register fused(Register a, Register b, Register c) {
  return _mm512_fmadd_ps(a, b, c);
}
KITCHEN_INLINE void accumulate(Register& sum, Register a, Register b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
KITCHEN_INLINE Register lesser(Register a, Register b) { return _mm512_min_ps(a, b); }
KITCHEN_INLINE Register greater(Register a, Register b) { return _mm512_max_ps(a, b); }
KITCHEN_INLINE Register magnitude(Register a) { return _mm512_abs_ps(a); }
KITCHEN_INLINE Register ceiling(Register a) { return _mm512_ceil_ps(a); }
KITCHEN_INLINE Register low_bits_as_exponent(Register a) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
}
KITCHEN_INLINE Register if_at_most(Register a, Register b, Register yes, Register no) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LE_OQ), no, yes);
}

KITCHEN_INLINE Register repeat_even(Register a) { return _mm512_moveldup_ps(a); }
KITCHEN_INLINE Register repeat_odd(Register a) { return _mm512_movehdup_ps(a); }

// The 32-bit lanes first, first + step, ...
KITCHEN_INLINE __m512i sequence(int first, int step) {
  const auto at = [=](int lane) KITCHEN_LAMBDA { return first + lane * step; };
  return _mm512_set_epi32(at(15), at(14), at(13), at(12), at(11), at(10), at(9), at(8), at(7),
                          at(6), at(5), at(4), at(3), at(2), at(1), at(0));
}

KITCHEN_INLINE Pair unzip(Register a, Register b) {
  return {_mm512_permutex2var_ps(a, sequence(0, 2), b),
          _mm512_permutex2var_ps(a, sequence(1, 2), b)};
}
KITCHEN_INLINE Pair zip(Register a, Register b) {
  const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  return {_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)};
}

KITCHEN_INLINE float fold(Register a) {
  const __m256 eight = _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1));
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

KITCHEN_INLINE Pair canonical(Pair x) {
  if (_mm512_cmp_ps_mask(x.low, x.high, _CMP_UNORD_Q)) [[unlikely]] {
    const Register nan = splat(from_bits(kCanonicalNan));
    return {if_at_most(x.low, x.low, x.low, nan), if_at_most(x.high, x.high, x.high, nan)};
  }
  return x;
}

KITCHEN_INLINE Pair from_bfloat16(__m512i packed) {
  constexpr __mmask32 kUpperHalves = 0xaaaaaaaa;
  const __m512i low = _mm512_maskz_permutexvar_epi16(kUpperHalves, sequence(0, 1 << 16), packed);
  const __m512i high =
      _mm512_maskz_permutexvar_epi16(kUpperHalves, sequence(16 << 16, 1 << 16), packed);
  return {_mm512_castsi512_ps(low), _mm512_castsi512_ps(high)};
}

// Gathers the kept and the dropped 16 bits of all elements, and so rounds 32 of them at once.
KITCHEN_INLINE __m512i to_bfloat16(Pair x) {
  const __m512i low = _mm512_castps_si512(x.low);
  const __m512i high = _mm512_castps_si512(x.high);
  const __m512i dropped = _mm512_permutex2var_epi16(low, sequence(0x20000, 0x40004), high);
  const __m512i kept = _mm512_permutex2var_epi16(low, sequence(0x30001, 0x40004), high);
  const __m512i one = _mm512_set1_epi16(1);
  const __m512i past_tie_if_odd = _mm512_ternarylogic_epi32(dropped, kept, one, 0xf8);
  const __mmask32 up = _mm512_cmpgt_epu16_mask(past_tie_if_odd, _mm512_set1_epi16(-0x8000));
  return _mm512_mask_add_epi16(kept, up, kept, one);
}

KITCHEN_INLINE __m256i to_float16(Register x) {
  return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

KITCHEN_INLINE Register round_to(Float16, Register x) { return _mm512_cvtph_ps(to_float16(x)); }
KITCHEN_INLINE Register round_to(BFloat16, Register x) {
  const __m512i bits = _mm512_castps_si512(x);
  const __mmask16 even = _mm512_testn_epi32_mask(bits, _mm512_set1_epi32(0x10000));
  const __m512i up_on_tie = _mm512_add_epi32(bits, _mm512_set1_epi32(0x8000));
  const __m512i rounded = _mm512_mask_add_epi32(up_on_tie, even, up_on_tie, _mm512_set1_epi32(-1));
  return _mm512_castsi512_ps(_mm512_and_si512(rounded, _mm512_set1_epi32(-0x10000)));
}

KITCHEN_INLINE Pair load(const float* source) {
  return {_mm512_loadu_ps(source), _mm512_loadu_ps(source + kLanes)};
}
KITCHEN_INLINE Pair load(const Float16* source) {
  const auto* halves = reinterpret_cast<const __m256i*>(source);
  return {_mm512_cvtph_ps(_mm256_loadu_si256(halves)),
          _mm512_cvtph_ps(_mm256_loadu_si256(halves + 1))};
}
KITCHEN_INLINE Pair load(const BFloat16* source) {
  return from_bfloat16(_mm512_loadu_si512(source));
}

KITCHEN_INLINE __m512i narrowed(Float16, Pair x) {
  x = canonical(x);
  return _mm512_inserti64x4(_mm512_castsi256_si512(to_float16(x.low)), to_float16(x.high), 1);
}

// AVX512-BF16 converts in one instruction, which is right unless it meets a subnormal or a NaN.
KITCHEN_INLINE __m512i narrowed(BFloat16, Pair x) {
  constexpr int kNanOrSubnormal = 0xa1;
  if (has_avx512_bf16 && _kortestz_mask16_u8(_mm512_fpclass_ps_mask(x.low, kNanOrSubnormal),
                                             _mm512_fpclass_ps_mask(x.high, kNanOrSubnormal)))
      [[likely]] {
    __m512i packed;
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(packed) : "v"(x.low), "v"(x.high));
    return packed;
  }
  return to_bfloat16(canonical(x));
}

KITCHEN_INLINE void write(void* target, __m512i bits, Cache cache) {
  auto* vector = static_cast<__m512i*>(target);
  cache == Cache::kBypass ? _mm512_stream_si512(vector, bits) : _mm512_storeu_si512(vector, bits);
}

KITCHEN_INLINE void keep(float* target, Pair x) {
  _mm512_storeu_ps(target, x.low);
  _mm512_storeu_ps(target + kLanes, x.high);
}

KITCHEN_INLINE void store(float* target, Pair x, Cache cache) {
  x = canonical(x);
  write(target, _mm512_castps_si512(x.low), cache);
  write(target + kLanes, _mm512_castps_si512(x.high), cache);
}
template <class Half>
KITCHEN_INLINE void store(Half* target, Pair x, Cache cache) {
  write(target, narrowed(Half{}, x), cache);
}

// The same for the first `count` elements. The other lanes load as zero, and touch no memory.

KITCHEN_INLINE __mmask32 first(int count) { return static_cast<__mmask32>((1ull << count) - 1); }

KITCHEN_INLINE Pair load(const float* source, int count) {
  return {_mm512_maskz_loadu_ps(static_cast<__mmask16>(first(count)), source),
          _mm512_maskz_loadu_ps(static_cast<__mmask16>(first(count) >> 16), source + kLanes)};
}
KITCHEN_INLINE Pair load(const Float16* source, int count) {
  const __m512i packed = _mm512_maskz_loadu_epi16(first(count), source);
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(packed)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(packed, 1))};
}
KITCHEN_INLINE Pair load(const BFloat16* source, int count) {
  return from_bfloat16(_mm512_maskz_loadu_epi16(first(count), source));
}

KITCHEN_INLINE void keep(float* target, Pair x, int count) {
  _mm512_mask_storeu_ps(target, static_cast<__mmask16>(first(count)), x.low);
  _mm512_mask_storeu_ps(target + kLanes, static_cast<__mmask16>(first(count) >> 16), x.high);
}

KITCHEN_INLINE void store(float* target, Pair x, int count) { keep(target, canonical(x), count); }
template <class Half>
KITCHEN_INLINE void store(Half* target, Pair x, int count) {
  _mm512_mask_storeu_epi16(target, first(count), narrowed(Half{}, x));
}

KITCHEN_INLINE void keep(float* target, Register x) { _mm512_storeu_ps(target, x); }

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
    Register rows = _mm512_castps128_ps512(load_words(row(first)));
    rows = _mm512_insertf32x4(rows, load_words(row(first + 4)), 1);
    rows = _mm512_insertf32x4(rows, load_words(row(first + 8)), 2);
    return _mm512_insertf32x4(rows, load_words(row(first + 12)), 3);
  };
  const Register a = every_fourth(0), b = every_fourth(1);
  const Register low = _mm512_unpacklo_ps(a, b), high = _mm512_unpackhi_ps(a, b);
  const Register c = every_fourth(2), d = every_fourth(3);
  const Register next_low = _mm512_unpacklo_ps(c, d), next_high = _mm512_unpackhi_ps(c, d);
  words[0] = _mm512_shuffle_ps(low, next_low, 0x44);
  words[1] = _mm512_shuffle_ps(low, next_low, 0xee);
  words[2] = _mm512_shuffle_ps(high, next_high, 0x44);
  words[3] = _mm512_shuffle_ps(high, next_high, 0xee);
}

KITCHEN_INLINE Register first_of_pair(Register a) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 16));
}
KITCHEN_INLINE Register second_of_pair(Register a) {
  return _mm512_and_ps(a, _mm512_castsi512_ps(_mm512_set1_epi32(-0x10000)));
}

KITCHEN_INLINE void prefetch(const void* address) {
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
}

}  // namespace kitchen::cpu::avx512::simd
