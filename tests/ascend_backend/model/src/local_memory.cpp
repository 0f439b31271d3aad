#include "local_memory.h"

#include <algorithm>
#include <bitset>
#include <cstdio>
#include <cstring>

namespace ascend_model {
namespace {

constexpr int64_t kKiB = 1024;
constexpr int64_t kLongestScalarStreak = 64;

struct Region {
  const char* name;
  int64_t start;
  int64_t bytes;
};

// The vendor's framework keeps the last 128 bytes of L1 for itself.
constexpr Region kRegions[] = {
    {"the unified buffer", 0, 192 * kKiB}, {"L1", 192 * kKiB, 512 * kKiB - 128},
    {"L0A", 704 * kKiB, 64 * kKiB},        {"L0B", 768 * kKiB, 64 * kKiB},
    {"L0C", 832 * kKiB, 128 * kKiB},
};
constexpr int64_t kAllBytes = 960 * kKiB;

alignas(64) uint8_t storage[kAllBytes];
// By whether it wrote, pipe and block: the number of the last such instruction.
uint32_t marks[2][kPipes][kAllBytes / kBlock];

int64_t in_use[std::size(kRegions)];
Buffer buffers[kMostBuffers];
int64_t first_number = 1;
int buffer_count = 0;

Memory MemoryOf(TPosition position) {
  switch (position) {
    case TPosition::A1:
    case TPosition::B1:
      return Memory::kL1;
    case TPosition::A2:
      return Memory::kL0A;
    case TPosition::B2:
      return Memory::kL0B;
    case TPosition::CO1:
      return Memory::kL0C;
    default:
      return Memory::kUnified;
  }
}

// Joins runs that touch, which leaves a single run for dense and for broadcast operands.
Blocks Joined(Blocks blocks) {
#pragma GCC unroll 2
  for (int axis = 0; axis < 2; ++axis) {
    if (blocks.count == 1 || blocks.pitch <= blocks.length) {
      const int64_t length = blocks.length + (blocks.count - 1) * blocks.pitch;
      blocks = {length, blocks.outer_count, blocks.outer_pitch};
    }
  }
  return blocks;
}

template <typename Visit>
void ForEachRun(int64_t first, const Blocks blocks, Visit visit) {
  if (blocks.count * blocks.outer_count == 1) {
    return visit(first, blocks.length);
  }
  for (int64_t outer = 0; outer < blocks.outer_count; ++outer) {
    for (int64_t inner = 0; inner < blocks.count; ++inner) {
      visit(first + outer * blocks.outer_pitch + inner * blocks.pitch, blocks.length);
    }
  }
}

bool AnyLater(const Clock& accesses, const Clock& known) {
  uint32_t later = 0;
  for (int pipe = 0; pipe < kPipes; ++pipe) {
    later |= accesses.of[pipe] > known.of[pipe];
  }
  return later != 0;
}

}  // namespace

const char* NameOf(TPosition position) {
  constexpr const char* kNames[] = {"GM",  "A1",  "A2",    "B1",     "B2",
                                    "CO1", "CO2", "VECIN", "VECOUT", "VECCALC"};
  return kNames[int(position)];
}

int IndexOfBuffer(const char* name, int64_t number) {
  if (number < first_number || number >= first_number + buffer_count) {
    Fault("%s: a tensor or queue has no memory from InitBuffer, or has outlived its TPipe", name);
  }
  return number - first_number;
}

Buffer& BufferOf(const char* name, int64_t number) { return buffers[IndexOfBuffer(name, number)]; }

int64_t BytesInUse(Memory memory) { return in_use[int(memory)]; }

Local NewBuffer(TPosition position, int64_t bytes) {
  const Memory memory = MemoryOf(position);
  const Region& region = kRegions[int(memory)];
  if (memory == Memory::kUnified) {
    RequireVectorCore("InitBuffer in the unified buffer");
  } else {
    RequireCubeCore("InitBuffer in L1 or L0");
  }
  if (bytes == 0) {
    Fault("InitBuffer: a buffer cannot be empty");
  }
  if (buffer_count == kMostBuffers) {
    Fault("InitBuffer: a kernel has at most %d buffers", kMostBuffers);
  }
  bytes = CeilDiv(bytes, kBlock) * kBlock;
  const int64_t start = region.start + in_use[int(memory)];
  in_use[int(memory)] += bytes;
  if (in_use[int(memory)] > region.bytes) {
    Fault("InitBuffer: the buffers total %ld bytes, and %s holds %ld", in_use[int(memory)],
          region.name, region.bytes);
  }
  std::memset(storage + start, kPoison, bytes);
  buffers[buffer_count] = {position, memory, start, bytes, true, {}, {}};
  return {first_number + buffer_count++, 0, bytes};
}

Local PrefixOf(const Local& buffer, int64_t bytes) {
  CheckRange("TBuf::Get", "the length in bytes", bytes, 1, BufferOf("Get", buffer.buffer).bytes);
  return {buffer.buffer, 0, CeilDiv(bytes, kBlock) * kBlock};
}

void DropBuffers() {
  first_number += buffer_count;
  buffer_count = 0;
  std::memset(in_use, 0, sizeof(in_use));
}

void ForgetLocalAccesses() { std::memset(marks, 0, sizeof(marks)); }

uint8_t* Instruction::Use(const Local& place, const Blocks& blocks, int64_t alignment,
                          bool writes) {
  Buffer& buffer = BufferOf(name, place.buffer);
  const char* role = writes ? "target" : "source";
  const int64_t address = buffer.start + place.offset;
  if (buffer.memory != memory_) {
    Fault("%s: the %s is at %s, and must be in %s", name, role, NameOf(buffer.position),
          kRegions[int(memory_)].name);
  }
  if (!buffer.usable) {
    Fault("%s: the %s is used after FreeTensor", name, role);
  }
  if ((address & (alignment - 1)) != 0) {
    Fault("%s: the %s, at byte %ld of its buffer, is not %ld-byte aligned", name, role,
          place.offset, alignment);
  }
  const int64_t end = (place.offset / kBlock + blocks.Span()) * kBlock;
  if (end > place.end) {
    Fault("%s: the %s is out of bounds: it reaches byte %ld of a %s buffer of %ld", name, role, end,
          NameOf(buffer.position), place.end);
  }
  Access& access = accesses_[used_++];
  access = {&buffer, address / kBlock, Joined(blocks), writes};
  if (AnyLater(buffer.written, finished[pipe])) {
    CheckOrder(access, true);
  }
  if (writes && AnyLater(buffer.read, finished[pipe])) {
    CheckOrder(access, false);
  }
  return storage + address;
}

void Instruction::CheckOrder(const Access& access, bool against_writes) const {
  const Buffer& buffer = *access.buffer;
  for (int other = 0; other < kPipes; ++other) {
    const uint32_t known = finished[pipe].of[other];
    if ((against_writes ? buffer.written : buffer.read).of[other] <= known) {
      continue;
    }
    const uint32_t* numbers = marks[against_writes][other];
    uint32_t latest = 0;
    ForEachRun(access.first, access.blocks, [&](int64_t first, int64_t length) {
      for (int64_t block = first; block < first + length; ++block) {
        latest = std::max(latest, numbers[block]);
      }
    });
    if (latest > known) {
      char what[64];
      std::snprintf(what, sizeof(what), "the same block of buffer %d (%s)", int(&buffer - buffers),
                    NameOf(buffer.position));
      FaultUnordered(name, pipe, access.writes, what, pipe_t(other), latest, against_writes);
    }
  }
}

Instruction::~Instruction() {
  const uint32_t mark = number;
  for (int index = 0; index < used_; ++index) {
    const Access& access = accesses_[index];
    (access.writes ? access.buffer->written : access.buffer->read).of[pipe] = mark;
    uint32_t* numbers = marks[access.writes][pipe];
    ForEachRun(access.first, access.blocks,
               [=](int64_t first, int64_t length) { std::fill_n(numbers + first, length, mark); });
  }
}

void CheckDisjoint(const char* name, const Local& target, const Blocks& written,
                   const Local& source, const Blocks& read) {
  const int64_t to = target.offset / kBlock;
  const int64_t from = source.offset / kBlock;
  if (target.buffer != source.buffer || to + written.Span() <= from || from + read.Span() <= to) {
    return;
  }
  std::bitset<kRegions[0].bytes / kBlock> taken;
  ForEachRun(to, written, [&](int64_t first, int64_t length) {
    for (int64_t block = first; block < first + length; ++block) {
      taken[block] = true;
    }
  });
  ForEachRun(from, read, [&](int64_t first, int64_t length) {
    for (int64_t block = first; block < first + length; ++block) {
      if (taken[block]) {
        Fault("%s: the target may not overlap a source", name);
      }
    }
  });
}

void CountScalarAccess(const char* name) {
  ++core.counts.scalar_accesses;
  if (++core.scalar_streak > kLongestScalarStreak) {
    Fault("%s: more than %ld scalar accesses in a row; use vector instructions", name,
          kLongestScalarStreak);
  }
}

void ReadScalar(const Local& from, void* value, int size) {
  Instruction instruction("GetValue", PIPE_S);
  CountScalarAccess(instruction.name);
  std::memcpy(value, instruction.Read(from, {1}, size), size);
}

void WriteScalar(const Local& to, const void* value, int size) {
  Instruction instruction("SetValue", PIPE_S);
  CountScalarAccess(instruction.name);
  std::memcpy(instruction.Write(to, {1}, size), value, size);
}

}  // namespace ascend_model
