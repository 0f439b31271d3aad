// Threads. We own none: work runs on PyTorch's pool, reached through its stable C interface, so the
// library links to neither PyTorch nor an OpenMP runtime.
#pragma once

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

}  // namespace kitchen::cpu
