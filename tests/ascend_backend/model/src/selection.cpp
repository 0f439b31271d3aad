#include "vector_unit.h"

namespace ascend_model {
namespace {

using AscendC::CMPMODE;
using AscendC::SELMODE;

// Select keeps its scalar, or the address of its bits, in the last 8 KiB of the unified buffer.
constexpr int64_t kLeftBySelect = (192 - 8) * 1024;

// The bits of one step.
template <typename T>
using StepBits = std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>;

constexpr uint32_t kLaneBits[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                  256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

template <typename T, typename Holds>
[[gnu::flatten]] void Pack(int64_t repeats, uint8_t* bits, const Cursor first, const Cursor second,
                           Holds holds) {
  auto* out = reinterpret_cast<StepBits<T>*>(bits);
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    for (int step = 0; step < kSteps; ++step) {
      const T* left = first.At<T>(repeat, step);
      const T* right = second.At<T>(repeat, step);
      uint32_t packed = 0;
#pragma GCC unroll 1
      for (unsigned lane = 0; lane < kBlock / sizeof(T); ++lane) {
        packed |= kLaneBits[lane] & -uint32_t(holds(Widen(left[lane]), Widen(right[lane])));
      }
      *out++ = packed;
    }
  }
}

template <typename T>
[[gnu::flatten]] void Choose(const VectorInstruction& instruction, const Cursor target,
                             const uint8_t* bits, const Cursor first, const Cursor second) {
  ForEachStep<kBlock / sizeof(T)>(instruction, [&](int64_t repeat, int step, auto active) {
    const uint32_t packed = reinterpret_cast<const StepBits<T>*>(bits)[repeat * kSteps + step];
    T* out = target.At<T>(repeat, step);
    const T* left = first.At<T>(repeat, step);
    const T* right = second.At<T>(repeat, step);
    const int lanes = active;
#pragma GCC ivdep
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; ++lane) {
      const T if_set = left[lane];
      const T if_clear = right[lane];
      out[lane] = (packed & kLaneBits[lane]) != 0 ? if_set : if_clear;
    }
  });
}

Blocks BlocksOfBits(const VectorInstruction& instruction) {
  return {CeilDiv(instruction.repeats * instruction.lanes, 8 * kBlock)};
}

}  // namespace

void CompareLanes(const Local& bits, const Operand& first, const Alternative& second, CMPMODE mode,
                  const Extent& extent) {
  const char* name = second.scalar == nullptr ? "Compare" : "CompareScalar";
  VectorInstruction instruction(name, extent, SizeOf(first.type));
  if (extent.elements % instruction.lanes != 0) {
    Fault("%s: %ld elements are no multiple of 256 bytes", name, extent.elements);
  }
  if (first.type == Type::kInt32 && mode != CMPMODE::EQ) {
    Fault("%s: Atlas A2 compares int32_t only with EQ", name);
  }
  Splat splat(second.scalar, first.type);
  const Cursor left = instruction.Read(first);
  const Cursor right = second.scalar == nullptr ? instruction.Read(second.tensor) : splat.cursor();
  const Blocks written = BlocksOfBits(instruction);
  uint8_t* out = instruction.Write(bits, written);
  CheckDisjoint(name, bits, written, first.place, instruction.BlocksOf(first));
  CheckDisjoint(name, bits, written, second.tensor.place, instruction.BlocksOf(second.tensor));
  Dispatch<float, Half, int32_t>(first.type, [&](auto sample) {
    const auto pack = [&](auto holds) {
      Pack<decltype(sample)>(instruction.repeats, out, left, right, holds);
    };
    switch (mode) {
      case CMPMODE::LT:
        return pack([](auto x, auto y) { return x < y; });
      case CMPMODE::GT:
        return pack([](auto x, auto y) { return x > y; });
      case CMPMODE::EQ:
        return pack([](auto x, auto y) { return x == y; });
      case CMPMODE::LE:
        return pack([](auto x, auto y) { return x <= y; });
      case CMPMODE::GE:
        return pack([](auto x, auto y) { return x >= y; });
      case CMPMODE::NE:
        return pack([](auto x, auto y) { return x != y; });
    }
  });
}

void SelectLanes(const Operand& target, const Local& bits, const Operand& first,
                 const Alternative& second, SELMODE mode, const Extent& extent) {
  VectorInstruction instruction("Select", extent, SizeOf(target.type));
  if ((mode == SELMODE::VSEL_TENSOR_SCALAR_MODE) != (second.scalar != nullptr)) {
    Fault("Select: the mode does not match whether src1 is a tensor or a scalar");
  }
  if (BytesInUse(Memory::kUnified) > kLeftBySelect) {
    Fault("Select needs the last 8 KiB of the unified buffer, and the buffers total %ld bytes",
          BytesInUse(Memory::kUnified));
  }
  Splat splat(second.scalar, target.type);
  const uint8_t* choices = instruction.Read(bits, BlocksOfBits(instruction));
  const Cursor left = instruction.Read(first);
  const Cursor right = second.scalar == nullptr ? instruction.Read(second.tensor) : splat.cursor();
  const Cursor out = instruction.Write(target);
  instruction.CheckOverlap(target, first);
  instruction.CheckOverlap(target, second.tensor);
  CheckDisjoint("Select", target.place, instruction.BlocksOf(target), bits,
                BlocksOfBits(instruction));
  DispatchOnWidth(target.type, [&](auto sample) {
    Choose<decltype(sample)>(instruction, out, choices, left, right);
  });
}

}  // namespace ascend_model
