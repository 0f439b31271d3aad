// What the compiler's vector types lack, for any CPU. This file states what each primitive means.
#pragma once

#include "simd/codes/types.h"

namespace kitchen::cpu::generic::codes {

// One byte to a lane.
KITCHEN_INLINE Shorts sign_extend(const Byte* source) {
  using Narrow = signed char __attribute__((vector_size(kBytes / 2)));
  return __builtin_convertvector(load_as<Narrow>(source), Shorts);
}
KITCHEN_INLINE Unsigned zero_extend(const Byte* source) {
  return Unsigned{source[0], source[1], source[2], source[3]};
}

// The lanes of four registers as signed bytes, saturated.
[[gnu::noinline]] inline Bytes to_bytes(const Integers (&x)[4]) {
  Bytes result{};
  for (int i = 0; i < kBytes; ++i) {
    result[i] = static_cast<Byte>(most(-128, least(127, x[i / kLanes][i % kLanes])));
  }
  return result;
}

KITCHEN_INLINE void write(Byte* target, Bytes x, Cache) { std::memcpy(target, &x, sizeof x); }

// Whether any lane of a comparison is true.
KITCHEN_INLINE bool any(Integers mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// The indices are below 16.
[[gnu::noinline]] inline Bytes look_up(const signed char (&table)[16], Bytes indices) {
  for (int i = 0; i < kBytes; ++i) {
    indices[i] = table[indices[i]];
  }
  return indices;
}

// In each lane, the sum of the 16 products of its bytes. Those of `a` are from 0 to 127, those of
// `b` are signed, and the sizes of the products add up to less than 2^15.
[[gnu::noinline]] inline Integers dot(const Bytes (&a)[4], const Bytes (&b)[4]) {
  Integers sums{};
  for (int part = 0; part < 4; ++part) {
    for (int i = 0; i < kBytes; ++i) {
      sums[i / 4] += a[part][i] * static_cast<signed char>(b[part][i]);
    }
  }
  return sums;
}

}  // namespace kitchen::cpu::generic::codes
