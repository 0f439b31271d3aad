// Registers in the compiler's own vector type, for any CPU. This file states what each primitive
// means. Those with a loop stay out of line: inlined, they take minutes to compile.
#pragma once

#include "simd/scalar.h"

namespace kitchen::cpu::generic::simd {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;

using Register = float __attribute__((vector_size(16)));
using Bits = unsigned __attribute__((vector_size(16)));

// Two registers, because 16-bit elements are cheapest to convert a whole register at a time.
struct Pair {
  Register low, high;
};

KITCHEN_INLINE Register splat(float x) { return Register{x, x, x, x}; }
KITCHEN_INLINE Register add(Register a, Register b) { return a + b; }
KITCHEN_INLINE Register subtract(Register a, Register b) { return a - b; }
KITCHEN_INLINE Register multiply(Register a, Register b) { return a * b; }
KITCHEN_INLINE Register divide(Register a, Register b) { return a / b; }
KITCHEN_INLINE Register negate(Register a) { return -a; }
KITCHEN_INLINE Register lesser(Register a, Register b) { return a < b ? a : b; }
KITCHEN_INLINE Register greater(Register a, Register b) { return a > b ? a : b; }
KITCHEN_INLINE Register magnitude(Register a) { return Register(Bits(a) & 0x7fffffffu); }
KITCHEN_INLINE Register low_bits_as_exponent(Register a) { return Register(Bits(a) << 23); }
KITCHEN_INLINE Register if_at_most(Register a, Register b, Register yes, Register no) {
  return a <= b ? yes : no;
}

[[gnu::noinline, gnu::const]] inline Register fused(Register a, Register b, Register c) {
  for (int lane = 0; lane < kLanes; ++lane) {
    c[lane] = portable::fused(a[lane], b[lane], c[lane]);
  }
  return c;
}

// `fused`, in place and in order. Left free to reorder a tile of these, GCC spills its sums on x86.
KITCHEN_INLINE void accumulate(Register& sum, Register a, Register b) { sum = fused(a, b, sum); }

[[gnu::noinline, gnu::const]] inline Register ceiling(Register a) {
  return Register{std::ceil(a[0]), std::ceil(a[1]), std::ceil(a[2]), std::ceil(a[3])};
}

KITCHEN_INLINE Register repeat_even(Register a) { return Register{a[0], a[0], a[2], a[2]}; }
KITCHEN_INLINE Register repeat_odd(Register a) { return Register{a[1], a[1], a[3], a[3]}; }

// The even elements of a followed by b, and the odd ones. `zip` undoes it.
KITCHEN_INLINE Pair unzip(Register a, Register b) {
  return {Register{a[0], a[2], b[0], b[2]}, Register{a[1], a[3], b[1], b[3]}};
}
KITCHEN_INLINE Pair zip(Register a, Register b) {
  return {Register{a[0], b[0], a[1], b[1]}, Register{a[2], b[2], a[3], b[3]}};
}

// Adds the upper half of the lanes to the lower, until one is left.
KITCHEN_INLINE float fold(Register a) { return (a[0] + a[2]) + (a[1] + a[3]); }

// What a store and a load would leave. The low 16 bits of any NaN must be zero.
template <class T>
[[gnu::noinline]] Register round_to(T, Register x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = widen(narrow<T>(x[lane]));
  }
  return x;
}

template <class T>
[[gnu::noinline]] Pair load(const T* source) {
  Pair x{};
  for (int lane = 0; lane < kLanes; ++lane) {
    x.low[lane] = widen(source[lane]);
    x.high[lane] = widen(source[kLanes + lane]);
  }
  return x;
}

// Stores the bits as they are.
KITCHEN_INLINE void keep(float* target, Pair x) { std::memcpy(target, &x, sizeof x); }

// Rounds to nearest even, and writes every NaN as the canonical one.
template <class T>
[[gnu::noinline]] void store(T* target, Pair x, Cache) {
  for (int lane = 0; lane < kLanes; ++lane) {
    target[lane] = narrow<T>(x.low[lane]);
    target[kLanes + lane] = narrow<T>(x.high[lane]);
  }
}

KITCHEN_INLINE void keep(float* target, Register x) { std::memcpy(target, &x, sizeof x); }

// Four words of a row: four elements as fp32, or four pairs of bf16 as they lie in memory.
template <class T>
KITCHEN_INLINE Register load_words(const T* source) {
  if constexpr (std::is_same_v<T, Float16>) {
    return Register{widen(source[0]), widen(source[1]), widen(source[2]), widen(source[3])};
  } else {
    Register words;
    std::memcpy(&words, source, sizeof words);
    return words;
  }
}

// Lane i of `words[w]` becomes word w of the row at `row(i)`.
template <class Row>
KITCHEN_INLINE void transpose(Register (&words)[4], Row row) {
  const Pair first = zip(load_words(row(0)), load_words(row(2)));
  const Pair second = zip(load_words(row(1)), load_words(row(3)));
  const Pair low = zip(first.low, second.low);
  const Pair high = zip(first.high, second.high);
  words[0] = low.low;
  words[1] = low.high;
  words[2] = high.low;
  words[3] = high.high;
}

// The two bf16 elements of each word, as fp32.
KITCHEN_INLINE Register first_of_pair(Register a) { return Register(Bits(a) << 16); }
KITCHEN_INLINE Register second_of_pair(Register a) { return Register(Bits(a) & 0xffff0000u); }

KITCHEN_INLINE void prefetch(const void*) {}

}  // namespace kitchen::cpu::generic::simd
