// Cast. Integers saturate and take 0 for NaN. Floats overflow to infinity, as in the chip's INF_NAN
// mode. Its other mode, in which they saturate too, is not modelled.
#include <algorithm>

#include "vector_unit.h"

namespace ascend_model {
namespace {

using AscendC::RoundMode;

void CheckMode(Type to, Type from, RoundMode mode) {
  constexpr const char* kNames[] = {"NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"};
  if (to == from && mode == RoundMode::CAST_NONE) {
    Fault("Cast from float to float with CAST_NONE emits nothing: copy instead");
  }
  const bool to_half = from == Type::kFloat && to == Type::kHalf;
  const bool from_integer = to == Type::kFloat && (from == Type::kInt32 || from == Type::kInt64);
  const bool rounds = from == Type::kFloat || from_integer;
  bool allowed = rounds;
  if (mode == RoundMode::CAST_NONE) {
    allowed = !rounds || to_half || from == Type::kInt32;
  } else if (mode == RoundMode::CAST_ODD) {
    allowed = to_half;
  }
  if (!allowed) {
    Fault("Cast: Atlas A2 has no CAST_%s between these types", kNames[int(mode)]);
  }
}

// Corrects a result that was rounded to nearest even. Its neighbours are one away in its bits.
template <typename T>
[[gnu::noinline]] T Directed(T nearest, long double exact, RoundMode mode) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  const auto magnitude = [](Bits bits) {
    return __builtin_fabsl(Widen(__builtin_bit_cast(T, bits)));
  };
  const long double wanted = __builtin_fabsl(exact);
  const Bits bits = __builtin_bit_cast(Bits, nearest);
  if (exact != exact || magnitude(bits) == wanted) {
    return nearest;
  }
  const Bits inner = magnitude(bits) > wanted ? bits - 1 : bits;
  const Bits outer = inner + 1;
  const bool tie = wanted - magnitude(inner) == magnitude(outer) - wanted;
  const bool outwards = (mode == RoundMode::CAST_FLOOR && exact < 0) ||
                        (mode == RoundMode::CAST_CEIL && exact > 0) ||
                        (mode == RoundMode::CAST_ROUND && (tie || bits == outer)) ||
                        (mode == RoundMode::CAST_ODD && inner % 2 == 0);
  return __builtin_bit_cast(T, outwards ? outer : inner);
}

int32_t Saturated(float whole) {
  const bool too_large = whole >= 0x1p31f;
  const float bounded = whole < -0x1p31f ? -0x1p31f : whole;
  const int32_t value = int32_t(too_large | (whole != whole) ? 0.0f : bounded);
  return too_large ? INT32_MAX : value;
}

struct Conversion {
  const VectorInstruction& instruction;
  const Cursor& target;
  const Cursor& source;
  RoundMode mode;

  template <typename To, typename From, typename Formula>
  void Apply(Formula formula) const {
    Map<To, From>(instruction, target, source, source,
                  [=](From value, From, To) { return formula(value); });
  }

  template <typename To, typename From>
  void Nearest() const {
    Apply<To, From>([](From value) { return Narrow<To>(float(Widen(value))); });
  }

  template <typename To, typename From>
  void Rounded() const {
    if (mode == RoundMode::CAST_NONE || mode == RoundMode::CAST_RINT) {
      return Nearest<To, From>();
    }
    Apply<To, From>([this](From value) { return Directed(Narrow<To>(float(value)), value, mode); });
  }

  template <typename To, typename Finish>
  void ToWhole(Finish finish) const {
    switch (mode) {
      case RoundMode::CAST_FLOOR:
        return Apply<To, float>([=](float value) { return finish(__builtin_floorf(value)); });
      case RoundMode::CAST_CEIL:
        return Apply<To, float>([=](float value) { return finish(__builtin_ceilf(value)); });
      case RoundMode::CAST_ROUND:
        return Apply<To, float>([=](float value) { return finish(__builtin_roundf(value)); });
      case RoundMode::CAST_TRUNC:
        return Apply<To, float>([=](float value) { return finish(__builtin_truncf(value)); });
      default:
        return Apply<To, float>([=](float value) { return finish(__builtin_nearbyintf(value)); });
    }
  }
};

}  // namespace

uint16_t HalfBits(float value) { return uint16_t(Narrow<Half>(value)); }

uint16_t Bfloat16Bits(float value) { return uint16_t(Narrow<Bfloat16>(value)); }

void Convert(const Operand& target, const Operand& source, RoundMode mode, const Extent& extent) {
  const Type to = target.type;
  const Type from = source.type;
  VectorInstruction instruction("Cast", extent, std::max(SizeOf(to), SizeOf(from)));
  CheckMode(to, from, mode);
  const Cursor in = instruction.Read(source);
  const Cursor out = instruction.Write(target);
  instruction.CheckOverlap(target, source);
  const Conversion conversion{instruction, out, in, mode};
  if (from == Type::kFloat && to == Type::kFloat) {
    conversion.ToWhole<float>([](float whole) { return whole; });
  } else if (from == Type::kFloat && to == Type::kInt32) {
    conversion.ToWhole<int32_t>([](float whole) { return Saturated(whole); });
  } else if (from == Type::kFloat) {
    Dispatch<Half, Bfloat16>(to,
                             [&](auto sample) { conversion.Rounded<decltype(sample), float>(); });
  } else if (to == Type::kFloat) {
    Dispatch<Half, Bfloat16>(from,
                             [&](auto sample) { conversion.Nearest<float, decltype(sample)>(); });
    Dispatch<int32_t, int64_t>(from,
                               [&](auto sample) { conversion.Rounded<float, decltype(sample)>(); });
  } else if (to == Type::kHalf) {
    Dispatch<int8_t, uint8_t>(from,
                              [&](auto sample) { conversion.Nearest<Half, decltype(sample)>(); });
  } else if (to == Type::kInt64) {
    conversion.Apply<int64_t, int32_t>([](int32_t value) { return value; });
  } else {
    conversion.Apply<int32_t, int64_t>(
        [](int64_t value) { return std::clamp<int64_t>(value, INT32_MIN, INT32_MAX); });
  }
}

}  // namespace ascend_model
