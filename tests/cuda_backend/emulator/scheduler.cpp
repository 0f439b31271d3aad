// Runs a grid on one host thread, with a fiber for each thread of a block.
//
// A warp runs as far as it can before the next one starts, and so does each lane within it. Between
// that order and its reverse, a missing barrier gives wrong numbers.
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "cuda_names.h"

Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Context {
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber : Context {
  std::unique_ptr<char[]> memory;
  State state;
  float value;
  int argument;  // The lanes of a shuffle, or the line of a barrier.
};

Context scheduler;
std::vector<std::unique_ptr<Fiber>> fibers;
void (*kernel)(const void*);
const void* parameters;
char* shared_memory;
std::string fault;

void leaving([[maybe_unused]] Context& next) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, next.stack, next.stack_bytes);
#endif
}

void arrived([[maybe_unused]] Context& own) {
#ifdef __SANITIZE_ADDRESS__
  const bool in_fiber = &own != &scheduler;
  __sanitizer_finish_switch_fiber(nullptr, in_fiber ? &scheduler.stack : nullptr,
                                  in_fiber ? &scheduler.stack_bytes : nullptr);
#endif
}

// swapcontext would make two system calls each time. No caller may assume that a register survives.
[[gnu::noipa, gnu::no_sanitize_address]] void jump(Context& next) {
  __builtin_longjmp(next.registers, 1);
}

[[gnu::noipa, gnu::no_sanitize_address]] void switch_to(Context& own, Context& next) {
  if (__builtin_setjmp(own.registers) == 0) {
    leaving(next);
    jump(next);
  }
  arrived(own);
}

Fiber& wait(State state) {
  Fiber& own = *fibers[threadIdx.x];
  own.state = state;
  switch_to(own, scheduler);
  return own;
}

void run_fiber() {
  arrived(*fibers[threadIdx.x]);
  for (;;) {
    wait(State::kDone);
    kernel(parameters);
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void start_fiber() {
  threadIdx.x = fibers.size();
  Fiber& fiber = *fibers.emplace_back(new Fiber);
  fiber.memory.reset(new char[kStackBytes]);
  fiber.stack = fiber.memory.get();
  fiber.stack_bytes = kStackBytes;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.memory.get(), 0, kStackBytes};
  makecontext(&start, run_fiber, 0);
  if (__builtin_setjmp(scheduler.registers) == 0) {
    leaving(fiber);
    setcontext(&start);
  }
  arrived(scheduler);
}

unsigned nth(unsigned index, unsigned count, bool reversed) {
  return reversed ? count - 1 - index : index;
}

// Runs a warp until all its lanes are at a barrier or done.
void run_warp(unsigned first, bool reversed) {
  const auto lane = [&](unsigned index) -> Fiber& { return *fibers[first + index]; };
  const unsigned lanes = std::min(kWarp, blockDim.x - first);
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned index = 0; index < lanes && fault.empty(); ++index) {
      threadIdx.x = first + nth(index, lanes, reversed);
      if (Fiber& fiber = *fibers[threadIdx.x]; fiber.state == State::kReady) {
        switch_to(scheduler, fiber);
        shuffling += fiber.state == State::kAtShuffle;
      }
    }
    if (shuffling == 0 || !fault.empty()) {
      return;
    }
    if (shuffling < kWarp) {
      fault = "deadlock: only some lanes of a warp reached a shuffle";
      return;
    }
    float values[kWarp];
    for (unsigned index = 0; index < kWarp; ++index) {
      values[index] = lane(index).value;
    }
    for (unsigned index = 0; index < kWarp; ++index) {
      lane(index).value = values[(index ^ lane(index).argument) % kWarp];
      lane(index).state = State::kReady;
    }
  }
}

void run_block(bool reversed) {
  const unsigned warps = (blockDim.x + kWarp - 1) / kWarp;
  for (bool starts = true; fault.empty(); starts = false) {
    const Fiber& first = *fibers[0];
    for (unsigned index = 1; !starts && index < blockDim.x; ++index) {
      const Fiber& fiber = *fibers[index];
      if (fiber.state != first.state ||
          (fiber.state == State::kAtBarrier && fiber.argument != first.argument)) {
        fault = "deadlock: only some threads of a block reached a barrier";
        return;
      }
    }
    if (!starts && first.state == State::kDone) {
      return;
    }
    for (unsigned index = 0; index < blockDim.x; ++index) {
      fibers[index]->state = State::kReady;
    }
    for (unsigned index = 0; index < warps && fault.empty(); ++index) {
      run_warp(nth(index, warps, reversed) * kWarp, reversed);
    }
  }
}

}  // namespace

char* dynamic_shared() { return shared_memory; }

void emulated_barrier(int line) {
  fibers[threadIdx.x]->argument = line;
  wait(State::kAtBarrier);
}

float emulated_shuffle(float value, int lanes) {
  fibers[threadIdx.x]->value = value;
  fibers[threadIdx.x]->argument = lanes;
  return wait(State::kAtShuffle).value;
}

void emulated_fault(const char* kind, const char* detail) {
  fault.append(kind).append(": ").append(detail);
  wait(State::kDone);
}

// `arguments` is as cuLaunchKernel takes it. Returns null, or what went wrong.
extern "C" const char* emulated_launch(void (*entry)(const void*), void (*spoil_shared_memory)(),
                                       const void* const* arguments, unsigned blocks,
                                       unsigned threads, unsigned shared_bytes, bool reversed) {
  kernel = entry;
  parameters = arguments[0];
  gridDim.x = blocks;
  blockDim.x = threads;
  fault.clear();
  while (fibers.size() < threads) {
    start_fiber();
  }
  shared_memory = static_cast<char*>(std::malloc(shared_bytes));
  for (unsigned index = 0; index < blocks && fault.empty(); ++index) {
    blockIdx.x = nth(index, blocks, reversed);
    std::memset(shared_memory, 0xff, shared_bytes);  // NaN in every float type.
    spoil_shared_memory();
    run_block(reversed);
  }
  std::free(shared_memory);
  if (fault.empty()) {
    return nullptr;
  }
  for (const auto& fiber : fibers) {  // They stand in the middle of the kernel.
    ASAN_UNPOISON_MEMORY_REGION(fiber->stack, kStackBytes);
  }
  fibers.clear();
  return fault.c_str();
}
