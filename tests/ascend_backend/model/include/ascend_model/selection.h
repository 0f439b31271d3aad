// Compare packs one bit a lane, lowest bit first and with no gaps, and Select reads such bits.
#pragma once

#include "operands.h"

namespace AscendC {

enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_TENSOR_SCALAR_MODE = 1, VSEL_TENSOR_TENSOR_MODE };

}  // namespace AscendC

namespace ascend_model {

// A tensor or, if `scalar` is not null, that value in every lane.
struct Alternative {
  Operand tensor;
  const void* scalar;
};

void CompareLanes(const Local& bits, const Operand& first, const Alternative& second,
                  AscendC::CMPMODE mode, const Extent& extent);
void SelectLanes(const Operand& target, const Local& bits, const Operand& first,
                 const Alternative& second, AscendC::SELMODE mode, const Extent& extent);

template <typename T, typename U>
const Local& ComparisonBits(const AscendC::LocalTensor<U>& bits) {
  static_assert(kOneOf<T, half, float, int32_t>, "Atlas A2 compares only half, float, int32_t");
  static_assert(kOneOf<U, uint8_t>, "the result of a comparison is a tensor of uint8_t");
  return PlaceOf(bits);
}

template <typename T, typename U>
const Local& SelectionBits(const AscendC::LocalTensor<U>& bits) {
  static_assert(kOneOf<T, half, float>, "Select on Atlas A2 takes only half, float");
  static_assert(kOneOf<U, uint8_t, uint16_t, uint32_t, uint64_t>, "selMask is of an unsigned type");
  return PlaceOf(bits);
}

}  // namespace ascend_model

namespace AscendC {

template <typename T, typename U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
             CMPMODE cmpMode, uint32_t count) {
  using namespace ascend_model;
  CompareLanes(ComparisonBits<T>(dst), OperandOf(src0), {OperandOf(src1), nullptr}, cmpMode,
               Counted(count));
}

// Atlas A2 ignores the mask of a comparison: every repeat is whole.
template <typename T, typename U>
void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
             CMPMODE cmpMode, uint64_t /*mask*/, int64_t repeatTime,
             const BinaryRepeatParams& strides) {
  using namespace ascend_model;
  CompareLanes(ComparisonBits<T>(dst),
               OperandOf(src0, strides.src0BlkStride, strides.src0RepStride),
               {OperandOf(src1, strides.src1BlkStride, strides.src1RepStride), nullptr}, cmpMode,
               Masked(256 / sizeof(T), repeatTime));
}

template <typename T, typename U>
void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                   CMPMODE cmpMode, uint32_t count) {
  using namespace ascend_model;
  CompareLanes(ComparisonBits<T>(dst), OperandOf(src0), {{}, &src1Scalar}, cmpMode, Counted(count));
}

template <typename T, typename U>
void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                   CMPMODE cmpMode, uint64_t /*mask*/, int64_t repeatTime,
                   const UnaryRepeatParams& strides) {
  using namespace ascend_model;
  CompareLanes(ComparisonBits<T>(dst), OperandOf(src0, strides.srcBlkStride, strides.srcRepStride),
               {{}, &src1Scalar}, cmpMode, Masked(256 / sizeof(T), repeatTime));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE selMode, uint32_t count) {
  using namespace ascend_model;
  SelectLanes(OperandOf(dst), SelectionBits<T>(selMask), OperandOf(src0),
              {OperandOf(src1), nullptr}, selMode, Counted(count));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
            const LocalTensor<T>& src1, SELMODE selMode, uint64_t mask, int64_t repeatTime,
            const BinaryRepeatParams& strides) {
  using namespace ascend_model;
  SelectLanes(OperandOf(dst, strides.dstBlkStride, strides.dstRepStride), SelectionBits<T>(selMask),
              OperandOf(src0, strides.src0BlkStride, strides.src0RepStride),
              {OperandOf(src1, strides.src1BlkStride, strides.src1RepStride), nullptr}, selMode,
              Masked(mask, repeatTime));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
            T src1, SELMODE selMode, uint32_t count) {
  using namespace ascend_model;
  SelectLanes(OperandOf(dst), SelectionBits<T>(selMask), OperandOf(src0), {{}, &src1}, selMode,
              Counted(count));
}

template <typename T, typename U>
void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
            T src1, SELMODE selMode, uint64_t mask, int64_t repeatTime,
            const BinaryRepeatParams& strides) {
  using namespace ascend_model;
  SelectLanes(OperandOf(dst, strides.dstBlkStride, strides.dstRepStride), SelectionBits<T>(selMask),
              OperandOf(src0, strides.src0BlkStride, strides.src0RepStride), {{}, &src1}, selMode,
              Masked(mask, repeatTime));
}

}  // namespace AscendC
