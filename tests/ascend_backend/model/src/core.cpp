#include "core.h"

#include <csetjmp>
#include <cstdarg>
#include <cstdio>

#include "global_memory.h"
#include "pipes.h"
#include "queues.h"

namespace ascend_model {

Core core;

namespace {

// A fault jumps out of the kernel, as a trap stops a core. An exception would end the process
// whenever the faulty call stands in one of the kernel's destructors.
std::jmp_buf abandon;
char message[512];

// One scalar access for each row or tile is ordinary. Many for each instruction are an inner loop.
constexpr int64_t kScalarAllowance = 64;
constexpr int64_t kScalarsPerInstruction = 8;

void CheckScalarShare(const Counts& before) {
  const Counts& now = core.counts;
  const int64_t scalars = now.scalar_accesses - before.scalar_accesses;
  const int64_t others = (now.vector_instructions - before.vector_instructions) +
                         (now.copies - before.copies) +
                         (now.cube_instructions - before.cube_instructions);
  if (scalars > kScalarAllowance + kScalarsPerInstruction * others) {
    Fault("%ld scalar accesses for only %ld vector, cube and copy instructions", scalars, others);
  }
}

[[gnu::noinline]] void RunBlocks(void (*kernel)(const void*), const void* parameters,
                                 bool reverse) {
  for (int64_t turn = 0; turn < core.blocks; ++turn) {
    const Counts before = core.counts;
    core.block = reverse ? core.blocks - 1 - turn : turn;
    core.scalar_streak = 0;
    ResetPipes();
    ResetQueues();
    kernel(parameters);
    CheckQueuesAreIdle();
    CheckFlagsAreClear();
    CheckScalarShare(before);
  }
}

}  // namespace

void Fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int prefix = std::snprintf(message, sizeof(message), "block %ld: ", core.block);
  std::vsnprintf(message + prefix, sizeof(message) - prefix, format, arguments);
  va_end(arguments);
  std::longjmp(abandon, 1);
}

// Returns the message of the fault, or null if there was none.
extern "C" const char* ascend_model_launch(void (*kernel)(const void*), const void* parameters,
                                           int64_t blocks, bool cube, bool reverse, bool fused,
                                           Counts* counts) {
  core = {0, blocks, cube, fused, {}, 0};
  ForgetGlobalWrites();
  if (setjmp(abandon) != 0) {
    return message;
  }
  RunBlocks(kernel, parameters, reverse);
  *counts = core.counts;
  return nullptr;
}

}  // namespace ascend_model

int64_t AscendC::GetBlockIdx() { return ascend_model::core.block; }

int64_t AscendC::GetBlockNum() { return ascend_model::core.blocks; }

void AscendC::Trap() { ascend_model::Fault("device assert: the kernel called Trap"); }
