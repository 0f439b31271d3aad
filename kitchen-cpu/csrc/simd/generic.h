// Registers in plain C++, for any CPU. This file states what each primitive means.
#pragma once

#include "simd/scalar.h"

namespace kitchen::cpu::generic::simd {

constexpr int kLanes = 4;
constexpr bool kHasMasks = false;

struct Register {
  float lanes[kLanes];
};

// Two registers, because 16-bit elements are cheapest to convert a whole register at a time.
struct Pair {
  Register low, high;
};

template <class Function>
KITCHEN_INLINE Register each_lane(Function function) {
  return {{function(0), function(1), function(2), function(3)}};
}

template <class Function, class... Registers>
KITCHEN_INLINE Register map(Function function, Registers... registers) {
  return each_lane([&](int lane) { return function(registers.lanes[lane]...); });
}

KITCHEN_INLINE Register splat(float x) { return {{x, x, x, x}}; }

KITCHEN_INLINE Register add(Register a, Register b) {
  return map([](float x, float y) { return x + y; }, a, b);
}
KITCHEN_INLINE Register subtract(Register a, Register b) {
  return map([](float x, float y) { return x - y; }, a, b);
}
KITCHEN_INLINE Register multiply(Register a, Register b) {
  return map([](float x, float y) { return x * y; }, a, b);
}
KITCHEN_INLINE Register divide(Register a, Register b) {
  return map([](float x, float y) { return x / y; }, a, b);
}
KITCHEN_INLINE Register negate(Register a) {
  return map([](float x) { return -x; }, a);
}
KITCHEN_INLINE Register fused(Register a, Register b, Register c) {
  return map([](float x, float y, float z) { return portable::fused(x, y, z); }, a, b, c);
}
KITCHEN_INLINE Register lesser(Register a, Register b) {
  return map([](float x, float y) { return portable::lesser(x, y); }, a, b);
}
KITCHEN_INLINE Register greater(Register a, Register b) {
  return map([](float x, float y) { return portable::greater(x, y); }, a, b);
}
KITCHEN_INLINE Register magnitude(Register a) {
  return map([](float x) { return portable::magnitude(x); }, a);
}
KITCHEN_INLINE Register low_bits_as_exponent(Register a) {
  return map([](float x) { return portable::low_bits_as_exponent(x); }, a);
}
KITCHEN_INLINE Register if_at_most(Register a, Register b, Register yes, Register no) {
  return each_lane(
      [&](int lane) { return (a.lanes[lane] <= b.lanes[lane] ? yes : no).lanes[lane]; });
}

// Lanes 0, 0, 2, 2 and lanes 1, 1, 3, 3.
KITCHEN_INLINE Register repeat_even(Register a) {
  return each_lane([&](int lane) { return a.lanes[lane & ~1]; });
}
KITCHEN_INLINE Register repeat_odd(Register a) {
  return each_lane([&](int lane) { return a.lanes[lane | 1]; });
}

// The even elements of a followed by b, and the odd ones. `zip` undoes it.
KITCHEN_INLINE Pair unzip(Register a, Register b) {
  return {{{a.lanes[0], a.lanes[2], b.lanes[0], b.lanes[2]}},
          {{a.lanes[1], a.lanes[3], b.lanes[1], b.lanes[3]}}};
}
KITCHEN_INLINE Pair zip(Register a, Register b) {
  return {{{a.lanes[0], b.lanes[0], a.lanes[1], b.lanes[1]}},
          {{a.lanes[2], b.lanes[2], a.lanes[3], b.lanes[3]}}};
}

// Adds the upper half of the lanes to the lower, until one is left.
KITCHEN_INLINE float fold(Register a) {
  return (a.lanes[0] + a.lanes[2]) + (a.lanes[1] + a.lanes[3]);
}

template <class T>
KITCHEN_INLINE Pair load(const T* source) {
  return {each_lane([&](int lane) { return widen(source[lane]); }),
          each_lane([&](int lane) { return widen(source[kLanes + lane]); })};
}

// Replaces every NaN with the canonical one.
KITCHEN_INLINE Pair canonical(Pair x) {
  const auto one = [](float lane) { return narrow<float>(lane); };
  return {map(one, x.low), map(one, x.high)};
}

// Rounds to nearest even. Any NaN must be canonical.
template <class T>
KITCHEN_INLINE void store(T* target, Pair x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    target[lane] = narrow<T>(x.low.lanes[lane]);
    target[kLanes + lane] = narrow<T>(x.high.lanes[lane]);
  }
}

KITCHEN_INLINE void prefetch(const void*) {}

}  // namespace kitchen::cpu::generic::simd
