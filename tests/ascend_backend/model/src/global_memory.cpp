#include "global_memory.h"

#include <cstring>
#include <map>

namespace ascend_model {
namespace {

struct Write {
  uintptr_t begin;
  int64_t block;
  pipe_t pipe;
  uint32_t number;
};

// Disjoint ranges, by their ends.
std::map<uintptr_t, Write> writes;

// Checks the bounds, and joins bursts that have no gaps.
Bursts Checked(const char* name, const Global& place, const Bursts& bursts) {
  const int64_t span = bursts.bytes + (bursts.count - 1) * bursts.pitch;
  if (place.address == nullptr) {
    Fault("%s: the global tensor has no address", name);
  }
  if (span > place.bytes_left) {
    Fault("%s: out of bounds: it spans %ld bytes of a global tensor that has %ld left", name, span,
          place.bytes_left);
  }
  return bursts.pitch == bursts.bytes ? Bursts{span, 1, span} : bursts;
}

void CheckOrder(const Instruction& instruction, bool writing, const Write& earlier) {
  if (earlier.block != core.block) {
    Fault("%s %s global bytes that block %ld writes, and nothing orders two cores",
          instruction.name, writing ? "writes" : "reads", earlier.block);
  }
  if (earlier.number > finished[instruction.pipe].of[earlier.pipe]) {
    FaultUnordered(instruction.name, instruction.pipe, writing, "the same global bytes",
                   earlier.pipe, earlier.number, true);
  }
}

void Record(const Instruction& instruction, uintptr_t begin, uintptr_t end) {
  auto next = writes.upper_bound(begin);
  while (next != writes.end() && next->second.begin < end) {
    CheckOrder(instruction, true, next->second);
    if (next->second.begin < begin) {
      writes.emplace_hint(next, begin, next->second);
    }
    if (next->first > end) {
      next->second.begin = end;
    } else {
      next = writes.erase(next);
    }
  }
  writes.emplace_hint(next, end, Write{begin, core.block, instruction.pipe, instruction.number});
}

}  // namespace

const uint8_t* ReadGlobal(const Instruction& instruction, const Global& from, Bursts bursts) {
  core.counts.bytes_read += bursts.bytes * bursts.count;
  bursts = Checked(instruction.name, from, bursts);
  const uintptr_t last_end =
      uintptr_t(from.address) + (bursts.count - 1) * bursts.pitch + bursts.bytes;
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    const uintptr_t begin = uintptr_t(from.address) + burst * bursts.pitch;
    auto next = writes.upper_bound(begin);
    if (next == writes.end() || next->second.begin >= last_end) {
      break;
    }
    for (; next != writes.end() && next->second.begin < begin + bursts.bytes; ++next) {
      CheckOrder(instruction, false, next->second);
    }
  }
  return from.address;
}

uint8_t* WriteGlobal(const Instruction& instruction, const Global& to, Bursts bursts) {
  core.counts.bytes_written += bursts.bytes * bursts.count;
  bursts = Checked(instruction.name, to, bursts);
  for (int64_t burst = 0; burst < bursts.count; ++burst) {
    const uintptr_t begin = uintptr_t(to.address) + burst * bursts.pitch;
    Record(instruction, begin, begin + bursts.bytes);
  }
  return to.address;
}

void ForgetGlobalWrites() { writes.clear(); }

void ReadScalar(const Global& from, void* value, int size) {
  const Instruction instruction("GetValue", PIPE_S);
  CountScalarAccess(instruction.name);
  if (uintptr_t(from.address) % size != 0) {
    Fault("GetValue: the global address is not %d-byte aligned", size);
  }
  std::memcpy(value, ReadGlobal(instruction, from, {size, 1, size}), size);
}

}  // namespace ascend_model
