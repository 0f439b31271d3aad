// One row on its way to integer codes. kitchen/integer_codes.h has each operation.
#pragma once

#include "kernels/rows.h"
#include "kitchen/integer_codes.h"
#include "simd/integers.h"

namespace kitchen::cpu::KITCHEN_ISA {

// The bits of magnitudes rise with them, and those of NaN are the highest.
class LargestMagnitude {
 public:
  KITCHEN_INLINE void add(Vec x) {
    bits_ = simd::most(bits_, simd::most(simd::Integers(simd::magnitude(x.low)),
                                         simd::Integers(simd::magnitude(x.high))));
  }

  KITCHEN_INLINE float result() const {
    return from_bits(
        simd::joined(bits_, [](auto a, auto b) KITCHEN_LAMBDA { return simd::most(a, b); }));
  }

 private:
  simd::Integers bits_{};
};

// It is 0 for an empty row, and NaN for one that holds a NaN.
template <class T>
KITCHEN_INLINE float largest_magnitude(const T* row, Index width) {
  LargestMagnitude largest;
  for_each_vector(width, [&](auto at) KITCHEN_LAMBDA { largest.add(at.load(row)); });
  return largest.result();
}

// How the values of one row become codes. With a seed of 0 they round to nearest.
class Rounding {
 public:
  KITCHEN_INLINE Rounding(float scale, portable::CodeRange range, unsigned seed = 0, Index row = 0)
      : scale_(scale), range_(range), seeded_(seed != 0), key_(portable::row_key(seed, row)) {}

  // The codes of the values from this column on.
  KITCHEN_INLINE Vec operator()(Vec values, Index column) const {
    if (seeded_) [[unlikely]] {
      const Vec fractions(noise(column), noise(column + simd::kLanes));
      return portable::noisy_code(values / scale_, range_, fractions * portable::kNoiseUnit);
    }
    return portable::nearest_code(values / scale_, range_);
  }

 private:
  KITCHEN_INLINE simd::Register noise(Index column) const {
    const auto lanes = simd::from_lanes<simd::Unsigned>([](unsigned lane) { return lane; });
    const simd::Unsigned units = portable::noise_units(key_, lanes + static_cast<unsigned>(column));
    return simd::to_floats(simd::Integers(units));
  }

  float scale_;
  portable::CodeRange range_;
  bool seeded_;
  unsigned key_;
};

// `values` starts at the column `first` of its row. `next` is read after it, and may be null.
template <class T>
KITCHEN_INLINE void encode_row(const T* values, Index count, Rounding rounding, std::int8_t* codes,
                               Index first = 0, const T* next = nullptr) {
  for_each_vector(count, [=](auto at) KITCHEN_LAMBDA {
    at.prefetch(next ? next : values);
    store_codes(at, codes, rounding(at.load(values), first + at.index));
  });
}

// Writes the int8 codes of a row, and returns its scale.
template <class T>
KITCHEN_INLINE float quantize_row(const T* values, Index width, std::int8_t* codes) {
  const float scale = portable::int8_scale(largest_magnitude(values, width));
  encode_row(values, width, Rounding(scale, portable::kInt8Codes), codes);
  return scale;
}

// ConvRot's rotation of each `group` values, in place. The row is filled up to whole vectors.
void rotate_row(float* values, Index width, Index group);

}  // namespace kitchen::cpu::KITCHEN_ISA
