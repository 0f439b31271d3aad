// Vector instructions that work lane by lane: arithmetic, bit operations and Cast.
#pragma once

#include "operands.h"

namespace AscendC {

enum class RoundMode : uint8_t {
  CAST_NONE,
  CAST_RINT,
  CAST_FLOOR,
  CAST_CEIL,
  CAST_ROUND,
  CAST_TRUNC,
  CAST_ODD,
};

}  // namespace AscendC

namespace ascend_model {

enum class Operation {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kMulAdd,
  kMulTargetAdd,
  kAnd,
  kOr,
  kNot,
  kShiftLeft,
  kShiftRight,
  kAbs,
  kSqrt,
};

void Binary(const char* name, Operation operation, const Operand& target, const Operand& first,
            const Operand& second, const Extent& extent);
// The second operand, if the operation has one, is a scalar of the target's type.
void Unary(const char* name, Operation operation, const Operand& target, const Operand& source,
           const void* scalar, const Extent& extent);
void Fill(const Operand& target, const void* scalar, const Extent& extent);
void Convert(const Operand& target, const Operand& source, AscendC::RoundMode mode,
             const Extent& extent);

template <typename To, typename From>
constexpr bool kConvertible =
    (std::is_same_v<From, float> && kOneOf<To, float, half, bfloat16_t, int32_t>) ||
    (std::is_same_v<To, float> && kOneOf<From, half, bfloat16_t, int32_t, int64_t>) ||
    (std::is_same_v<To, half> && kOneOf<From, int8_t, uint8_t>) ||
    (std::is_same_v<To, int64_t> && std::is_same_v<From, int32_t>) ||
    (std::is_same_v<To, int32_t> && std::is_same_v<From, int64_t>);

}  // namespace ascend_model

// Each macro declares the count form and the mask form of an instruction, for the types listed.
#define ASCEND_MODEL_TAKES(Name, ...)                       \
  static_assert(ascend_model::kOneOf<T, __VA_ARGS__>, #Name \
                " on Atlas A2 takes "                       \
                "only " #__VA_ARGS__)

#define ASCEND_MODEL_BINARY(Name, operation, ...)                                                 \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,    \
            const int32_t& count) {                                                               \
    using namespace ascend_model;                                                                 \
    ASCEND_MODEL_TAKES(Name, __VA_ARGS__);                                                        \
    Binary(#Name, Operation::operation, OperandOf(dst), OperandOf(src0), OperandOf(src1),         \
           Counted(count));                                                                       \
  }                                                                                               \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,    \
            uint64_t mask, int64_t repeatTime, const BinaryRepeatParams& strides) {               \
    using namespace ascend_model;                                                                 \
    ASCEND_MODEL_TAKES(Name, __VA_ARGS__);                                                        \
    Binary(                                                                                       \
        #Name, Operation::operation, OperandOf(dst, strides.dstBlkStride, strides.dstRepStride),  \
        OperandOf(src0, strides.src0BlkStride, strides.src0RepStride),                            \
        OperandOf(src1, strides.src1BlkStride, strides.src1RepStride), Masked(mask, repeatTime)); \
  }

#define ASCEND_MODEL_WITH_SCALAR(Name, operation, ...)                                             \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,            \
            const int32_t& count) {                                                                \
    using namespace ascend_model;                                                                  \
    ASCEND_MODEL_TAKES(Name, __VA_ARGS__);                                                         \
    Unary(#Name, Operation::operation, OperandOf(dst), OperandOf(src), &scalarValue,               \
          Counted(count));                                                                         \
  }                                                                                                \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,            \
            uint64_t mask, int64_t repeatTime, const UnaryRepeatParams& strides) {                 \
    using namespace ascend_model;                                                                  \
    ASCEND_MODEL_TAKES(Name, __VA_ARGS__);                                                         \
    Unary(#Name, Operation::operation, OperandOf(dst, strides.dstBlkStride, strides.dstRepStride), \
          OperandOf(src, strides.srcBlkStride, strides.srcRepStride), &scalarValue,                \
          Masked(mask, repeatTime));                                                               \
  }

#define ASCEND_MODEL_UNARY(Name, operation, ...)                                                   \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) {          \
    using namespace ascend_model;                                                                  \
    ASCEND_MODEL_TAKES(Name, __VA_ARGS__);                                                         \
    Unary(#Name, Operation::operation, OperandOf(dst), OperandOf(src), nullptr, Counted(count));   \
  }                                                                                                \
  template <typename T>                                                                            \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t mask,                   \
            int64_t repeatTime, const UnaryRepeatParams& strides) {                                \
    using namespace ascend_model;                                                                  \
    ASCEND_MODEL_TAKES(Name, __VA_ARGS__);                                                         \
    Unary(#Name, Operation::operation, OperandOf(dst, strides.dstBlkStride, strides.dstRepStride), \
          OperandOf(src, strides.srcBlkStride, strides.srcRepStride), nullptr,                     \
          Masked(mask, repeatTime));                                                               \
  }

namespace AscendC {

ASCEND_MODEL_BINARY(Add, kAdd, half, float, int16_t, int32_t)
ASCEND_MODEL_BINARY(Sub, kSub, half, float, int16_t, int32_t)
ASCEND_MODEL_BINARY(Mul, kMul, half, float, int16_t, int32_t)
// dst = src0 * dst + src1. The chip has it for half too.
ASCEND_MODEL_BINARY(FusedMulAdd, kMulTargetAdd, float)
ASCEND_MODEL_BINARY(Div, kDiv, half, float)
ASCEND_MODEL_BINARY(Max, kMax, half, float, int16_t, int32_t)
ASCEND_MODEL_BINARY(Min, kMin, half, float, int16_t, int32_t)
ASCEND_MODEL_BINARY(And, kAnd, int16_t, uint16_t)
ASCEND_MODEL_BINARY(Or, kOr, int16_t, uint16_t)

ASCEND_MODEL_WITH_SCALAR(Adds, kAdd, half, float, int16_t, int32_t)
ASCEND_MODEL_WITH_SCALAR(Muls, kMul, half, float, int16_t, int32_t)
ASCEND_MODEL_WITH_SCALAR(Maxs, kMax, half, float, int16_t, int32_t)
ASCEND_MODEL_WITH_SCALAR(Mins, kMin, half, float, int16_t, int32_t)
ASCEND_MODEL_WITH_SCALAR(ShiftLeft, kShiftLeft, int16_t, uint16_t, int32_t, uint32_t)
ASCEND_MODEL_WITH_SCALAR(ShiftRight, kShiftRight, int16_t, uint16_t, int32_t, uint32_t)

ASCEND_MODEL_UNARY(Not, kNot, int16_t, uint16_t)
ASCEND_MODEL_UNARY(Abs, kAbs, half, float)
ASCEND_MODEL_UNARY(Sqrt, kSqrt, half, float)

template <typename T, typename U>
void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0, const LocalTensor<U>& src1,
               const int32_t& count) {
  using namespace ascend_model;
  ASCEND_MODEL_TAKES(MulAddDst, half, float);
  static_assert(kOneOf<U, half, T>, "the factors of MulAddDst are half, or of the sum's type");
  Binary("MulAddDst", Operation::kMulAdd, OperandOf(dst), OperandOf(src0), OperandOf(src1),
         Counted(count));
}

template <typename T, typename U>
void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<U>& src0, const LocalTensor<U>& src1,
               uint64_t mask, int64_t repeatTime, const BinaryRepeatParams& strides) {
  using namespace ascend_model;
  ASCEND_MODEL_TAKES(MulAddDst, half, float);
  static_assert(kOneOf<U, half, T>, "the factors of MulAddDst are half, or of the sum's type");
  Binary("MulAddDst", Operation::kMulAdd,
         OperandOf(dst, strides.dstBlkStride, strides.dstRepStride),
         OperandOf(src0, strides.src0BlkStride, strides.src0RepStride),
         OperandOf(src1, strides.src1BlkStride, strides.src1RepStride), Masked(mask, repeatTime));
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, const int32_t& count) {
  using namespace ascend_model;
  static_assert(kMovable<T>, "Duplicate on Atlas A2 takes only 16-bit and 32-bit types");
  Fill(OperandOf(dst), &scalarValue, Counted(count));
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, uint64_t mask, int64_t repeatTime,
               int64_t dstBlockStride, int64_t dstRepeatStride) {
  using namespace ascend_model;
  static_assert(kMovable<T>, "Duplicate on Atlas A2 takes only 16-bit and 32-bit types");
  Fill(OperandOf(dst, dstBlockStride, dstRepeatStride), &scalarValue, Masked(mask, repeatTime));
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          uint32_t count) {
  using namespace ascend_model;
  static_assert(kConvertible<T, U>, "the model has no Cast between these types");
  Convert(OperandOf(dst), OperandOf(src), roundMode, Counted(count));
}

template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
          uint64_t mask, int64_t repeatTime, const UnaryRepeatParams& strides) {
  using namespace ascend_model;
  static_assert(kConvertible<T, U>, "the model has no Cast between these types");
  Convert(OperandOf(dst, strides.dstBlkStride, strides.dstRepStride),
          OperandOf(src, strides.srcBlkStride, strides.srcRepStride), roundMode,
          Masked(mask, repeatTime));
}

}  // namespace AscendC

#undef ASCEND_MODEL_TAKES
#undef ASCEND_MODEL_BINARY
#undef ASCEND_MODEL_WITH_SCALAR
#undef ASCEND_MODEL_UNARY
