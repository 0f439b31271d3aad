// The conversions of kitchen/small_floats.h, a register at a time. None has a subnormal fp32 as a
// step on the way: those are very slow on Intel's CPUs.
#pragma once

#include "kitchen/small_floats.h"

#define KITCHEN_QUOTED(path) #path
#define KITCHEN_EXPANDED(path) KITCHEN_QUOTED(path)
// clang-format off
#include KITCHEN_EXPANDED(simd/codes/KITCHEN_ISA.h)
// clang-format on
#undef KITCHEN_EXPANDED
#undef KITCHEN_QUOTED

namespace kitchen::cpu::KITCHEN_ISA::codes {

// As many elements as a register has bytes.
using Floats = Register[4];

template <class T>
KITCHEN_INLINE void load_floats(Floats& x, const T* source) {
  const Vec first = simd::load(source), second = simd::load(source + Vec::kSize);
  x[0] = first.low;
  x[1] = first.high;
  x[2] = second.low;
  x[3] = second.high;
}

// One code to a byte. `code_of(i, size, power)` gives those of register i without their signs.
template <class T, class CodeOf>
KITCHEN_INLINE Bytes encode(const Floats& x, CodeOf code_of) {
  const Integers bits[4] = {Integers(x[0]), Integers(x[1]), Integers(x[2]), Integers(x[3])};
  const Unsigned signs = Unsigned(to_bytes(bits)) & 0x80808080;
  Integers codes[4], largest{};
  unrolled<4>([&](auto i) KITCHEN_LAMBDA {
    const Integers magnitude = bits[i] & 0x7fffffff;
    const Integers size = least(magnitude, Integers{} + int{T::kLargestBits});
    const Integers power = most(size & 0x7f800000, Integers{} + int{T::kLeastNormalBits});
    codes[i] = Integers(code_of(i, Register(size), Unsigned(power)));
    largest = i == 0 ? magnitude : most(largest, magnitude);
  });
  const Bytes result = to_bytes(codes) | Bytes(signs >> (8 - T::kWidth));
  if (any(largest > 0x7f800000)) [[unlikely]] {
    const Bytes nan = to_bytes({x[0] != x[0], x[1] != x[1], x[2] != x[2], x[3] != x[3]});
    return (result & ~nan) | (nan & Byte{T::kNan});
  }
  return result;
}

// The addition leaves the number of steps in the low bits, and the shift adds the binades below.
template <class T>
KITCHEN_INLINE Bytes saturate(const Floats& x) {
  constexpr int kShift = 23 - T::kFractionBits;
  constexpr unsigned kRaise = unsigned{kShift} << 23;
  constexpr unsigned kStart = -((T::kLeastNormalBits + kRaise) >> kShift) & 0xff;
  return encode<T>(x, [](int, Register size, Unsigned power) KITCHEN_LAMBDA {
    const Unsigned sum = Unsigned(simd::add(size, Register(power + (kRaise + kStart))));
    return (sum + (sum >> kShift)) & 0xff;
  });
}

template <class T>
KITCHEN_INLINE Bytes round_stochastically(const Floats& x, const Byte* noise) {
  return encode<T>(x, [=](int i, Register size, Unsigned power) KITCHEN_LAMBDA {
    const Register per_step = Register(((254u + T::kFractionBits + 8) << 23) - power);
    const Unsigned fine =
        Unsigned(__builtin_convertvector(simd::multiply(size, per_step), Integers));
    const Unsigned below = (power - T::kLeastNormalBits) >> (23 - T::kFractionBits);
    return below + ((fine + zero_extend(noise + i * kLanes)) >> 8);
  });
}

// Decoding along memory goes through fp16, whose subnormals line up with those of the codes.

template <class T = Float16>
KITCHEN_INLINE Vec widen_halves(Halves x) {
  T halves[Vec::kSize];
  std::memcpy(halves, &x, sizeof x);
  return simd::load(halves);
}

template <class T>
KITCHEN_INLINE Vec widen_fp8(const Byte* source) {
  if constexpr (std::is_same_v<T, Float8E5M2>) {
    return widen_halves(Halves(sign_extend(source)) << 8);
  } else {
    // The exponent's top bit is a copy of the sign. The carry out of a NaN turns it into 1, and
    // without one it becomes 0.
    const Halves bits = Halves(sign_extend(source)) << 7;
    return widen_halves(bits ^ ((bits + 0x80) & 0x4000)) * 0x1p8f;
  }
}

KITCHEN_INLINE Vec widen_fp4(const Byte* source, bool hi_first) {
  const Unsigned pairs = zero_extend(source);
  const Unsigned on_top = hi_first ? pairs << 8 | pairs << 28 : pairs << 12 | pairs << 24;
  return widen_halves(Halves(Shorts(on_top) >> 3) & 0x8e00) * 0x1p14f;
}

// The E4M3 code in the top byte of each lane.
KITCHEN_INLINE Register widen_top_byte(Unsigned word) {
  const Unsigned code = word >> 4 & 0x07f00000;
  const Register normal = Register(code + (120u << 23));
  // This takes the leading one from a subnormal, and only makes any other number larger.
  const Register subnormal = simd::add(normal, simd::subtract(normal, simd::splat(0x1p-6f)));
  const Integers size = least(Integers(normal), Integers(subnormal)) | (code == 0x07f00000);
  return Register(Unsigned(size) | (word & 0x80000000));
}

// The E8M0 code that each lane holds.
KITCHEN_INLINE Register widen_exponents(Unsigned exponents) {
  return Register(exponents << 23 | Unsigned(exponents == 255));
}

}  // namespace kitchen::cpu::KITCHEN_ISA::codes
