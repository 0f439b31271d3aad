// Threads. We own none: work runs on PyTorch's pool, reached through its stable C interface or as
// openmp.h says, so the library links to neither PyTorch nor an OpenMP runtime.
#pragma once

#include <atomic>
#include <cstdint>

#include "kitchen/descriptors.h"

namespace kitchen::cpu {

// The signatures of torch_parallel_for and torch_get_num_threads. Both return 0 on success.
struct ThreadPool {
  using Task = void(std::int64_t begin, std::int64_t end, void* context);
  std::int32_t (*parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain, Task* task,
                               void* context);
  std::int32_t (*thread_count)(std::uint32_t* count);
};

void use_thread_pool(ThreadPool pool);

Index thread_count();

using RangeFunction = void(Index begin, Index end, const void* context);

void run_ranges(Index count, Index item_work, RangeFunction* function, const void* context);

// Calls `body(begin, end)` on ranges that cover [0, count). `item_work` is about the number of
// elements in one item; small work stays on the calling thread. No result may depend on the ranges.
template <class Body>
KITCHEN_INLINE void parallel_for(Index count, Index item_work, const Body& body) {
  const auto call = [](Index begin, Index end, const void* context) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_ranges(count, item_work, call, &body);
}

// How many threads so much work is worth, in the units of `parallel_for`.
Index threads_for(Index work);

// Tasks that threads take in ascending order, each as it falls idle. This evens out tasks of
// different sizes, and cores of different speeds.
class Tasks {
 public:
  KITCHEN_INLINE explicit Tasks(Index count) : count_(count) {}

  // Calls `body()` on up to `threads` threads. It loops over `take`.
  template <class Body>
  KITCHEN_INLINE void run(Index threads, const Body& body) {
    parallel_for(threads < count_ ? threads : count_, Index{1} << 30,
                 [&](Index, Index) { body(); });
  }

  KITCHEN_INLINE bool take(Index& task) {
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

 private:
  Index count_;
  std::atomic<Index> next_{0};
};

}  // namespace kitchen::cpu
