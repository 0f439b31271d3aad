// The threads of a PyTorch older than 2.10, which has no C interface to them. They are those of its
// OpenMP runtime, so we start a parallel region as compiled code would.
#pragma once

#include "runtime/threads.h"

namespace kitchen::cpu {

// Functions of libraries that PyTorch has loaded. One of the two forks may be null.
struct OpenMp {
  using GnuRegion = void(void* data);
  using LlvmRegion = void(std::int32_t* global_id, std::int32_t* team_id, void* data);

  int (*thread_count)();  // at::get_num_threads, which also sets a new thread's count in OpenMP
  int (*team_size)();     // omp_get_num_threads
  int (*member)();        // omp_get_thread_num
  void (*gnu_fork)(GnuRegion* region, void* data, unsigned threads, unsigned flags);
  void (*llvm_fork)(void* location, std::int32_t arguments, LlvmRegion* region, ...);
};

// A process has one such pool.
ThreadPool pool_of(OpenMp runtime);

}  // namespace kitchen::cpu
