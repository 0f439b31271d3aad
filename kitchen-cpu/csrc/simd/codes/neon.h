// Bytes in the registers of NEON. generic.h says what each primitive means.
#pragma once

#include "simd/codes/types.h"

namespace kitchen::cpu::neon::codes {

KITCHEN_INLINE Shorts sign_extend(const Byte* source) {
  return Shorts(vmovl_s8(vreinterpret_s8_u8(vld1_u8(source))));
}
KITCHEN_INLINE Unsigned zero_extend(const Byte* source) {
  const uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(load_as<unsigned>(source)));
  return Unsigned(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}

KITCHEN_INLINE Bytes to_bytes(const Integers (&x)[4]) {
  const int16x8_t low = vqmovn_high_s32(vqmovn_s32(int32x4_t(x[0])), int32x4_t(x[1]));
  const int16x8_t high = vqmovn_high_s32(vqmovn_s32(int32x4_t(x[2])), int32x4_t(x[3]));
  return Bytes(vqmovn_high_s16(vqmovn_s16(low), high));
}

KITCHEN_INLINE void write(Byte* target, Bytes x, Cache) { vst1q_u8(target, uint8x16_t(x)); }

KITCHEN_INLINE bool any(Integers mask) { return vmaxvq_u32(uint32x4_t(mask)); }

KITCHEN_INLINE Bytes look_up(const signed char (&table)[16], Bytes indices) {
  return Bytes(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
}

KITCHEN_INLINE Integers dot(const Bytes (&a)[4], const Bytes (&b)[4]) {
  int16x8_t low = vdupq_n_s16(0), high = low;
  unrolled<4>([&](int part) KITCHEN_LAMBDA {
    low = vmlal_s8(low, vget_low_s8(int8x16_t(a[part])), vget_low_s8(int8x16_t(b[part])));
    high = vmlal_high_s8(high, int8x16_t(a[part]), int8x16_t(b[part]));
  });
  return Integers(vpaddlq_s16(vpaddq_s16(low, high)));
}

}  // namespace kitchen::cpu::neon::codes
