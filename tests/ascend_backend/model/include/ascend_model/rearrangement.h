// Vector instructions that move lanes without changing them, and the one that numbers them.
#pragma once

#include "operands.h"

namespace AscendC {

struct CopyRepeatParams {
  CopyRepeatParams() {}
  CopyRepeatParams(uint16_t target_block, uint16_t source_block, uint16_t target_repeat,
                   uint16_t source_repeat)
      : dstStride(target_block),
        srcStride(source_block),
        dstRepeatSize(target_repeat),
        srcRepeatSize(source_repeat) {}

  // The vendor's defaults, which make all eight blocks of a repeat the same one.
  uint16_t dstStride = 0;
  uint16_t srcStride = 0;
  uint16_t dstRepeatSize = 8;
  uint16_t srcRepeatSize = 8;
};

struct BrcbRepeatParams {
  BrcbRepeatParams() {}
  BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}

  uint16_t dstBlkStride = 1;
  uint16_t dstRepStride = 8;
};

struct GatherMaskParams {
  GatherMaskParams() {}
  GatherMaskParams(uint8_t source_block, uint16_t repeats, uint16_t source_repeat,
                   uint8_t pattern_repeat)
      : src0BlockStride(source_block),
        repeatTimes(repeats),
        src0RepeatStride(source_repeat),
        src1RepeatStride(pattern_repeat) {}

  uint8_t src0BlockStride = 1;
  uint16_t repeatTimes = 0;
  uint16_t src0RepeatStride = 8;
  uint8_t src1RepeatStride = 8;
};

}  // namespace AscendC

namespace ascend_model {

void MoveLanes(const Operand& target, const Operand& source, const Extent& extent);
void SpreadOverBlocks(const Operand& target, const Local& source, int64_t repeats);
void GatherLanes(const Operand& target, const Local& source, const Local& offsets, int64_t base,
                 int64_t count);
int64_t Compact(const Local& target, const Operand& source, int pattern, int64_t elements,
                int64_t repeats);
void Enumerate(const Operand& target, const void* first, int64_t count);

}  // namespace ascend_model

namespace AscendC {

template <typename T>
void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t mask, int64_t repeatTime,
          const CopyRepeatParams& strides) {
  using namespace ascend_model;
  static_assert(kMovable<T>, "Copy on Atlas A2 takes only 16-bit and 32-bit types");
  MoveLanes(OperandOf(dst, strides.dstStride, strides.dstRepeatSize),
            OperandOf(src, strides.srcStride, strides.srcRepeatSize), Masked(mask, repeatTime));
}

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src0, int64_t repeatTime,
          const BrcbRepeatParams& strides) {
  using namespace ascend_model;
  static_assert(kMovable<T>, "Brcb on Atlas A2 takes only 16-bit and 32-bit types");
  const int64_t block_stride = strides.dstBlkStride == 0 ? 1 : strides.dstBlkStride;
  SpreadOverBlocks(OperandOf(dst, block_stride, strides.dstRepStride), PlaceOf(src0), repeatTime);
}

// The offsets and the base count bytes.
template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& srcOffset, uint32_t srcBaseAddr, uint32_t count) {
  using namespace ascend_model;
  static_assert(kMovable<T>, "Gather on Atlas A2 takes only 16-bit and 32-bit types");
  GatherLanes(OperandOf(dst), PlaceOf(src), PlaceOf(srcOffset), srcBaseAddr, count);
}

// A repeat reads `mask` elements if `reduceMode` is set, and 256 bytes if it is not.
template <typename T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0, uint8_t src1Pattern,
                bool reduceMode, uint32_t mask, const GatherMaskParams& shape, uint64_t& rsvdCnt) {
  using namespace ascend_model;
  static_assert(kMovable<T>, "GatherMask on Atlas A2 takes only 16-bit and 32-bit types");
  rsvdCnt = Compact(PlaceOf(dst), OperandOf(src0, shape.src0BlockStride, shape.src0RepeatStride),
                    src1Pattern, reduceMode ? mask : 256 / sizeof(T), shape.repeatTimes);
}

template <typename T>
void CreateVecIndex(LocalTensor<T> dst, const T& firstValue, uint32_t count) {
  using namespace ascend_model;
  static_assert(kOneOf<T, half, float, int16_t, int32_t>,
                "CreateVecIndex on Atlas A2 takes only half, float, int16_t, int32_t");
  Enumerate(OperandOf(dst), &firstValue, count);
}

}  // namespace AscendC
