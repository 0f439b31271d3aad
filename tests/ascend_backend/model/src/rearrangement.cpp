#include <algorithm>

#include "vector_unit.h"

namespace ascend_model {
namespace {

void Move(const VectorInstruction& instruction, Type type, const Cursor& target,
          const Cursor& source) {
  DispatchOnWidth(type, [&](auto sample) {
    using T = decltype(sample);
    Map<T, T>(instruction, target, source, source, [](T value, T, T) { return value; });
  });
}

}  // namespace

void Fill(const Operand& target, const void* scalar, const Extent& extent) {
  VectorInstruction instruction("Duplicate", extent, SizeOf(target.type));
  CheckRange(instruction.name, "the block stride", target.block_stride, 0, UINT16_MAX);
  CheckRange(instruction.name, "the repeat stride", target.repeat_stride, 0, UINT8_MAX);
  Splat splat(scalar, target.type);
  Move(instruction, target.type, instruction.Write(target), splat.cursor());
}

void MoveLanes(const Operand& target, const Operand& source, const Extent& extent) {
  VectorInstruction instruction("Copy", extent, SizeOf(target.type));
  CheckRange(instruction.name, "dstRepeatSize", target.repeat_stride, 0, 4095);
  CheckRange(instruction.name, "srcRepeatSize", source.repeat_stride, 0, 4095);
  const Cursor in = instruction.Read(source);
  const Cursor out = instruction.Write(target);
  CheckDisjoint(instruction.name, target.place, instruction.BlocksOf(target), source.place,
                instruction.BlocksOf(source));
  Move(instruction, target.type, out, in);
}

void SpreadOverBlocks(const Operand& target, const Local& source, int64_t repeats) {
  const int size = SizeOf(target.type);
  VectorInstruction instruction("Brcb", Masked(kRepeatBytes / size, repeats), size);
  const Blocks read = BlocksAt(source, repeats * kSteps * size);
  const uint8_t* in = instruction.Read(source, read);
  const Cursor out = instruction.Write(target);
  CheckDisjoint(instruction.name, target.place, instruction.BlocksOf(target), source, read);
  DispatchOnWidth(target.type, [&](auto sample) {
    using T = decltype(sample);
    const T* values = reinterpret_cast<const T*>(in);
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      for (int step = 0; step < kSteps; ++step) {
        std::fill_n(out.At<T>(repeat, step), kBlock / sizeof(T), *values++);
      }
    }
  });
}

void GatherLanes(const Operand& target, const Local& source, const Local& offsets, int64_t base,
                 int64_t count) {
  const int size = SizeOf(target.type);
  VectorInstruction instruction("Gather", Counted(count), size);
  // The vendor's count form keeps the number of whole repeats in a byte.
  CheckRange(instruction.name, "the count", count, 1, (kMostRepeats + 1) * instruction.lanes - 1);
  const Blocks of_offsets = BlocksAt(offsets, count * sizeof(uint32_t));
  const auto* distances = reinterpret_cast<const uint32_t*>(instruction.Read(offsets, of_offsets));
  uint32_t nearest = UINT32_MAX;
  uint32_t farthest = 0;
  uint32_t any_bits = base;
  for (int64_t lane = 0; lane < count; ++lane) {
    nearest = std::min(nearest, distances[lane]);
    farthest = std::max(farthest, distances[lane]);
    any_bits |= distances[lane];
  }
  if (any_bits % size != 0) {
    Fault("Gather: offsets count bytes, and one is no multiple of the element's %d", size);
  }
  // Everything from the nearest element to the farthest counts as read.
  instruction.Read(source, {0});
  const Local start{source.buffer, source.offset + base + nearest, source.end};
  const Blocks read = BlocksAt(start, int64_t{farthest} - nearest + size);
  const uint8_t* in = instruction.Read(start, read, size);
  const Blocks written = instruction.BlocksOf(target);
  uint8_t* out = instruction.Write(target.place, written);
  CheckDisjoint(instruction.name, target.place, written, start, read);
  if (size != sizeof(uint32_t) || target.place.offset != offsets.offset) {
    CheckDisjoint(instruction.name, target.place, written, offsets, of_offsets);
  }
  DispatchOnWidth(target.type, [=](auto sample) {
    using T = decltype(sample);
    for (int64_t lane = 0; lane < count; ++lane) {
      reinterpret_cast<T*>(out)[lane] =
          *reinterpret_cast<const T*>(in + (distances[lane] - nearest));
    }
  });
}

int64_t Compact(const Local& target, const Operand& source, int pattern, int64_t elements,
                int64_t repeats) {
  Instruction instruction("GatherMask", PIPE_V);
  CheckRange(instruction.name, "the pattern", pattern, 1, 7);
  CheckRange(instruction.name, "the mask", elements, 1, UINT32_MAX);
  CheckRange(instruction.name, "repeatTimes", repeats, 1, UINT16_MAX);
  // Patterns 1 and 2 keep one element in two, 3 to 6 one in four, and 7 keeps all.
  const int period = pattern == 7 ? 1 : pattern <= 2 ? 2 : 4;
  const int phase = pattern == 7 ? 0 : pattern <= 2 ? pattern - 1 : pattern - 3;
  const int size = SizeOf(source.type);
  const int64_t kept = repeats * CeilDiv(elements - phase, period);
  const Blocks read{1, CeilDiv(elements * size, kBlock), source.block_stride, repeats,
                    source.repeat_stride};
  const Blocks written = BlocksAt(target, kept * size);
  const uint8_t* in = instruction.Read(source.place, read);
  uint8_t* out = instruction.Write(target, written);
  CheckDisjoint(instruction.name, target, written, source.place, read);
  DispatchOnWidth(source.type, [=](auto sample) {
    using T = decltype(sample);
    constexpr uint64_t kLanes = kBlock / sizeof(T);
    T* next = reinterpret_cast<T*>(out);
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      const T* row = reinterpret_cast<const T*>(in + repeat * read.outer_pitch * kBlock);
      for (int64_t lane = phase; lane < elements; lane += period) {
        *next++ = row[lane / kLanes * read.pitch * kLanes + lane % kLanes];
      }
    }
  });
  ++core.counts.vector_instructions;
  core.counts.vector_repeats += repeats * CeilDiv(elements * size, kRepeatBytes);
  return kept;
}

// This is no instruction of the hardware. The scalar pipe writes the first block, by way of float,
// and then one Adds follows for each further block of the first repeat and for each further repeat.
void Enumerate(const Operand& target, const void* first, int64_t count) {
  constexpr const char* kName = "CreateVecIndex";
  RequireVectorCore(kName);
  CheckRange(kName, "the count", count, 1, INT32_MAX);
  uint8_t* out = Instruction(kName, PIPE_S).Write(target.place, {1});
  const int8_t flag = FetchEvent(HardEvent::S_V);
  Signal(HardEvent::S_V, flag);
  Await(HardEvent::S_V, flag);
  Instruction instruction(kName, PIPE_V);
  const Blocks blocks = BlocksAt(target.place, count * SizeOf(target.type));
  instruction.Write(target.place, blocks);
  Dispatch<float, Half, int16_t, int32_t>(target.type, [&](auto sample) {
    using T = decltype(sample);
    constexpr int kLanes = kBlock / sizeof(T);
    T* values = reinterpret_cast<T*>(out);
    const float start = Widen(*static_cast<const T*>(first));
    for (int64_t lane = 0; lane < count; ++lane) {
      const int back = lane < kSteps * kLanes ? kLanes : kSteps * kLanes;
      values[lane] = lane < kLanes ? Narrow<T>(start + float(lane))
                                   : Narrow<T>(Widen(values[lane - back]) + back);
    }
  });
  const int64_t additions =
      std::min<int64_t>(blocks.length, kSteps) - 1 + CeilDiv(blocks.length, kSteps) - 1;
  core.counts.vector_instructions += additions;
  core.counts.vector_repeats += additions;
}

}  // namespace ascend_model
