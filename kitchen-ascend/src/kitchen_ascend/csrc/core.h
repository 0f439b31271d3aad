// A vector core's 192 KiB buffer, laid out once for all kernels:
//
//    32 KiB  a queue in and a queue out, with two tiles each, so that copies overlap arithmetic
//   136 KiB  17 registers of one tile
//    16 KiB  15 registers of an eighth of that, and the numbers from 0 to 255
//     8 KiB  left free, as `Select` requires
//
// Only vector instructions touch the registers. So the queues do all synchronising with the copy
// engines, and a barrier after each instruction does the rest.
#pragma once

#include "prelude.h"

namespace kitchen::npu {

// In fp32 elements: a tile, a small register, what an instruction takes at a time, and 32 bytes.
constexpr int kTile = 2048;
constexpr int kSmall = 256;
constexpr int kRepeat = 64;
constexpr int kBlock = 8;
constexpr int kBlockBytes = 32;
constexpr int kTileBytes = kTile * sizeof(float);

KITCHEN_INLINE void finish_instruction() { ac::PipeBarrier<PIPE_V>(); }

class Core {
  static constexpr int kSmallRegisters = 15, kRegisters = 32;
  static constexpr int kFloats =
      (1 + kSmallRegisters) * kSmall + (kRegisters - kSmallRegisters) * kTile;

  ac::TPipe pipe_;
  ac::TBuf<ac::TPosition::VECCALC> buffer_;
  ac::LocalTensor<float> memory_;
  uint64_t free_ = (uint64_t{1} << kRegisters) - 1;
  uint8_t uses_[kRegisters];

  template <ac::HardEvent Event>
  KITCHEN_INLINE void synchronise() {
    const auto event = static_cast<event_t>(pipe_.FetchEventID(Event));
    ac::SetFlag<Event>(event);
    ac::WaitFlag<Event>(event);
  }

 public:
  ac::TQue<ac::TPosition::VECIN, 1> incoming;
  ac::TQue<ac::TPosition::VECOUT, 1> outgoing;

  KITCHEN_INLINE Core() {
    pipe_.InitBuffer(incoming, 2, kTileBytes);
    pipe_.InitBuffer(outgoing, 2, kTileBytes);
    pipe_.InitBuffer(buffer_, kFloats * sizeof(float));
    memory_ = buffer_.Get<float>();
    ac::CreateVecIndex(counting(), int32_t{0}, kSmall);
    finish_instruction();
  }

  KITCHEN_INLINE ac::LocalTensor<int32_t> counting() const {
    return memory_.ReinterpretCast<int32_t>();
  }

  // Returns the slot of a free register for so many floats, a small one if that will do.
  KITCHEN_INLINE int take(int floats) {
    const uint64_t able = floats <= kSmall ? free_ : free_ >> kSmallRegisters << kSmallRegisters;
    require(able != 0 && floats <= kTile);
    const int slot = static_cast<int>(ac::ScalarGetSFFValue<1>(able));
    free_ ^= uint64_t{1} << slot;
    uses_[slot] = 1;
    return slot;
  }

  KITCHEN_INLINE void share(int slot) { ++uses_[slot]; }
  KITCHEN_INLINE bool is_shared(int slot) const { return uses_[slot] > 1; }

  KITCHEN_INLINE void release(int slot) {
    if (--uses_[slot] == 0) {
      free_ |= uint64_t{1} << slot;
    }
  }

  KITCHEN_INLINE ac::LocalTensor<float> memory(int slot) const {
    const int small = smaller(slot, int{kSmallRegisters});
    return memory_[(1 + small) * kSmall + (slot - small) * kTile];
  }

  // Hands a result to the scalar unit. It waits for the vector unit, so kernels do it rarely.
  template <class T>
  KITCHEN_INLINE T read(const ac::LocalTensor<T>& result) {
    synchronise<ac::HardEvent::V_S>();
    const T value = result.GetValue(0);
    synchronise<ac::HardEvent::S_V>();
    return value;
  }
};

// Rows of `pitch` elements each, side by side in a register.
struct Shape {
  int rows, pitch;

  KITCHEN_INLINE int count() const { return rows * pitch; }
};

// A counted reference to a register, which is free again when the last one goes.
class Register {
  int slot_ = 0;

 public:
  Core* core = nullptr;
  Shape shape{0, 0};

  KITCHEN_INLINE Register() {}
  KITCHEN_INLINE Register(Core& owner, Shape layout, int floats)
      : slot_(owner.take(floats)), core(&owner), shape(layout) {}

  KITCHEN_INLINE Register(const Register& other)
      : slot_(other.slot_), core(other.core), shape(other.shape) {
    if (core) {
      core->share(slot_);
    }
  }

  KITCHEN_INLINE Register(Register&& other)
      : slot_(other.slot_), core(other.core), shape(other.shape) {
    other.core = nullptr;
  }

  KITCHEN_INLINE void operator=(Register other) {
    release();
    slot_ = other.slot_;
    core = other.core;
    shape = other.shape;
    other.core = nullptr;
  }

  KITCHEN_INLINE ~Register() { release(); }

  KITCHEN_INLINE void release() {
    if (core) {
      core->release(slot_);
    }
    core = nullptr;
  }

  KITCHEN_INLINE bool is_only_user() const { return core && !core->is_shared(slot_); }

  template <class T = float>
  KITCHEN_INLINE ac::LocalTensor<T> local() const {
    return core->memory(slot_).template ReinterpretCast<T>();
  }
};

}  // namespace kitchen::npu
