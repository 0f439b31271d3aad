// What each pipe may assume about the others, kept as vector clocks.
//
// The model runs every instruction at once, in program order. Hardware does not, so a pipe may
// touch what an earlier instruction touched only if barriers and flags prove that it has finished.
#pragma once

#include "core.h"

namespace ascend_model {

// One more than there are pipes, so that a clock fills a vector register.
constexpr int kPipes = 8;
constexpr int kEventIds = 8;

// For each pipe, the number of one of its instructions.
struct Clock {
  uint32_t of[kPipes];
};

// The next instruction on pipe p starts after those up to finished[p].of[q] on pipe q have ended.
extern Clock finished[kPipes];

// Returns the number of the new instruction on its pipe.
uint32_t Issue(pipe_t pipe, const char* name);

[[noreturn]] void FaultUnordered(const char* name, pipe_t pipe, bool writes, const char* what,
                                 pipe_t earlier_pipe, uint32_t earlier, bool earlier_wrote);

// Queues reserve the IDs of their flags, and FetchEventID avoids those.
int8_t ReserveEvent(HardEvent event);
void ReleaseEvent(HardEvent event, int8_t id);

void ResetPipes();
void CheckFlagsAreClear();

}  // namespace ascend_model
