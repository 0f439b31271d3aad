// Reductions within a repeat. The target's stride counts the results of one repeat, not blocks.
#pragma once

#include "operands.h"

namespace AscendC {

enum class ReduceOrder : uint8_t {
  ORDER_VALUE_INDEX,
  ORDER_INDEX_VALUE,
  ORDER_ONLY_VALUE,
  ORDER_ONLY_INDEX,
};

}  // namespace AscendC

namespace ascend_model {

void SumOfRepeats(const Local& target, int64_t stride, const Operand& source, const Extent& extent);
void MaximumOfRepeats(const Local& target, int64_t stride, const Operand& source,
                      const Extent& extent, AscendC::ReduceOrder order);
void MaximumOfBlocks(const Local& target, int64_t stride, const Operand& source,
                     const Extent& extent);

}  // namespace ascend_model

namespace AscendC {

template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask,
                    int32_t repeatTime, int32_t dstRepStride, int32_t srcBlkStride,
                    int32_t srcRepStride) {
  using namespace ascend_model;
  static_assert(kOneOf<T, half, float>, "WholeReduceSum on Atlas A2 takes only half, float");
  SumOfRepeats(PlaceOf(dst), dstRepStride, OperandOf(src, srcBlkStride, srcRepStride),
               Masked(mask, repeatTime));
}

template <typename T>
void WholeReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask,
                    int32_t repeatTime, int32_t dstRepStride, int32_t srcBlkStride,
                    int32_t srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  using namespace ascend_model;
  static_assert(kOneOf<T, half, float>, "WholeReduceMax on Atlas A2 takes only half, float");
  MaximumOfRepeats(PlaceOf(dst), dstRepStride, OperandOf(src, srcBlkStride, srcRepStride),
                   Masked(mask, repeatTime), order);
}

// Here the repeats come before the mask.
template <typename T>
void BlockReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t repeatTime,
                    int32_t mask, int32_t dstRepStride, int32_t srcBlkStride,
                    int32_t srcRepStride) {
  using namespace ascend_model;
  static_assert(kOneOf<T, half, float>, "BlockReduceMax on Atlas A2 takes only half, float");
  MaximumOfBlocks(PlaceOf(dst), dstRepStride, OperandOf(src, srcBlkStride, srcRepStride),
                  Masked(mask, repeatTime));
}

}  // namespace AscendC
