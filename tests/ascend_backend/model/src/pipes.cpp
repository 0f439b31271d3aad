#include "pipes.h"

#include <algorithm>
#include <cstring>

#include "local_memory.h"

namespace ascend_model {

Clock finished[kPipes];

namespace {

constexpr const char* kPipeNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"};
constexpr uint32_t kRemembered = 256;

struct Event {
  uint8_t reserved;  // A bit for each ID.
  uint8_t set;
};

Clock issued;
const char* recent_names[kPipes][kRemembered];
Event events[kPipes * kPipes];
Clock signalled[kPipes * kPipes][kEventIds];

pipe_t Sender(HardEvent event) { return pipe_t(int(event) / kPipes); }

pipe_t Receiver(HardEvent event) { return pipe_t(int(event) % kPipes); }

[[noreturn]] void FaultOfEvent(HardEvent event, int id, const char* problem) {
  Fault("flag %d of %s_%s %s", id, kPipeNames[Sender(event)], kPipeNames[Receiver(event)], problem);
}

void RequirePipe(const char* name, pipe_t pipe) {
  if (pipe == PIPE_V) {
    RequireVectorCore(name);
  } else if (pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX) {
    RequireCubeCore(name);
  }
}

Event& Checked(const char* name, HardEvent event, int32_t id) {
  RequirePipe(name, Sender(event));
  RequirePipe(name, Receiver(event));
  CheckRange(name, "the event ID", id, 0, kEventIds - 1);
  return events[int(event)];
}

void Learn(Clock& clock, const Clock news) {
  for (int pipe = 0; pipe < kPipes; ++pipe) {
    clock.of[pipe] = std::max(clock.of[pipe], news.of[pipe]);
  }
}

}  // namespace

uint32_t Issue(pipe_t pipe, const char* name) {
  RequirePipe(name, pipe);
  const uint32_t number = ++issued.of[pipe];
  recent_names[pipe][number % kRemembered] = name;
  if (pipe == PIPE_S) {
    // The scalar pipe alone keeps its own instructions in order.
    finished[PIPE_S].of[PIPE_S] = number;
  } else {
    core.scalar_streak = 0;
  }
  return number;
}

void FaultUnordered(const char* name, pipe_t pipe, bool writes, const char* what,
                    pipe_t earlier_pipe, uint32_t earlier, bool earlier_wrote) {
  const bool remembered = issued.of[earlier_pipe] - earlier < kRemembered;
  const char* other = remembered ? recent_names[earlier_pipe][earlier % kRemembered] : "another";
  const char* access = writes ? "write" : "read";
  const char* earlier_access = earlier_wrote ? "write" : "read";
  if (pipe == earlier_pipe) {
    Fault("%s after %s: %s and an earlier %s use %s with no PipeBarrier<PIPE_%s> between", access,
          earlier_access, name, other, what, kPipeNames[pipe]);
  }
  Fault("%s after %s: %s and an earlier %s use %s with no %s_%s synchronisation between", access,
        earlier_access, name, other, what, kPipeNames[earlier_pipe], kPipeNames[pipe]);
}

void Barrier(pipe_t pipe) {
  if (pipe == PIPE_ALL) {
    std::fill_n(finished, kPipes, issued);
    return;
  }
  RequirePipe("this PipeBarrier", pipe);
  finished[pipe].of[pipe] = issued.of[pipe];
}

void Signal(HardEvent event, int32_t id) {
  Event& state = Checked("this SetFlag", event, id);
  if (state.set >> id & 1) {
    FaultOfEvent(event, id, "is set twice with no WaitFlag between");
  }
  state.set |= 1 << id;
  const pipe_t sender = Sender(event);
  signalled[int(event)][id] = finished[sender];
  signalled[int(event)][id].of[sender] = issued.of[sender];
}

void Await(HardEvent event, int32_t id) {
  Event& state = Checked("this WaitFlag", event, id);
  if (!(state.set >> id & 1)) {
    FaultOfEvent(event, id, "is awaited but not set, so the core would hang");
  }
  state.set &= ~(1 << id);
  const Clock& news = signalled[int(event)][id];
  if (Receiver(event) != PIPE_S) {
    Learn(finished[Receiver(event)], news);
    return;
  }
  // The scalar pipe issues every instruction, so while it waits no later one can start.
  for (Clock& clock : finished) {
    Learn(clock, news);
  }
}

int8_t FetchEvent(HardEvent event) {
  const int id = __builtin_ctz(~unsigned{events[int(event)].reserved});
  if (id >= kEventIds) {
    FaultOfEvent(event, id, "is needed, but all 8 event IDs are in use");
  }
  return id;
}

int8_t ReserveEvent(HardEvent event) {
  const int8_t id = FetchEvent(event);
  events[int(event)].reserved |= 1 << id;
  return id;
}

void ReleaseEvent(HardEvent event, int8_t id) { events[int(event)].reserved &= ~(1 << id); }

void ResetPipes() {
  // Numbers run on from block to block, so that old marks on memory need clearing only rarely.
  if (*std::max_element(issued.of, issued.of + kPipes) > 1u << 30) {
    issued = {};
    ForgetLocalAccesses();
  }
  Barrier(PIPE_ALL);
  std::memset(events, 0, sizeof(events));
}

void CheckFlagsAreClear() {
  for (int event = 0; event < kPipes * kPipes; ++event) {
    if (events[event].set != 0) {
      FaultOfEvent(HardEvent(event), __builtin_ctz(events[event].set), "is set but never awaited");
    }
  }
}

}  // namespace ascend_model
