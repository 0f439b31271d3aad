// What all vector instructions share: their limits, their addressing, and the loop over lanes.
#pragma once

#include "local_memory.h"
#include "numbers.h"

namespace ascend_model {

constexpr int64_t kRepeatBytes = 256;
constexpr int kSteps = 8;  // In a repeat, each the size of one block of the widest operand.
constexpr int64_t kMostRepeats = 255;

// Finds each step of an operand.
struct Cursor {
  uint8_t* first;
  int64_t pitch;
  int64_t steps[kSteps];

  template <typename T>
  T* At(int64_t repeat, int step) const {
    return reinterpret_cast<T*>(first + repeat * pitch + steps[step]);
  }
};

// A scalar operand, as one block that every step reads.
class Splat {
 public:
  Splat(const void* scalar, Type type);
  Cursor cursor() { return {bytes_, 0, {}}; }

 private:
  alignas(kBlock) uint8_t bytes_[kBlock] = {};
};

class VectorInstruction : public Instruction {
 public:
  // `widest` is the size of the widest element among the operands.
  VectorInstruction(const char* name, const Extent& extent, int widest);

  using Instruction::Read;
  using Instruction::Write;
  Cursor Read(const Operand& operand);
  Cursor Write(const Operand& operand);
  Blocks BlocksOf(const Operand& operand) const;

  // Within a repeat the two must be the same blocks or have none in common, and no repeat may
  // read what an earlier one wrote, unless the instruction `accumulates`.
  void CheckOverlap(const Operand& target, const Operand& source, bool accumulates = false) const;

  int64_t LanesOf(int64_t repeat) const { return repeat + 1 < repeats ? mask_ : last_mask_; }

  const Extent extent;
  const int64_t lanes;  // Of a whole repeat.
  const int64_t repeats;

 private:
  Cursor CursorOf(const Operand& operand, const uint8_t* first) const;
  int64_t RepeatStride(const Operand& operand) const;

  const int64_t mask_;
  const int64_t last_mask_;
};

// Calls `visit(repeat, step, lanes)` for each step that has any. For whole steps `lanes` is a
// constant, so that a loop over them becomes a few of the host's vector instructions.
template <int kLanes, typename Visit>
[[gnu::always_inline]] inline void ForEachStep(const VectorInstruction& instruction, Visit visit) {
  const int64_t repeats = instruction.repeats;
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    const int lanes = instruction.LanesOf(repeat);
    const int whole = lanes / kLanes;
    for (int step = 0; step < whole; ++step) {
      visit(repeat, step, std::integral_constant<int, kLanes>());
    }
    if (lanes % kLanes != 0) {
      visit(repeat, whole, lanes % kLanes);
    }
  }
}

// target = formula(first, second, target), in each active lane.
template <typename Out, typename In, typename Formula>
[[gnu::flatten]] void Map(const VectorInstruction& instruction, const Cursor& target,
                          const Cursor& first, const Cursor& second, Formula formula) {
  constexpr int kLanes = kBlock / (sizeof(Out) > sizeof(In) ? sizeof(Out) : sizeof(In));
  const auto apply = [=](Out* out, const In* left, const In* right, int lanes) {
  // CheckOverlap has ruled out any overlap but that of a lane with itself.
#pragma GCC ivdep
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; ++lane) {
      out[lane] = formula(left[lane], right[lane], out[lane]);
    }
  };
  if (instruction.extent.counted) {
    // Tensors are dense here, and a scalar stays where it is.
    const int64_t count = instruction.extent.elements;
    const int64_t first_step = first.steps[1] / sizeof(In);
    const int64_t second_step = second.steps[1] / sizeof(In);
    Out* out = target.At<Out>(0, 0);
    const In* left = first.At<In>(0, 0);
    const In* right = second.At<In>(0, 0);
    for (int64_t steps = count / kLanes; steps > 0; --steps) {
      apply(out, left, right, kLanes);
      out += kLanes;
      left += first_step;
      right += second_step;
    }
    apply(out, left, right, count % kLanes);
    return;
  }
  ForEachStep<kLanes>(instruction, [=](int64_t repeat, int step, auto lanes) {
    apply(target.At<Out>(repeat, step), first.At<In>(repeat, step), second.At<In>(repeat, step),
          lanes);
  });
}

}  // namespace ascend_model
