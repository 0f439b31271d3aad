// The 16-bit storage types, and their conversions in integer arithmetic, for every native backend.
#pragma once

#include "kitchen/portable_math.h"

namespace kitchen {

struct Float16 {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

// Machines differ in the NaN that they make and pass on, so every store writes this one.
constexpr unsigned kCanonicalNan = 0x7fc00000u;

KITCHEN_INLINE float widen(float x) { return x; }

KITCHEN_INLINE float widen(BFloat16 x) { return portable::from_bits(unsigned{x.bits} << 16); }

KITCHEN_INLINE float widen(Float16 x) {
  using portable::from_bits, portable::to_bits;
  const unsigned sign = (x.bits & 0x8000u) << 16;
  const unsigned shifted = (x.bits & 0x7fffu) << 13;
  if (shifted >= 0x0f800000u) {  // Infinity or NaN.
    return from_bits(sign | shifted | 0x7f800000u);
  }
  return from_bits(sign | to_bits(from_bits(shifted) * 0x1p112f));
}

// Rounds to nearest, ties to even.
template <class T>
KITCHEN_INLINE T narrow(float x);

template <>
KITCHEN_INLINE float narrow<float>(float x) {
  return portable::from_bits(x != x ? kCanonicalNan : portable::to_bits(x));
}

template <>
KITCHEN_INLINE BFloat16 narrow<BFloat16>(float x) {
  const unsigned bits = portable::to_bits(narrow<float>(x));
  return {static_cast<unsigned short>((bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
}

template <>
KITCHEN_INLINE Float16 narrow<Float16>(float x) {
  using portable::from_bits, portable::to_bits;
  const unsigned bits = to_bits(narrow<float>(x));
  const unsigned size = bits & 0x7fffffffu;
  unsigned result = x != x ? 0x7e00u : 0x7c00u;
  if (size < 0x38800000u) {  // Subnormal in fp16: the addition rounds to its last place.
    result = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
  } else if (size < 0x47800000u) {
    result = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
  }
  return {static_cast<unsigned short>(result | (bits >> 16 & 0x8000u))};
}

}  // namespace kitchen
