// Floats follow IEEE 754, subnormals included, and integers wrap.
#include "vector_unit.h"

namespace ascend_model {
namespace {

struct Lanes {
  const VectorInstruction& instruction;
  const Cursor& target;
  const Cursor& first;
  const Cursor& second;
};

// Float has over twice the digits of half, so rounding to one and then the other is exact here.
template <typename... Types, typename Formula>
void Compute(const Lanes& lanes, Type type, Formula formula) {
  Dispatch<Types...>(type, [&](auto sample) {
    using T = decltype(sample);
    Map<T, T>(lanes.instruction, lanes.target, lanes.first, lanes.second,
              [=](T left, T right, T) { return Narrow<T>(formula(Widen(left), Widen(right))); });
  });
}

template <typename T>
auto Wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return uint32_t(value);
  } else {
    return value;
  }
}

template <typename Formula>
void ComputeNumbers(const Lanes& lanes, Type type, Formula formula) {
  Compute<float, Half, int16_t, int32_t>(lanes, type, formula);
}

// Rounds to odd, after which rounding on to half is as good as rounding once.
Half FusedHalves(Half left, Half right, Half sum) {
  const float product = Widen(left) * Widen(right);
  const float addend = Widen(sum);
  const float nearest = product + addend;
  const float taken = nearest - product;
  const float error = (product - (nearest - taken)) + (addend - taken);
  if (error == 0 || error != error || (BitsOf(nearest) & 1) != 0) {
    return Narrow<Half>(nearest);
  }
  return Narrow<Half>(FloatOf(BitsOf(nearest) + ((error > 0) == (nearest > 0) ? 1 : -1)));
}

void MultiplyAndAdd(const Lanes& lanes, Type sum_type, Type factor_type) {
  const auto& [instruction, target, first, second] = lanes;
  if (sum_type != factor_type) {
    Map<float, Half>(instruction, target, first, second, [](Half left, Half right, float sum) {
      return Widen(left) * Widen(right) + sum;
    });
  } else if (!core.fused) {
    Dispatch<float, Half>(sum_type, [&](auto sample) {
      using T = decltype(sample);
      Map<T, T>(lanes.instruction, lanes.target, lanes.first, lanes.second,
                [](T left, T right, T sum) {
                  const T product = Narrow<T>(Widen(left) * Widen(right));
                  return Narrow<T>(Widen(product) + Widen(sum));
                });
    });
  } else if (sum_type == Type::kHalf) {
    Map<Half, Half>(instruction, target, first, second, FusedHalves);
  } else {
    Map<float, float>(instruction, target, first, second, [](float left, float right, float sum) {
      return __builtin_fmaf(left, right, sum);
    });
  }
}

void MultiplyTargetAndAdd(const Lanes& lanes) {
  const auto& [instruction, target, first, second] = lanes;
  if (core.fused) {
    Map<float, float>(
        instruction, target, first, second,
        [](float factor, float addend, float own) { return __builtin_fmaf(factor, own, addend); });
  } else {
    Map<float, float>(instruction, target, first, second,
                      [](float factor, float addend, float own) { return factor * own + addend; });
  }
}

void Shift(const Lanes& lanes, Type type, bool leftwards) {
  Dispatch<int16_t, uint16_t, int32_t, uint32_t>(type, [&](auto sample) {
    using T = decltype(sample);
    constexpr int kBits = 8 * sizeof(T);
    const int64_t distance = *lanes.second.At<T>(0, 0);
    CheckRange(lanes.instruction.name, "the shift", distance, 0, kBits);
    // In two parts, since C++ cannot shift by the whole width.
    const int part = distance / 2;
    const int rest = distance - part;
    if (leftwards) {
      // A signed left shift keeps the sign, and loses the bits below it.
      constexpr uint32_t kSign = std::is_signed_v<T> ? 1u << (kBits - 1) : 0;
      Compute<T>(lanes, type, [=](T value, T) {
        return (uint32_t(value) & kSign) | (uint32_t(value) << part << rest & ~kSign);
      });
    } else {
      Compute<T>(lanes, type, [=](T value, T) { return value >> part >> rest; });
    }
  });
}

void Run(Operation operation, const Lanes& lanes, Type type, Type source_type) {
  switch (operation) {
    case Operation::kAdd:
      return ComputeNumbers(lanes, type, [](auto x, auto y) { return Wrapping(x) + Wrapping(y); });
    case Operation::kSub:
      return ComputeNumbers(lanes, type, [](auto x, auto y) { return Wrapping(x) - Wrapping(y); });
    case Operation::kMul:
      return ComputeNumbers(lanes, type, [](auto x, auto y) { return Wrapping(x) * Wrapping(y); });
    case Operation::kMax:
      return ComputeNumbers(lanes, type, [](auto x, auto y) { return Larger(x, y); });
    case Operation::kMin:
      return ComputeNumbers(lanes, type, [](auto x, auto y) { return Smaller(x, y); });
    case Operation::kDiv:
      return Compute<float, Half>(lanes, type, [](float x, float y) { return x / y; });
    case Operation::kAbs:
      return Compute<float, Half>(lanes, type, [](float x, float) { return __builtin_fabsf(x); });
    case Operation::kSqrt:
      return Compute<float, Half>(lanes, type, [](float x, float) { return __builtin_sqrtf(x); });
    case Operation::kAnd:
      return Compute<uint16_t>(lanes, Type::kUint16, [](auto x, auto y) { return x & y; });
    case Operation::kOr:
      return Compute<uint16_t>(lanes, Type::kUint16, [](auto x, auto y) { return x | y; });
    case Operation::kNot:
      return Compute<uint16_t>(lanes, Type::kUint16, [](auto x, auto) { return ~x; });
    case Operation::kShiftLeft:
    case Operation::kShiftRight:
      return Shift(lanes, type, operation == Operation::kShiftLeft);
    case Operation::kMulAdd:
      return MultiplyAndAdd(lanes, type, source_type);
    case Operation::kMulTargetAdd:
      return MultiplyTargetAndAdd(lanes);
  }
}

// The one documented case in which a repeat may read the result of the repeat before it.
bool Accumulates(Operation operation, const Operand& target, const Operand& second,
                 const Extent& extent) {
  const bool listed = operation == Operation::kAdd || operation == Operation::kSub ||
                      operation == Operation::kMul || operation == Operation::kMax ||
                      operation == Operation::kMin;
  return listed && target.type != Type::kInt16 && !extent.counted &&
         (target.repeat_stride == 0 || second.repeat_stride == 0);
}

}  // namespace

void Binary(const char* name, Operation operation, const Operand& target, const Operand& first,
            const Operand& second, const Extent& extent) {
  VectorInstruction instruction(name, extent, SizeOf(target.type));
  const Cursor left = instruction.Read(first);
  const Cursor right = instruction.Read(second);
  const Cursor out = instruction.Write(target);
  instruction.CheckOverlap(target, first);
  instruction.CheckOverlap(target, second, Accumulates(operation, target, second, extent));
  if (operation == Operation::kMulAdd || operation == Operation::kMulTargetAdd) {
    instruction.CheckOverlap(target, target);
  }
  Run(operation, {instruction, out, left, right}, target.type, first.type);
}

void Unary(const char* name, Operation operation, const Operand& target, const Operand& source,
           const void* scalar, const Extent& extent) {
  VectorInstruction instruction(name, extent, SizeOf(target.type));
  const Cursor in = instruction.Read(source);
  const Cursor out = instruction.Write(target);
  instruction.CheckOverlap(target, source);
  Splat splat(scalar, target.type);
  Run(operation, {instruction, out, in, splat.cursor()}, target.type, source.type);
}

}  // namespace ascend_model
