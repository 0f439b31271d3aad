// The floats of 8 and 4 bits, and the rules of the formats built on them (docs/float-formats.md),
// for every native backend.
#pragma once

#include "kitchen/storage.h"

namespace kitchen {

// A sign, an exponent and a fraction, in the low `Width` bits of a byte.
template <int Width, int FractionBits, unsigned Largest>
struct SmallFloat {
  static constexpr int kWidth = Width;
  static constexpr int kFractionBits = FractionBits;
  static constexpr unsigned kSign = 1u << (Width - 1);
  static constexpr unsigned kBias = (1u << (Width - FractionBits - 2)) - 1;
  // The code of the largest finite number, and the one that a NaN becomes.
  static constexpr unsigned kLargest = Largest;
  static constexpr unsigned kNan = Width == 8 ? 0x7f : 0;
  // As the bits of an fp32: the smallest normal number, and the largest finite one.
  static constexpr unsigned kLeastNormalBits = (128 - kBias) << 23;
  static constexpr unsigned kLargestBits = (Largest << (23 - FractionBits)) + ((127 - kBias) << 23);

  unsigned char bits;
};

using Float8E4M3 = SmallFloat<8, 3, 0x7e>;  // Up to 448. It has NaN, but no infinity.
using Float8E5M2 = SmallFloat<8, 2, 0x7b>;  // Up to 57344. It is the upper byte of an fp16.
using Float4E2M1 = SmallFloat<4, 1, 0x7>;   // 0, 0.5, 1, 1.5, 2, 3, 4 and 6.

// 2^(bits - 127), except that 0 is zero and 255 is NaN.
struct Float8E8M0 {
  unsigned char bits;
};

template <int Width, int FractionBits, unsigned Largest>
KITCHEN_INLINE float widen(SmallFloat<Width, FractionBits, Largest> x) {
  using portable::from_bits, portable::to_bits;
  using T = decltype(x);
  const unsigned code = x.bits & (T::kSign - 1);
  unsigned size = (code << (23 - FractionBits)) + ((127 - T::kBias) << 23);
  if (code < 1u << FractionBits) {  // Subnormal: add a leading one, and take it away again.
    size = to_bits(from_bits(size + (1u << 23)) - from_bits(T::kLeastNormalBits));
  } else if (code > Largest) {
    size = code % (1u << FractionBits) ? kCanonicalNan : 0x7f800000u;
  }
  return from_bits(size | (x.bits & T::kSign) << (32 - Width));
}

KITCHEN_INLINE float widen(Float8E8M0 x) {
  return portable::from_bits(x.bits == 255 ? kCanonicalNan : unsigned{x.bits} << 23);
}

// The code of x, given a function that counts the steps of a magnitude. That also gets the power of
// two at the start of the magnitude's binade, or for a subnormal the smallest normal number.
template <class T, class Steps>
KITCHEN_INLINE T encode(float x, Steps steps) {
  using portable::from_bits, portable::to_bits;
  const unsigned magnitude = to_bits(x) & 0x7fffffffu;
  const unsigned size = magnitude < T::kLargestBits ? magnitude : T::kLargestBits;
  const unsigned power = size > T::kLeastNormalBits ? size & 0x7f800000u : T::kLeastNormalBits;
  const unsigned below = (power - T::kLeastNormalBits) >> (23 - T::kFractionBits);
  const unsigned sign = to_bits(x) >> (32 - T::kWidth) & T::kSign;
  const unsigned code = (below + steps.template count<T>(from_bits(size), power)) | sign;
  return {static_cast<unsigned char>(x != x ? T::kNan : code)};
}

struct NearestSteps {
  // The addition rounds to a whole number of steps, and leaves it in the low bits.
  template <class T>
  KITCHEN_INLINE unsigned count(float size, unsigned power) const {
    const unsigned rounder = power + ((23u - T::kFractionBits) << 23);
    return portable::to_bits(size + portable::from_bits(rounder)) - rounder;
  }
};

struct RandomSteps {
  unsigned noise;

  template <class T>
  KITCHEN_INLINE unsigned count(float size, unsigned power) const {
    const float per_step = portable::from_bits(((254u + T::kFractionBits + 8) << 23) - power);
    return (static_cast<unsigned>(size * per_step) + noise) >> 8;
  }
};

// Rounds to the nearest finite number, with ties to the even code.
template <class T>
KITCHEN_INLINE T saturate(float x) {
  return encode<T>(x, NearestSteps{});
}

// Rounds towards zero, after `noise / 256` of a step is added to the magnitude. It saturates too.
template <class T>
KITCHEN_INLINE T round_stochastically(float x, unsigned char noise) {
  return encode<T>(x, RandomSteps{noise});
}

// One scale for the tensor. Zero stays zero, even at scale 0.
template <class T>
KITCHEN_INLINE T fp8_code(float x, float scale) {
  return saturate<T>(x == 0.0f ? x : x / scale);
}

// Folds x into the largest magnitude of a block, which starts as 0. A NaN stays.
KITCHEN_INLINE float largest_magnitude(float so_far, float x) {
  const unsigned a = portable::to_bits(so_far), b = portable::to_bits(x) & 0x7fffffffu;
  return portable::from_bits(a > b ? a : b);
}

// NVFP4. An element is `widen(code) * total`, where `total` is `tensor_scale * widen(scale)`.
constexpr int kNvfp4Block = 16;

KITCHEN_INLINE Float8E4M3 nvfp4_scale(float largest, float tensor_scale) {
  return saturate<Float8E4M3>(largest == 0.0f ? 0.0f : largest / 6.0f / tensor_scale);
}

KITCHEN_INLINE Float4E2M1 nvfp4_code(float x, float total) {
  return saturate<Float4E2M1>(total == 0.0f ? 0.0f : x / total);
}

// MXFP8. An element is `widen(code) * widen(scale)`.
constexpr int kMxfp8Block = 32;

// `largest / 448`, rounded up to a power of two. 448 is 1.75 * 2^8, so a fraction above 0.75
// carries into the exponent.
KITCHEN_INLINE Float8E8M0 mxfp8_scale(float largest) {
  const unsigned bits = portable::to_bits(largest);
  const unsigned exponent = (bits + 0x1fffffu) >> 23;
  const unsigned finite = exponent > 9 ? exponent - 8 : bits != 0;
  return {static_cast<unsigned char>(bits >= 0x7f800000u ? 255 : finite)};
}

// For a scale from `mxfp8_scale`, whose inverse is exact.
KITCHEN_INLINE Float8E4M3 mxfp8_code(float x, Float8E8M0 scale) {
  const unsigned inverse = scale.bits == 255 ? kCanonicalNan : (254u - scale.bits) << 23;
  return saturate<Float8E4M3>(scale.bits == 0 ? 0.0f : x * portable::from_bits(inverse));
}

// The scales of both formats lie in tiles of 128 rows by 4 blocks, padded with zeros.
constexpr int kScaleTileRows = 128;
constexpr int kScaleTileBlocks = 4;

// Where a block's scale lies in the row-major bytes of the scales, if a row has `blocks` blocks.
KITCHEN_INLINE constexpr Index swizzled_offset(Index row, Index block, Index blocks) {
  const Index tile = (row >> 7) * ((blocks + 3) >> 2) + (block >> 2);
  return tile * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (block & 3);
}

}  // namespace kitchen
