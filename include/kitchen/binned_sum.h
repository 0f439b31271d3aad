// A sum of fp32 numbers whose bits do not depend on their order: the exact totals of the addends'
// bits in the highest bin of 27 that any has reached, and in the one below it.
//
// Nothing here branches on a float, so that a compiler can run a loop of it on vectors.
#pragma once

#include "portable_math.h"
#include "storage.h"

namespace kitchen {

template <class Int64>
struct BinnedSum {
  static constexpr int kBits = 27;
  static constexpr int kHighest = 9;
  static constexpr int kBeyond = kHighest + 1;  // The bin of infinity and NaN.

  Int64 high, low;
  int bin;

  KITCHEN_INLINE void add(float addend) {
    const unsigned bits = portable::to_bits(addend);
    const int exponent = bits >> 23 & 255;
    // For these exponents that is (exponent - 1) / kBits, and 0 for a subnormal number.
    const int reached = ((exponent * 2428 - (exponent ? 2428 : 0)) >> 16) + (exponent == 255);
    const int rise = reached - bin;
    low = rise <= 0 ? low : (rise == 1) & (reached < kBeyond) ? high : 0;
    high = rise <= 0 ? high : 0;
    bin = rise <= 0 ? bin : reached;

    const float finite = portable::from_bits(bits & -unsigned{bin < kBeyond});
    const float scaled = finite * portable::from_bits((254 - unit_exponent()) << 23);
    const int whole = static_cast<int>(scaled);
    high += whole;
    low += static_cast<int>((scaled - static_cast<float>(whole)) * 0x1p27f);
  }

  KITCHEN_INLINE float total() const {
    const float units = static_cast<float>(high) + static_cast<float>(low) * 0x1p-27f;
    return units * portable::from_bits(bin < kBeyond ? unit_exponent() << 23 : kCanonicalNan);
  }

  KITCHEN_INLINE unsigned unit_exponent() const {
    return (bin < 0 ? 0 : bin > kHighest ? kHighest : bin) * kBits + 1;
  }
};

}  // namespace kitchen
