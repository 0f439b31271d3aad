// Memory: huge pages for large outputs, and scratch that a thread keeps from call to call.
#pragma once

#include "kitchen/descriptors.h"

namespace kitchen::cpu {

// Large memory is fresh from the operating system, and faulting it in 4 KiB at a time takes several
// times as long as a light kernel.
void advise_huge_pages(void* data, Index bytes);

// Scratch memory, aligned to a cache line, that lives as long as this object. It comes from an
// arena of the thread's, whose pages stay mapped, or from the heap if it does not fit. Only the
// newest Scratch of a thread may take more.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T = float>
  KITCHEN_INLINE T* take(Index count) {
    return static_cast<T*>(take_bytes(count * Index{sizeof(T)}));
  }

 private:
  struct Arena;
  struct Block;

  void* take_bytes(Index bytes);

  Arena& arena_;
  Index mark_;
  Block* blocks_ = nullptr;
};

}  // namespace kitchen::cpu
