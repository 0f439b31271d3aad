#include "vector_unit.h"

#include <algorithm>
#include <bitset>

namespace ascend_model {
namespace {

int64_t CheckedRepeats(const char* name, const Extent& extent, int64_t lanes) {
  if (extent.counted) {
    CheckRange(name, "the count", extent.elements, 1, INT32_MAX);
    return (extent.elements + lanes - 1) >> __builtin_ctzll(lanes);
  }
  CheckRange(name, "the mask", extent.elements, 1, lanes);
  CheckRange(name, "the number of repeats", extent.repeats, 0, kMostRepeats);
  return extent.repeats;
}

}  // namespace

Splat::Splat(const void* scalar, Type type) {
  if (scalar != nullptr) {
    DispatchOnWidth(type, [&](auto sample) {
      using T = decltype(sample);
      std::fill_n(reinterpret_cast<T*>(bytes_), kBlock / sizeof(T), *static_cast<const T*>(scalar));
    });
  }
}

VectorInstruction::VectorInstruction(const char* name, const Extent& extent, int widest)
    : Instruction(name, PIPE_V),
      extent(extent),
      lanes(kRepeatBytes >> __builtin_ctz(widest)),
      repeats(CheckedRepeats(name, extent, lanes)),
      mask_(extent.counted ? lanes : extent.elements),
      last_mask_(extent.counted ? extent.elements - (repeats - 1) * lanes : extent.elements) {
  ++core.counts.vector_instructions;
  core.counts.vector_repeats += repeats;
}

int64_t VectorInstruction::RepeatStride(const Operand& operand) const {
  return extent.counted ? lanes * SizeOf(operand.type) / kBlock : operand.repeat_stride;
}

Blocks VectorInstruction::BlocksOf(const Operand& operand) const {
  const int64_t blocks = CeilDiv(extent.elements * SizeOf(operand.type), kBlock);
  if (extent.counted) {
    return {blocks};
  }
  if (repeats == 0) {
    return {0};
  }
  return {1, blocks, operand.block_stride, repeats, operand.repeat_stride};
}

Cursor VectorInstruction::CursorOf(const Operand& operand, const uint8_t* first) const {
  Cursor cursor;
  cursor.first = const_cast<uint8_t*>(first);
  cursor.pitch = RepeatStride(operand) * kBlock;
  const uint64_t step_bytes = lanes / kSteps * SizeOf(operand.type);
  const uint64_t block_pitch = operand.block_stride * kBlock;
#pragma GCC unroll 8
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t dense = step * step_bytes;
    cursor.steps[step] = dense / kBlock * block_pitch + dense % kBlock;
  }
  return cursor;
}

[[gnu::flatten]] Cursor VectorInstruction::Read(const Operand& operand) {
  return CursorOf(operand, Read(operand.place, BlocksOf(operand)));
}

[[gnu::flatten]] Cursor VectorInstruction::Write(const Operand& operand) {
  return CursorOf(operand, Write(operand.place, BlocksOf(operand)));
}

void VectorInstruction::CheckOverlap(const Operand& target, const Operand& source,
                                     bool accumulates) const {
  if (target.place.buffer != source.place.buffer) {
    return;
  }
  const int64_t to = target.place.offset / kBlock;
  const int64_t from = source.place.offset / kBlock;
  if (to + BlocksOf(target).Span() <= from || from + BlocksOf(source).Span() <= to) {
    return;
  }
  const int target_size = SizeOf(target.type);
  const int source_size = SizeOf(source.type);
  const int64_t target_pitch = RepeatStride(target);
  const int64_t source_pitch = RepeatStride(source);
  const int64_t last_block = CeilDiv(mask_ * target_size, kBlock) - 1;
  const bool alike =
      target_size == source_size && (last_block == 0 || target.block_stride == source.block_stride);
  if (alike && to == from && target_pitch == source_pitch &&
      target_pitch > last_block * target.block_stride) {
    return;
  }
  std::bitset<192 * 1024 / kBlock> written;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    const int64_t target_start = to + repeat * target_pitch;
    const int64_t source_start = from + repeat * source_pitch;
    const int64_t target_blocks = CeilDiv(LanesOf(repeat) * target_size, kBlock);
    const int64_t source_blocks = CeilDiv(LanesOf(repeat) * source_size, kBlock);
    const auto reads_written = [&] {
      bool found = false;
      for (int64_t block = 0; block < source_blocks; ++block) {
        found |= written[source_start + block * source.block_stride];
      }
      return found;
    };
    if (accumulates) {
      written.reset();
    } else if (reads_written()) {
      Fault("%s: the operands overlap so that repeat %ld reads what an earlier repeat wrote", name,
            repeat);
    }
    for (int64_t block = 0; block < target_blocks; ++block) {
      written[target_start + block * target.block_stride] = true;
    }
    if (!(alike && target_start == source_start) && reads_written()) {
      Fault("%s: the target and a source overlap in part, within repeat %ld", name, repeat);
    }
  }
}

}  // namespace ascend_model
