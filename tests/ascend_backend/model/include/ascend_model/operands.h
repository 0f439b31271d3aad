// How a vector instruction addresses its operands. One repeat covers eight 32-byte blocks of the
// widest operand. Strides run from start to start, and count blocks.
#pragma once

#include "tensors.h"

namespace AscendC {

struct BinaryRepeatParams {
  BinaryRepeatParams() {}
  BinaryRepeatParams(uint8_t target_block, uint8_t first_block, uint8_t second_block,
                     uint8_t target_repeat, uint8_t first_repeat, uint8_t second_repeat)
      : dstBlkStride(target_block),
        src0BlkStride(first_block),
        src1BlkStride(second_block),
        dstRepStride(target_repeat),
        src0RepStride(first_repeat),
        src1RepStride(second_repeat) {}

  uint8_t dstBlkStride = 1;
  uint8_t src0BlkStride = 1;
  uint8_t src1BlkStride = 1;
  uint8_t dstRepStride = 8;
  uint8_t src0RepStride = 8;
  uint8_t src1RepStride = 8;
};

struct UnaryRepeatParams {
  UnaryRepeatParams() {}
  UnaryRepeatParams(uint16_t target_block, uint16_t source_block, uint8_t target_repeat,
                    uint8_t source_repeat)
      : dstBlkStride(target_block),
        srcBlkStride(source_block),
        dstRepStride(target_repeat),
        srcRepStride(source_repeat) {}

  uint16_t dstBlkStride = 1;
  uint16_t srcBlkStride = 1;
  uint8_t dstRepStride = 8;
  uint8_t srcRepStride = 8;
};

}  // namespace AscendC

namespace ascend_model {

struct Operand {
  Local place;
  Type type;
  int64_t block_stride;
  int64_t repeat_stride;  // The count form ignores it.
};

struct Extent {
  bool counted;
  int64_t elements;  // The count, or the mask of each repeat.
  int64_t repeats;
};

template <typename T>
Operand OperandOf(const AscendC::LocalTensor<T>& tensor, int64_t block_stride = 1,
                  int64_t repeat_stride = 8) {
  return {PlaceOf(tensor), kTypeOf<T>, block_stride, repeat_stride};
}

inline Extent Counted(int64_t count) { return {true, count, 0}; }
inline Extent Masked(int64_t mask, int64_t repeats) { return {false, mask, repeats}; }

}  // namespace ascend_model
