// Registers of 64-bit Arm's NEON. generic.h says what each primitive means.
#pragma once

#include <arm_neon.h>

#include "simd/scalar.h"

#define KITCHEN_IS_NEON

namespace kitchen::cpu::neon::simd {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;

using Register = float32x4_t;

struct Pair {
  Register low, high;
};

KITCHEN_INLINE Register splat(float x) { return vdupq_n_f32(x); }
KITCHEN_INLINE Register add(Register a, Register b) { return vaddq_f32(a, b); }
KITCHEN_INLINE Register subtract(Register a, Register b) { return vsubq_f32(a, b); }
KITCHEN_INLINE Register multiply(Register a, Register b) { return vmulq_f32(a, b); }
KITCHEN_INLINE Register divide(Register a, Register b) { return vdivq_f32(a, b); }
KITCHEN_INLINE Register negate(Register a) { return vnegq_f32(a); }
KITCHEN_INLINE Register fused(Register a, Register b, Register c) { return vfmaq_f32(c, a, b); }
KITCHEN_INLINE void accumulate(Register& sum, Register a, Register b) { sum = fused(a, b, sum); }
// vminq and vmaxq treat NaN and the two zeros in their own way.
KITCHEN_INLINE Register lesser(Register a, Register b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
KITCHEN_INLINE Register greater(Register a, Register b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
KITCHEN_INLINE Register magnitude(Register a) { return vabsq_f32(a); }
KITCHEN_INLINE Register ceiling(Register a) { return vrndpq_f32(a); }
KITCHEN_INLINE Register low_bits_as_exponent(Register a) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23));
}
KITCHEN_INLINE Register if_at_most(Register a, Register b, Register yes, Register no) {
  return vbslq_f32(vcleq_f32(a, b), yes, no);
}

KITCHEN_INLINE Register repeat_even(Register a) { return vtrn1q_f32(a, a); }
KITCHEN_INLINE Register repeat_odd(Register a) { return vtrn2q_f32(a, a); }
KITCHEN_INLINE Pair unzip(Register a, Register b) { return {vuzp1q_f32(a, b), vuzp2q_f32(a, b)}; }
KITCHEN_INLINE Pair zip(Register a, Register b) { return {vzip1q_f32(a, b), vzip2q_f32(a, b)}; }

KITCHEN_INLINE float fold(Register a) {
  return vpadds_f32(vadd_f32(vget_low_f32(a), vget_high_f32(a)));
}

KITCHEN_INLINE uint32x4_t rounding_bias(uint32x4_t bits) {
  return vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1)), vdupq_n_u32(0x7fff));
}

KITCHEN_INLINE Register round_to(Float16, Register x) { return vcvt_f32_f16(vcvt_f16_f32(x)); }
KITCHEN_INLINE Register round_to(BFloat16, Register x) {
  const uint32x4_t bits = vreinterpretq_u32_f32(x);
  return vreinterpretq_f32_u32(vshll_n_u16(vaddhn_u32(bits, rounding_bias(bits)), 16));
}

KITCHEN_INLINE Pair load(const float* source) {
  return {vld1q_f32(source), vld1q_f32(source + kLanes)};
}
KITCHEN_INLINE Pair load(const Float16* source) {
  const float16x8_t packed = vreinterpretq_f16_u16(vld1q_u16(&source->bits));
  return {vcvt_f32_f16(vget_low_f16(packed)), vcvt_high_f32_f16(packed)};
}
KITCHEN_INLINE Pair load(const BFloat16* source) {
  const uint16x8_t packed = vld1q_u16(&source->bits);
  return {vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(packed), 16)),
          vreinterpretq_f32_u32(vshll_high_n_u16(packed, 16))};
}

KITCHEN_INLINE Pair canonical(Pair x) {
  const Register nan = splat(from_bits(kCanonicalNan));
  return {if_at_most(x.low, x.low, x.low, nan), if_at_most(x.high, x.high, x.high, nan)};
}

KITCHEN_INLINE void keep(float* target, Pair x) {
  vst1q_f32(target, x.low);
  vst1q_f32(target + kLanes, x.high);
}

KITCHEN_INLINE void store(float* target, Pair x, Cache) { keep(target, canonical(x)); }
KITCHEN_INLINE void store(Float16* target, Pair x, Cache) {
  x = canonical(x);
  vst1q_u16(&target->bits, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(x.low), x.high)));
}
KITCHEN_INLINE void store(BFloat16* target, Pair x, Cache) {
  x = canonical(x);
  const uint32x4_t low = vreinterpretq_u32_f32(x.low);
  const uint32x4_t high = vreinterpretq_u32_f32(x.high);
  const uint16x4_t first = vaddhn_u32(low, rounding_bias(low));
  vst1q_u16(&target->bits, vaddhn_high_u32(first, high, rounding_bias(high)));
}

KITCHEN_INLINE void keep(float* target, Register x) { vst1q_f32(target, x); }

KITCHEN_INLINE Register load_words(const float* source) { return vld1q_f32(source); }
KITCHEN_INLINE Register load_words(const Float16* source) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&source->bits)));
}
KITCHEN_INLINE Register load_words(const BFloat16* source) {
  return vreinterpretq_f32_u16(vld1q_u16(&source->bits));
}

template <class Row>
KITCHEN_INLINE void transpose(Register (&words)[4], Row row) {
  const Pair first = zip(load_words(row(0)), load_words(row(2)));
  const Pair second = zip(load_words(row(1)), load_words(row(3)));
  words[0] = vzip1q_f32(first.low, second.low);
  words[1] = vzip2q_f32(first.low, second.low);
  words[2] = vzip1q_f32(first.high, second.high);
  words[3] = vzip2q_f32(first.high, second.high);
}

KITCHEN_INLINE Register first_of_pair(Register a) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 16));
}
KITCHEN_INLINE Register second_of_pair(Register a) {
  return vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vdupq_n_u32(0xffff0000u)));
}

KITCHEN_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

}  // namespace kitchen::cpu::neon::simd
