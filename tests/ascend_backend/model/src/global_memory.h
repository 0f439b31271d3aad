// Global memory is the host's. The model remembers which core wrote which bytes in this launch.
#pragma once

#include "local_memory.h"

namespace ascend_model {

// `count` runs of `bytes` bytes, with `pitch` bytes from start to start.
struct Bursts {
  int64_t bytes;
  int64_t count;
  int64_t pitch;
};

// These check and count an access, and return its first byte.
const uint8_t* ReadGlobal(const Instruction& instruction, const Global& from, Bursts bursts);
uint8_t* WriteGlobal(const Instruction& instruction, const Global& to, Bursts bursts);

void ForgetGlobalWrites();

}  // namespace ascend_model
