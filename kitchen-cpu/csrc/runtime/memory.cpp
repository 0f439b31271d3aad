#include "runtime/memory.h"

#include <cstdint>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace kitchen::cpu {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = 2 << 20;

// It holds the blocks of the largest product. ASan sees overruns only of separate allocations.
#if defined(__SANITIZE_ADDRESS__)
constexpr Index kArenaBytes = 0;
#else
constexpr Index kArenaBytes = 3 * kHugePage;
#endif

char* allocate(Index bytes, Index alignment) {
  void* const memory = ::operator new(bytes, std::align_val_t(alignment));
  advise_huge_pages(memory, bytes);
  return static_cast<char*>(memory);
}

void release(void* memory, Index alignment) {
  ::operator delete(memory, std::align_val_t(alignment));
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes >= 2 * kHugePage) {
    const auto start = reinterpret_cast<std::uintptr_t>(data);
    const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
    const std::uintptr_t last = (start + bytes) / kHugePage * kHugePage;
    // The advice is a hint, so its failure means nothing.
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
}

struct Scratch::Arena {
  char* data = nullptr;
  Index used = 0;

  ~Arena() { release(data, kHugePage); }

  static Arena& of_thread() {
    thread_local Arena arena;
    return arena;
  }
};

// The first cache line of an allocation from the heap.
struct Scratch::Block {
  Block* next;
};

Scratch::Scratch() : arena_(Arena::of_thread()), mark_(arena_.used) {}

Scratch::~Scratch() {
  arena_.used = mark_;
  while (Block* const block = blocks_) {
    blocks_ = block->next;
    release(block, kCacheLine);
  }
}

void* Scratch::take_bytes(Index bytes) {
  const Index padded = (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  if (padded < kArenaBytes - arena_.used) {
    if (!arena_.data) {
      arena_.data = allocate(kArenaBytes, kHugePage);
    }
    arena_.used += padded;
    return arena_.data + arena_.used - padded;
  }
  char* const memory = allocate(kCacheLine + bytes, kCacheLine);
  blocks_ = new (memory) Block{blocks_};
  return memory + kCacheLine;
}

}  // namespace kitchen::cpu
