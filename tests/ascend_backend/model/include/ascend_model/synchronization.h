// The pipes of a core run side by side. Barriers and flags are all that orders them.
#pragma once

#include "language.h"

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };

// The names EVENT_ID0 and so on are left out: the vendor forbids choosing an ID by hand.
enum event_t : int32_t {};

namespace ascend_model {
constexpr uint8_t EventCode(pipe_t from, pipe_t to) { return from * 8 + to; }
}  // namespace ascend_model

namespace AscendC {

using TEventID = int8_t;

// The second pipe of each name waits for the first.
enum class HardEvent : uint8_t {
  MTE2_V = ascend_model::EventCode(PIPE_MTE2, PIPE_V),
  V_MTE2 = ascend_model::EventCode(PIPE_V, PIPE_MTE2),
  MTE3_V = ascend_model::EventCode(PIPE_MTE3, PIPE_V),
  V_MTE3 = ascend_model::EventCode(PIPE_V, PIPE_MTE3),
  V_V = ascend_model::EventCode(PIPE_V, PIPE_V),
  S_V = ascend_model::EventCode(PIPE_S, PIPE_V),
  V_S = ascend_model::EventCode(PIPE_V, PIPE_S),
  MTE3_MTE2 = ascend_model::EventCode(PIPE_MTE3, PIPE_MTE2),
  MTE2_MTE3 = ascend_model::EventCode(PIPE_MTE2, PIPE_MTE3),
  S_MTE2 = ascend_model::EventCode(PIPE_S, PIPE_MTE2),
  MTE2_S = ascend_model::EventCode(PIPE_MTE2, PIPE_S),
  S_MTE3 = ascend_model::EventCode(PIPE_S, PIPE_MTE3),
  MTE3_S = ascend_model::EventCode(PIPE_MTE3, PIPE_S),
  MTE2_MTE1 = ascend_model::EventCode(PIPE_MTE2, PIPE_MTE1),
  MTE1_MTE2 = ascend_model::EventCode(PIPE_MTE1, PIPE_MTE2),
  MTE1_M = ascend_model::EventCode(PIPE_MTE1, PIPE_M),
  M_MTE1 = ascend_model::EventCode(PIPE_M, PIPE_MTE1),
  MTE3_MTE1 = ascend_model::EventCode(PIPE_MTE3, PIPE_MTE1),
  MTE1_MTE3 = ascend_model::EventCode(PIPE_MTE1, PIPE_MTE3),
  MTE2_M = ascend_model::EventCode(PIPE_MTE2, PIPE_M),
  M_MTE2 = ascend_model::EventCode(PIPE_M, PIPE_MTE2),
  M_FIX = ascend_model::EventCode(PIPE_M, PIPE_FIX),
  FIX_M = ascend_model::EventCode(PIPE_FIX, PIPE_M),
  MTE2_FIX = ascend_model::EventCode(PIPE_MTE2, PIPE_FIX),
  FIX_MTE2 = ascend_model::EventCode(PIPE_FIX, PIPE_MTE2),
  FIX_S = ascend_model::EventCode(PIPE_FIX, PIPE_S),
  M_S = ascend_model::EventCode(PIPE_M, PIPE_S),
  FIX_MTE3 = ascend_model::EventCode(PIPE_FIX, PIPE_MTE3),
};

}  // namespace AscendC

namespace ascend_model {
void Barrier(pipe_t pipe);
void Signal(AscendC::HardEvent event, int32_t id);
void Await(AscendC::HardEvent event, int32_t id);
}  // namespace ascend_model

namespace AscendC {

template <pipe_t pipe>
void PipeBarrier() {
  static_assert(pipe != PIPE_S, "a barrier on the scalar pipe is a hardware error");
  ascend_model::Barrier(pipe);
}

template <HardEvent event>
void SetFlag(int32_t eventID) {
  ascend_model::Signal(event, eventID);
}

template <HardEvent event>
void WaitFlag(int32_t eventID) {
  ascend_model::Await(event, eventID);
}

}  // namespace AscendC
