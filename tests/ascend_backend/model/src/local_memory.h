// The memories of a core, the buffers cut from them, and who last touched each 32-byte block.
#pragma once

#include "pipes.h"

namespace ascend_model {

constexpr int64_t kBlock = 32;
constexpr int kMostBuffers = 64;
// What undefined bytes hold: a NaN in every floating type, and -1 in every signed one.
constexpr int kPoison = 0xff;

enum class Memory { kUnified, kL1, kL0A, kL0B, kL0C };

struct Buffer {
  TPosition position;
  Memory memory;
  int64_t start;  // In the one array that holds all the memories.
  int64_t bytes;
  bool usable;  // False while it lies free in its queue.
  // The latest accesses to any of its blocks. Mostly these show at once that there is no hazard.
  Clock read;
  Clock written;
};

const char* NameOf(TPosition position);
Buffer& BufferOf(const char* name, int64_t number);
// Counts from 0 among the buffers of the current TPipe.
int IndexOfBuffer(const char* name, int64_t number);
int64_t BytesInUse(Memory memory);
void DropBuffers();
void ForgetLocalAccesses();

// Runs of `length` blocks, repeated along two axes. It starts at the block that holds the place.
struct Blocks {
  int64_t length;
  int64_t count = 1;
  int64_t pitch = 0;
  int64_t outer_count = 1;
  int64_t outer_pitch = 0;

  int64_t Span() const { return length + (count - 1) * pitch + (outer_count - 1) * outer_pitch; }
};

// The blocks that hold `bytes` bytes from a place on.
inline Blocks BlocksAt(const Local& place, int64_t bytes) {
  return {CeilDiv(place.offset % kBlock + bytes, kBlock)};
}

// One instruction's use of local memory. Each access is checked for its memory, alignment, bounds
// and hazards. They are recorded only at the end, so that they do not conflict with one another.
class Instruction {
 public:
  Instruction(const char* name, pipe_t pipe, Memory memory = Memory::kUnified)
      : name(name), pipe(pipe), number(Issue(pipe, name)), memory_(memory) {}
  Instruction(const Instruction&) = delete;
  ~Instruction();

  // Later accesses are to this memory.
  Instruction& In(Memory memory) {
    memory_ = memory;
    return *this;
  }

  const uint8_t* Read(const Local& place, const Blocks& blocks, int64_t alignment = kBlock) {
    return Use(place, blocks, alignment, false);
  }

  uint8_t* Write(const Local& place, const Blocks& blocks, int64_t alignment = kBlock) {
    return Use(place, blocks, alignment, true);
  }

  const char* const name;
  const pipe_t pipe;
  const uint32_t number;

 private:
  struct Access {
    Buffer* buffer;
    int64_t first;
    Blocks blocks;
    bool writes;
  };

  uint8_t* Use(const Local& place, const Blocks& blocks, int64_t alignment, bool writes);
  void CheckOrder(const Access& access, bool against_writes) const;

  Memory memory_;
  int used_ = 0;
  // A union, so that the slots are not initialised for every instruction.
  union {
    Access accesses_[4];
  };
};

// Fails if the two sets of blocks have one in common.
void CheckDisjoint(const char* name, const Local& target, const Blocks& written,
                   const Local& source, const Blocks& read);

void CountScalarAccess(const char* name);

}  // namespace ascend_model
