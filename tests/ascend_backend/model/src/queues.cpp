// A queue is a ring of buffers and two flags for each: one says it is filled, the other emptied.
#include "queues.h"

#include <algorithm>

#include "local_memory.h"

namespace ascend_model {
namespace {

constexpr int8_t kNoFlag = -1;
// The flags of M_MTE1 that a TPipe on a cube core holds for the vendor's matmul library.
constexpr int kHeldForMatmul = 3;

enum class State { kFree, kHeld, kQueued };

struct Slot {
  State state;
  int8_t flag;
};

struct Queue {
  Route route;
  int depth;
  int size;  // 0 where no queue starts.
  int cursor;
  Slot slots[kEventIds];
  int waiting[kEventIds];  // Slots in the order of EnQue.
  int waiting_count;
};

AscendC::TPipe* current_pipe;
Queue queues[kMostBuffers];  // By the index of the first buffer.

HardEvent Emptied(const Queue& queue) {
  const int filled = int(queue.route.filled);
  return HardEvent(EventCode(pipe_t(filled % kPipes), pipe_t(filled / kPipes)));
}

void Raise(Slot& slot, HardEvent event) {
  slot.flag = ReserveEvent(event);
  Signal(event, slot.flag);
}

void Consume(Slot& slot, HardEvent event) {
  if (slot.flag != kNoFlag) {
    Await(event, slot.flag);
    ReleaseEvent(event, slot.flag);
    slot.flag = kNoFlag;
  }
}

Queue& QueueOf(const char* name, int64_t number) { return queues[IndexOfBuffer(name, number)]; }

Local Whole(const char* name, int64_t number) { return {number, 0, BufferOf(name, number).bytes}; }

int HeldSlot(const char* name, int64_t number, const Local& tensor) {
  const Queue& queue = QueueOf(name, number);
  const int64_t slot = tensor.buffer - number;
  if (slot < 0 || slot >= queue.size) {
    Fault("%s: the tensor is not from this queue", name);
  }
  if (queue.slots[slot].state == State::kFree) {
    Fault("%s: the tensor is already free", name);
  }
  if (queue.slots[slot].state == State::kQueued) {
    Fault("%s: the tensor is still in the queue", name);
  }
  return slot;
}

}  // namespace

void ResetQueues() {
  current_pipe = nullptr;
  for (Queue& queue : queues) {
    queue.size = 0;
  }
  DropBuffers();
}

void CheckQueuesAreIdle() {
  for (const Queue& queue : queues) {
    for (int slot = 0; slot < queue.size; ++slot) {
      if (queue.slots[slot].state != State::kFree) {
        Fault("a tensor of a %s queue is still held at the end: a FreeTensor is missing",
              NameOf(queue.route.position));
      }
    }
  }
}

void OpenPipe(AscendC::TPipe* pipe) {
  if (current_pipe != nullptr) {
    Fault("only one TPipe may exist at a time");
  }
  current_pipe = pipe;
  for (int held = 0; core.cube && held < kHeldForMatmul; ++held) {
    Signal(HardEvent::M_MTE1, ReserveEvent(HardEvent::M_MTE1));
  }
}

void ClosePipe() {
  CheckQueuesAreIdle();
  for (Queue& queue : queues) {
    for (int slot = 0; slot < queue.size; ++slot) {
      Consume(queue.slots[slot], Emptied(queue));
    }
  }
  for (int id = 0; core.cube && id < kHeldForMatmul; ++id) {
    Await(HardEvent::M_MTE1, id);
    ReleaseEvent(HardEvent::M_MTE1, id);
  }
  Barrier(PIPE_ALL);
  ResetQueues();
}

int64_t NewQueue(Route route, int depth, int64_t buffers, int64_t bytes) {
  CheckRange("InitBuffer", "the number of buffers", buffers, 1, UINT8_MAX);
  int64_t total = buffers;
  for (const Queue& queue : queues) {
    total += queue.route.position == route.position ? queue.size : 0;
  }
  if (total > kEventIds) {
    Fault("InitBuffer: the queues at %s have %ld buffers, and there are event IDs for %d",
          NameOf(route.position), total, kEventIds);
  }
  const int64_t number = NewBuffer(route.position, bytes).buffer;
  Queue& queue = QueueOf("InitBuffer", number);
  queue = {route, depth, int(buffers), 0, {}, {}, 0};
  for (int slot = 0; slot < buffers; ++slot) {
    if (slot > 0) {
      NewBuffer(route.position, bytes);
    }
    queue.slots[slot] = {State::kFree, kNoFlag};
    BufferOf("InitBuffer", number + slot).usable = false;
  }
  return number;
}

Local Allocate(int64_t number) {
  Queue& queue = QueueOf("AllocTensor", number);
  for (int tried = 0; tried < queue.size; ++tried) {
    const int slot = queue.cursor;
    queue.cursor = (slot + 1) % queue.size;
    if (queue.slots[slot].state == State::kFree) {
      Consume(queue.slots[slot], Emptied(queue));
      queue.slots[slot].state = State::kHeld;
      BufferOf("AllocTensor", number + slot).usable = true;
      return Whole("AllocTensor", number + slot);
    }
  }
  Fault("AllocTensor would hang: all %d buffers of the %s queue are held; is a FreeTensor missing?",
        queue.size, NameOf(queue.route.position));
}

void Enqueue(int64_t number, const Local& tensor) {
  Queue& queue = QueueOf("EnQue", number);
  const int slot = HeldSlot("EnQue", number, tensor);
  if (queue.waiting_count == queue.depth) {
    Fault("EnQue: the %s queue is full at its depth of %d", NameOf(queue.route.position),
          queue.depth);
  }
  Raise(queue.slots[slot], queue.route.filled);
  queue.slots[slot].state = State::kQueued;
  queue.waiting[queue.waiting_count++] = slot;
}

Local Dequeue(int64_t number) {
  Queue& queue = QueueOf("DeQue", number);
  if (queue.waiting_count == 0) {
    Fault("DeQue: the %s queue is empty", NameOf(queue.route.position));
  }
  const int slot = queue.waiting[0];
  std::copy(queue.waiting + 1, queue.waiting + queue.waiting_count, queue.waiting);
  --queue.waiting_count;
  Consume(queue.slots[slot], queue.route.filled);
  queue.slots[slot].state = State::kHeld;
  return Whole("DeQue", number + slot);
}

void Free(int64_t number, const Local& tensor) {
  Queue& queue = QueueOf("FreeTensor", number);
  Slot& slot = queue.slots[HeldSlot("FreeTensor", number, tensor)];
  Raise(slot, Emptied(queue));
  slot.state = State::kFree;
  BufferOf("FreeTensor", tensor.buffer).usable = false;
}

}  // namespace ascend_model

AscendC::TPipe* AscendC::GetTPipePtr() {
  if (ascend_model::current_pipe == nullptr) {
    ascend_model::Fault("GetTPipePtr: there is no TPipe");
  }
  return ascend_model::current_pipe;
}
