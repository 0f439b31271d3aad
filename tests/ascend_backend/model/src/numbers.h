// The 16-bit floats as the model computes with them. The conversions round to nearest even, and
// select instead of branching, so that loops over them vectorise.
#pragma once

#include "core.h"

namespace ascend_model {

constexpr int SizeOf(Type type) {
  return type < Type::kInt16 ? 1 : type < Type::kInt32 ? 2 : type < Type::kInt64 ? 4 : 8;
}

inline uint32_t BitsOf(float value) { return __builtin_bit_cast(uint32_t, value); }

inline float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Enumerations, since the compiler vectorises those and not structures.
enum class Half : uint16_t {};
enum class Bfloat16 : uint16_t {};

// The type that arithmetic on a T is done in holds every T exactly.
template <typename T>
T Widen(T value) {
  return value;
}

inline float Widen(Bfloat16 value) { return FloatOf(uint32_t(value) << 16); }

inline float Widen(Half value) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const uint32_t sign = (uint32_t(value) & 0x8000) << 16;
  const int32_t magnitude = int32_t(value) & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias : kRebias);
  const uint32_t subnormal = BitsOf(float(magnitude) * 0x1p-24f);
  return FloatOf(sign | (magnitude < 0x400 ? subnormal : normal));
}

template <typename T, typename Wide>
T Narrow(Wide value) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    const uint32_t bits = BitsOf(value);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return T((value != value ? bits | 0x400000 : rounded) >> 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    const uint32_t bits = BitsOf(value) & 0x7fffffff;
    const float magnitude = FloatOf(bits);
    const uint32_t normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // Floats next to 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    const uint32_t subnormal = BitsOf(magnitude + 0.5f) - BitsOf(0.5f);
    const uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
    const uint32_t special = value != value ? 0x7e00 : 0x7c00;
    return T((BitsOf(value) >> 16 & 0x8000) | (magnitude < 65536.0f ? finite : special));
  } else {
    return T(value);
  }
}

// The vendor does not say what a NaN does to these. Here it wins.
template <typename T>
T Larger(T first, T second) {
  return (first > second) | (first != first) ? first : second;
}

template <typename T>
T Smaller(T first, T second) {
  return (first < second) | (first != first) ? first : second;
}

// Calls `visit` with a value of whichever of the `Choices` stands for `type`.
template <typename... Choices, typename Visit>
void Dispatch(Type type, Visit visit) {
  const auto attempt = [&](auto sample) {
    using T = decltype(sample);
    using Storage =
        std::conditional_t<std::is_same_v<T, Half>, half,
                           std::conditional_t<std::is_same_v<T, Bfloat16>, bfloat16_t, T>>;
    if (type == kTypeOf<Storage>) {
      visit(sample);
    }
  };
  (attempt(Choices{}), ...);
}

// Calls `visit` with an unsigned integer as wide as `type`, which has 16 or 32 bits.
template <typename Visit>
void DispatchOnWidth(Type type, Visit visit) {
  if (SizeOf(type) == 2) {
    visit(uint16_t{});
  } else {
    visit(uint32_t{});
  }
}

}  // namespace ascend_model
