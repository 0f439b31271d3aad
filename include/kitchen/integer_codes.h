// From fp32 to integer codes, in the portable order (docs/quantization.md), for every native
// backend. `V` is `float` or a vector type, as in portable_math.h. A code is a whole number in a V.
#pragma once

#include "kitchen/portable_math.h"

namespace kitchen::portable {

// Each takes the largest magnitude of a row, which is NaN if the row holds one.
KITCHEN_INLINE float int8_scale(float size) { return greater(1e-30f, size / 127.0f); }
KITCHEN_INLINE float int4_scale(float size) { return greater(1e-10f, size) / 7.0f; }

// The codes of a format.
struct CodeRange {
  float least, most;
};

constexpr CodeRange kInt8Codes{-128.0f, 127.0f};
constexpr CodeRange kInt4Codes{-7.0f, 7.0f};

// A value over its scale, within the range. NaN gives 0.
template <class V>
KITCHEN_INLINE V bounded(V ratio, CodeRange range) {
  const V inside = greater(V(range.least), lesser(V(range.most), ratio));
  return if_at_most(ratio, ratio, inside, V(0.0f));
}

// Ties go to the even code.
template <class V>
KITCHEN_INLINE V nearest_code(V ratio, CodeRange range) {
  return (bounded(ratio, range) + V(kRounder)) - V(kRounder);
}

// floor(ratio + noise)
template <class V>
KITCHEN_INLINE V noisy_code(V ratio, CodeRange range, V noise) {
  const V sum = bounded(ratio, range) + noise;
  const V nearest = (sum + V(kRounder)) - V(kRounder);
  return if_at_most(nearest, sum, nearest, nearest - V(1.0f));
}

// Seeded rounding takes its noise from the seed, the row and the column, each modulo 2^32. Rows are
// numbered in row-major order. `W` is `unsigned`, or a vector of them.
template <class W>
KITCHEN_INLINE W mixed(W word) {
  word = (word ^ (word >> 16)) * 0x21f0aaadu;
  word = (word ^ (word >> 15)) * 0x735a2d97u;
  return word ^ (word >> 15);
}

KITCHEN_INLINE unsigned row_key(unsigned seed, Index row) {
  return mixed(mixed(seed) + static_cast<unsigned>(row));
}

constexpr float kNoiseUnit = 0x1p-16f;

// The noise in units of kNoiseUnit.
template <class W>
KITCHEN_INLINE W noise_units(unsigned key, W column) {
  return mixed(mixed(column) ^ key) >> 16;
}

KITCHEN_INLINE float noise(unsigned key, Index column) {
  return static_cast<float>(noise_units(key, static_cast<unsigned>(column))) * kNoiseUnit;
}

}  // namespace kitchen::portable
