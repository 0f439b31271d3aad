// Vectors whose lanes come in groups of eight.
#pragma once

#include "simd/vec.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Each group holds the same eight floats.
KITCHEN_INLINE Vec repeat_eight(const float* source) {
#if defined(KITCHEN_IS_AVX512)
  const simd::Register eight = _mm512_broadcast_f32x8(_mm256_loadu_ps(source));
  return {eight, eight};
#elif defined(KITCHEN_IS_AVX2)
  const simd::Register eight = _mm256_loadu_ps(source);
  return {eight, eight};
#else
  static_assert(Vec::kSize == 8);
  return load(source);
#endif
}

// Lane i is the sum of group i of eight vectors: ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)).
KITCHEN_INLINE Vec sum_eights(const Vec (&vectors)[8]) {
  const auto neighbours = [](Vec a, Vec b) KITCHEN_LAMBDA {
    const TwoVecs halves = unzip(a, b);
    return halves.first + halves.second;
  };
  const auto fours = [&](const Vec* v) KITCHEN_LAMBDA {
    return neighbours(neighbours(v[0], v[1]), neighbours(v[2], v[3]));
  };
  return neighbours(fours(vectors), fours(vectors + 4));
}

}  // namespace kitchen::cpu::KITCHEN_ISA
