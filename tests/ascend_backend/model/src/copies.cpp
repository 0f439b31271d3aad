#include <cstring>

#include "global_memory.h"
#include "numbers.h"

namespace ascend_model {
namespace {

constexpr const char* kName = "DataCopyPad";

void CheckCopy(const Local& local, Type type, const AscendC::DataCopyExtParams& shape) {
  RequireVectorCore(kName);
  const TPosition position = BufferOf(kName, local.buffer).position;
  if (position != TPosition::VECIN && position != TPosition::VECOUT) {
    Fault("%s: the local tensor is at %s, and must be at VECIN or VECOUT", kName, NameOf(position));
  }
  CheckRange(kName, "blockCount", shape.blockCount, 1, 4095);
  CheckRange(kName, "blockLen", shape.blockLen, 1, 2097151);
  if (shape.blockLen % SizeOf(type) != 0) {
    Fault("%s: blockLen counts bytes, and %u is no whole number of elements", kName,
          shape.blockLen);
  }
  ++core.counts.copies;
}

void Pad(uint8_t* begin, uint8_t* end, const void* value, int size) {
  if (value == nullptr) {
    std::memset(begin, kPoison, end - begin);
    return;
  }
  for (; begin < end; begin += size) {
    std::memcpy(begin, value, size);
  }
}

}  // namespace

void CopyIn(const Local& to, const Global& from, Type type, const AscendC::DataCopyExtParams& shape,
            const Padding& padding) {
  CheckCopy(to, type, shape);
  const int size = SizeOf(type);
  const int64_t left = padding.left * size;
  const int64_t right = padding.right * size;
  CheckRange(kName, "the left padding in bytes", left, 0, kBlock);
  CheckRange(kName, "the right padding in bytes", right, 0, kBlock);
  constexpr uint64_t kZero = 0;
  if (size == 8 && padding.value != nullptr && std::memcmp(padding.value, &kZero, size) != 0) {
    Fault("%s: 64-bit elements can be padded only with 0", kName);
  }
  const int64_t bytes = shape.blockLen;
  const int64_t length = CeilDiv(left + bytes + right, kBlock);
  const Blocks blocks{length, shape.blockCount, length + shape.dstStride};
  const Bursts bursts{bytes, shape.blockCount, bytes + shape.srcStride};
  Instruction instruction(kName, PIPE_MTE2);
  uint8_t* target = instruction.Write(to, blocks);
  const uint8_t* source = ReadGlobal(instruction, from, bursts);
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    uint8_t* row = target + burst * blocks.pitch * kBlock;
    std::memcpy(row + left, source + burst * bursts.pitch, bytes);
    // With no padding asked for, the last block is filled up with the burst's first element,
    // whatever isPad and paddingValue say.
    const void* value = left + right == 0 ? row : padding.value;
    Pad(row, row + left, value, size);
    Pad(row + left + bytes, row + length * kBlock, value, size);
  }
}

void CopyOut(const Global& to, const Local& from, Type type,
             const AscendC::DataCopyExtParams& shape) {
  CheckCopy(from, type, shape);
  const int64_t bytes = shape.blockLen;
  const int64_t length = CeilDiv(bytes, kBlock);
  const Blocks blocks{length, shape.blockCount, length + shape.srcStride};
  const Bursts bursts{bytes, shape.blockCount, bytes + shape.dstStride};
  Instruction instruction(kName, PIPE_MTE3);
  const uint8_t* source = instruction.Read(from, blocks);
  uint8_t* target = WriteGlobal(instruction, to, bursts);
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    std::memcpy(target + burst * bursts.pitch, source + burst * blocks.pitch * kBlock, bytes);
  }
}

// A copy within the unified buffer runs on the vector pipe, and is counted there.
void CopyWithin(const Local& to, const Local& from, const AscendC::DataCopyParams& shape) {
  Instruction instruction("DataCopy", PIPE_V);
  CheckRange(instruction.name, "blockCount", shape.blockCount, 1, 4095);
  CheckRange(instruction.name, "blockLen", shape.blockLen, 1, 65535);
  const Blocks read{shape.blockLen, shape.blockCount, shape.blockLen + shape.srcStride};
  const Blocks written{shape.blockLen, shape.blockCount, shape.blockLen + shape.dstStride};
  const uint8_t* source = instruction.Read(from, read);
  uint8_t* target = instruction.Write(to, written);
  CheckDisjoint(instruction.name, to, written, from, read);
  for (int64_t burst = 0; burst < shape.blockCount; ++burst) {
    std::memcpy(target + burst * written.pitch * kBlock, source + burst * read.pitch * kBlock,
                shape.blockLen * kBlock);
  }
  ++core.counts.vector_instructions;
  core.counts.vector_repeats += shape.blockCount * CeilDiv(shape.blockLen, 8);
}

void CopyWithin(const Local& to, const Local& from, Type type, int64_t count) {
  const int64_t bytes = count * SizeOf(type);
  if (bytes % kBlock != 0) {
    Fault("DataCopy: %ld bytes are no multiple of 32, and the rest would be dropped", bytes);
  }
  CheckRange("DataCopy", "the number of blocks", bytes / kBlock, 1, 65535);
  CopyWithin(to, from, {1, uint16_t(bytes / kBlock), 0, 0});
}

}  // namespace ascend_model
