// The storage types, and their conversions one element at a time.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kitchen/portable_math.h"

#define KITCHEN_LAMBDA __attribute__((always_inline))

// Everything that is compiled for one instruction set lives in a namespace of that name, so that
// the linker cannot hand one set's code to another.
namespace kitchen::cpu::KITCHEN_ISA {

using portable::from_bits;
using portable::fused;
using portable::greater;
using portable::kInfinity;
using portable::kLowest;
using portable::lesser;
using portable::magnitude;
using portable::to_bits;

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

// Machines differ in the NaN that they make and pass on, so every store writes this one.
constexpr unsigned kCanonicalNan = 0x7fc00000u;

// Whether a store may go round the caches. If so, its address is a multiple of 64.
enum class Cache : bool { kKeep, kBypass };

KITCHEN_INLINE float widen(float x) { return x; }

KITCHEN_INLINE float widen(BFloat16 x) { return from_bits(unsigned{x.bits} << 16); }

KITCHEN_INLINE float widen(Float16 x) {
  const unsigned sign = (x.bits & 0x8000u) << 16;
  const unsigned shifted = (x.bits & 0x7fffu) << 13;
  if (shifted >= 0x0f800000u) {  // Infinity or NaN.
    return from_bits(sign | shifted | 0x7f800000u);
  }
  return from_bits(sign | to_bits(from_bits(shifted) * 0x1p112f));
}

// Rounds to nearest, ties to even.
template <class T>
KITCHEN_INLINE T narrow(float x) {
  const unsigned bits = x != x ? kCanonicalNan : to_bits(x);
  if constexpr (std::is_same_v<T, float>) {
    return from_bits(bits);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<std::uint16_t>((bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
  } else {
    const unsigned size = bits & 0x7fffffffu;
    unsigned result = x != x ? 0x7e00u : 0x7c00u;
    if (size < 0x38800000u) {  // Subnormal in fp16: the addition rounds to its last place.
      result = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
    } else if (size < 0x47800000u) {
      result = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
    }
    return {static_cast<std::uint16_t>(result | (bits >> 16 & 0x8000u))};
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
