// A sum of fp32 numbers whose bits do not depend on their order: the exact totals of the addends'
// bits in the highest bin of 27 that any has reached, and in the one below it.
//
// `Types` names `Float`, `Int` and `Int64`, which may be vectors, and converts between them.
#pragma once

#include "kitchen/storage.h"

namespace kitchen {

template <class Types>
struct BinnedSum {
  using Float = typename Types::Float;
  using Int = typename Types::Int;
  using Int64 = typename Types::Int64;

  Int64 high, low;
  Int bin;

  KITCHEN_INLINE void add(Float addend) {
    const Int bits = __builtin_bit_cast(Int, addend);
    const Int exponent = bits >> 23 & 255;
    // For these exponents, the product divides by kBits.
    const Int reached = ((exponent + above(exponent, 0)) * 2428 >> 16) - above(exponent, 254);
    const Int rise = reached - bin, rises = above(rise, 0);
    const Int steps_down = rises & ~above(rise, 1) & ~above(reached, kHighest);
    bin += rise & rises;

    const Int finite = bits & ~above(bin, kHighest);
    const Float scaled = as_float(finite) * as_float((254 - unit_exponent()) << 23);
    const Int whole = to<Int>(scaled);
    const Int rest = to<Int>((scaled - to<Float>(whole)) * 0x1p27f);
    const Int64 stays = to<Int64>(~rises);
    low = (low & stays) + (high & to<Int64>(steps_down)) + to<Int64>(rest);
    high = (high & stays) + to<Int64>(whole);
  }

  KITCHEN_INLINE Float total() const {
    const Int nan = above(bin, kHighest) & static_cast<int>(kCanonicalNan);
    return (to<Float>(high) + to<Float>(low) * 0x1p-27f) * as_float(unit_exponent() << 23 | nan);
  }

  static constexpr int kBits = 27;
  static constexpr int kHighest = 9;  // The next bin is that of infinity and NaN.

  // All ones where `x > limit`, and otherwise 0.
  KITCHEN_INLINE static Int above(Int x, int limit) { return (limit - x) >> 31; }
  KITCHEN_INLINE static Float as_float(Int bits) { return __builtin_bit_cast(Float, bits); }

  template <class To, class From>
  KITCHEN_INLINE static To to(From x) {
    return Types::template converted<To>(x);
  }

  KITCHEN_INLINE Int unit_exponent() const {
    const Int clamped = (bin & above(bin, 0)) - ((bin - kHighest) & above(bin, kHighest));
    return clamped * kBits + 1;
  }
};

struct OneNumber {
  using Float = float;
  using Int = int;
  using Int64 = long long;

  template <class To, class From>
  KITCHEN_INLINE static To converted(From x) {
    return static_cast<To>(x);
  }
};

}  // namespace kitchen
