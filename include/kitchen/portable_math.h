// The elementary functions of the portable order (docs/numerics.md), shared by every native
// backend.
//
// Each is a fixed sequence of IEEE fp32 operations, so it has the same bits on every machine.
// `V` is `float`, or a vector type with the same primitives. Compile with contraction off.
// The polynomials are minimax fits, with the coefficients rounded to fp32 one at a time.
#pragma once

#include "kitchen/descriptors.h"

namespace kitchen::portable {

// The primitives for `float`. A comparison with NaN is false, so `lesser` and `greater` pass a NaN
// in `b` on.

KITCHEN_INLINE unsigned to_bits(float x) { return __builtin_bit_cast(unsigned, x); }
KITCHEN_INLINE float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
KITCHEN_INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
KITCHEN_INLINE float lesser(float a, float b) { return a < b ? a : b; }
KITCHEN_INLINE float greater(float a, float b) { return a > b ? a : b; }
KITCHEN_INLINE float magnitude(float x) { return from_bits(to_bits(x) & 0x7fffffffu); }
KITCHEN_INLINE float if_at_most(float a, float b, float yes, float no) { return a <= b ? yes : no; }
KITCHEN_INLINE float low_bits_as_exponent(float x) { return from_bits(to_bits(x) << 23); }

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLowest = -0x1.fffffep127f;
constexpr float kLn2 = 0x1.62e43p-1f;
constexpr double kLog2E = 0x1.71547652b82fep0;

// Adding this rounds to an integer, and leaves it in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
// The same, with fp32's exponent bias added.
constexpr float kBiasedRounder = kRounder + 127.0f;

// x - n * c for an integer n, where the two nearly cancel. A vector type whose `fused` may round
// twice overloads these: the first has |n| <= 2^7, and the second |n| < 2^21.
template <class V>
KITCHEN_INLINE V less_small_multiple(V x, V n, float c) {
  return fused(n, V(-c), x);
}

template <class V>
KITCHEN_INLINE V less_multiple(V x, V n, float c) {
  return fused(n, V(-c), x);
}

// c0 + x * (c1 + x * (...)), by Horner's rule.
template <class V, class... Rest>
KITCHEN_INLINE V polynomial([[maybe_unused]] V x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return V(c0);
  } else {
    return fused(polynomial(x, rest...), x, V(c0));
  }
}

// e^x. It is 0 below -87.68 and infinite above 88.37, a little inside fp32's range.
template <class V>
KITCHEN_INLINE V exp(V x) {
  x = greater(V(-88.0f), lesser(V(89.0f), x));
  const V rounded = fused(x, V(0x1.715476p0f), V(kBiasedRounder));
  const V n = rounded - V(kBiasedRounder);
  const V r = fused(n, V(0x1.05c61p-29f), less_small_multiple(x, n, kLn2));
  const V p = polynomial(r, 1.0f, 1.0f, 0x1.fffffcp-2f, 0x1.555492p-3f, 0x1.5558b6p-5f,
                         0x1.1239a6p-7f, 0x1.6a47a2p-10f);
  return p * low_bits_as_exponent(rounded);
}

// 2^x for x from -127 to 127, to 2 units in the last place. It is 0 below -126.5.
template <class V>
KITCHEN_INLINE V exp2_within_range(V x) {
  const V rounded = x + V(kBiasedRounder);
  const V r = x - (rounded - V(kBiasedRounder));
  const V p = polynomial(r, 1.0f, 0x1.62e42ap-1f, 0x1.ebf9c2p-3f, 0x1.c6b6dap-5f, 0x1.3ce8b6p-7f,
                         0x1.5bd9aap-10f);
  return p * low_bits_as_exponent(rounded);
}

// 2^x for any x <= 127.
template <class V>
KITCHEN_INLINE V exp2(V x) {
  return exp2_within_range(greater(V(-127.0f), x));
}

constexpr float kHalfRootOfTwo = 0x1.6a09e6p-1f;

// The natural logarithm of 2^n * m, for m from sqrt(2) / 2 to sqrt(2).
template <class V>
KITCHEN_INLINE V log_reduced(V n, V m) {
  const V s = (m - V(1.0f)) / (m + V(1.0f));
  const V z = s * s;
  const V series = polynomial(z, 0x1.555556p-1f, 0x1.99999ap-2f, 0x1.24924ap-2f, 0x1.c71c72p-3f);
  return fused(n, V(kLn2), fused(s * z, series, s + s));
}

// The natural logarithm of a sum of exponentials, which is 0, NaN or a positive normal number.
KITCHEN_INLINE float log(float x) {
  if (!(x > 0.0f)) {
    return x == 0.0f ? -kInfinity : x;
  }
  const int n = static_cast<int>(to_bits(x) - to_bits(kHalfRootOfTwo)) >> 23;
  return log_reduced(static_cast<float>(n),
                     from_bits(to_bits(x) - (static_cast<unsigned>(n) << 23)));
}

template <class V>
KITCHEN_INLINE V tanh(V x) {
  const V size = magnitude(x);
  const V z = x * x;
  const V near = fused(x * z,
                       polynomial(z, -0x1.555532p-2f, 0x1.1106fap-3f, -0x1.b8367cp-5f,
                                  0x1.51ffcep-6f, -0x1.753152p-8f),
                       x);
  const V far = V(1.0f) - V(2.0f) / (exp(size + size) + V(1.0f));
  return if_at_most(size, V(0.625f), near, if_at_most(x, V(0.0f), -far, far));
}

// The normal distribution function, (1 + erf(x / sqrt(2))) / 2. The polynomial fits the logarithm
// of the tail, so the tail keeps its leading digits where `1 + erf` would cancel to nothing.
template <class V>
KITCHEN_INLINE V normal_cdf(V x) {
  const V tail =
      exp2(polynomial(magnitude(x), -1.0f, -0x1.26af0ap0f, -0x1.d6319ap-2f, -0x1.af0636p-5f,
                      0x1.dab88p-8f, -0x1.1ac11cp-12f, -0x1.2674e2p-13f, 0x1.22d4dp-15f,
                      -0x1.fd8f74p-19f, 0x1.bdc1ccp-23f, -0x1.3864ap-28f));
  return if_at_most(x, V(0.0f), tail, V(1.0f) - tail);
}

// An activation and its derivative at one point. A caller that uses one does not pay for the other.
template <class V>
struct Activation {
  V value;
  V slope;
};

// x * sigmoid(u), given -u and x * du/dx.
template <class V>
KITCHEN_INLINE Activation<V> times_sigmoid(V x, V minus_u, V x_times_slope) {
  const V denominator = V(1.0f) + exp(minus_u);
  const V sigmoid = V(1.0f) / denominator;
  return {x / denominator, sigmoid * fused(x_times_slope, V(1.0f) - sigmoid, V(1.0f))};
}

template <class V>
KITCHEN_INLINE Activation<V> silu(V x) {
  return times_sigmoid(x, -x, x);
}

// (1 + tanh(v)) / 2 is sigmoid(2v). This is -2v.
template <class V>
KITCHEN_INLINE V gelu_exponent(V x) {
  return x * polynomial(x * x, -0x1.988454p0f, -0x1.2444f2p-4f);
}

template <class V>
KITCHEN_INLINE Activation<V> gelu_tanh(V x) {
  return times_sigmoid(x, gelu_exponent(x), x * polynomial(x * x, 0x1.988454p0f, 0x1.b6676cp-3f));
}

template <class V>
KITCHEN_INLINE Activation<V> gelu(V x) {
  const V cdf = normal_cdf(x);
  const V density = exp2(x * x * V(-0x1.715476p-1f)) * V(0x1.988454p-2f);
  return {x * cdf, fused(x, density, cdf)};
}

template <class V>
struct SineCosine {
  V sine;
  V cosine;
};

// The sine and cosine of n * pi/2 + r, for an integer n and |r| < 0.93.
template <class V>
KITCHEN_INLINE SineCosine<V> sincos_reduced(V n, V r) {
  const V square = r * r;
  const V sine =
      fused(polynomial(square, -0x1.555556p-3f, 0x1.11114ep-7f, -0x1.a02de6p-13f, 0x1.70b3eap-19f),
            r * square, r);
  const V cosine =
      polynomial(square, 1.0f, -0.5f, 0x1.555536p-5f, -0x1.6c01eap-10f, 0x1.976d12p-16f);
  // The quarter turns, from -2 to 2, have a sine and a cosine of 0, 1 or -1, so these are exact.
  const V quarters = fused(fused(n, V(0.25f), V(kRounder)) - V(kRounder), V(-4.0f), n);
  const V turn_cosine = V(1.0f) - magnitude(quarters);
  const V turn_sine = quarters * (V(2.0f) - magnitude(quarters));
  return {fused(turn_sine, cosine, turn_cosine * sine),
          fused(-turn_sine, sine, turn_cosine * cosine)};
}

constexpr float kSmallAngle = 0x1p21f;

// The sine and cosine for |x| < kSmallAngle. pi/2 is the sum of three floats.
template <class V>
KITCHEN_INLINE SineCosine<V> sincos_small(V x) {
  const V n = fused(x, V(0x1.45f306p-1f), V(kRounder)) - V(kRounder);
  const V coarse = less_multiple(x, n, 0x1.921fb6p0f);
  return sincos_reduced(n, fused(n, V(0x1.ee59dap-50f), fused(n, V(0x1.777a5cp-25f), coarse)));
}

using Word = unsigned long long;

// The 64 bits of 2/pi that matter to an angle with this biased exponent.
KITCHEN_INLINE Word two_over_pi_window(unsigned exponent) {
  const Word two_over_pi[] = {0, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041};
  const unsigned word = (exponent - 88) / 64;
  const unsigned shift = (exponent - 88) % 64;
  return two_over_pi[word] << shift | two_over_pi[word + 1] >> 1 >> (63 - shift);
}

// The angle of the last of 32 bits of a quarter turn's fraction.
constexpr float kAngleOfBit = 0x1.921fb6p-32f;

// The sine and cosine of any x. A large one is multiplied by 2/pi in integers, modulo 4.
KITCHEN_INLINE SineCosine<float> sincos(float x) {
  if (magnitude(x) < kSmallAngle) {
    return sincos_small(x);
  }
  const unsigned exponent = to_bits(magnitude(x)) >> 23;
  if (exponent == 255) {
    return {x - x, x - x};
  }
  const Word mantissa = (to_bits(x) & 0x7fffffu) | 0x800000u;
  const Word quarters = two_over_pi_window(exponent) * mantissa;  // 62 bits of fraction
  const float n = static_cast<float>(static_cast<int>((quarters + (Word(1) << 61)) >> 62));
  const int fraction = static_cast<int>(static_cast<unsigned>(quarters >> 30));
  const SineCosine<float> result = sincos_reduced(n, static_cast<float>(fraction) * kAngleOfBit);
  return {x < 0.0f ? -result.sine : result.sine, result.cosine};
}

}  // namespace kitchen::portable
