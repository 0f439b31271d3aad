#include "runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <stdexcept>

#include "runtime/call.h"

#if defined(KITCHEN_X86)
#include <xmmintrin.h>
#endif

namespace kitchen::cpu {
namespace {

// Waking a thread costs a few microseconds, which is about this many elements of a light kernel.
constexpr Index kMinimumThreadWork = 32768;

ThreadPool thread_pool{};

// Rounds to nearest and keeps subnormals for as long as it lives. torch.set_flush_denormal, or a
// library built with fast math, leaves a thread otherwise.
class DefaultFloatingPoint {
 public:
#if defined(KITCHEN_X86)
  DefaultFloatingPoint() : saved_(_mm_getcsr()) { switch_to(kDefault); }
  ~DefaultFloatingPoint() { switch_to(saved_); }

 private:
  static constexpr unsigned kDefault = 0x1f80;
  static constexpr unsigned kStatusFlags = 0x3f;
  void switch_to(unsigned word) const {
    if ((saved_ & ~kStatusFlags) != kDefault) {
      _mm_setcsr(word);
    }
  }
  unsigned saved_;
#elif defined(KITCHEN_ARM)
  DefaultFloatingPoint() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    switch_to(0);
  }
  ~DefaultFloatingPoint() { switch_to(saved_); }

 private:
  void switch_to(std::uint64_t word) const {
    if (saved_ != 0) {
      asm volatile("msr fpcr, %0" : : "r"(word) : "memory");
    }
  }
  std::uint64_t saved_;
#else
  DefaultFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// Stores that went round the caches must land before another thread is told that they have.
void finish_stores() {
#if defined(KITCHEN_X86)
  _mm_sfence();
#endif
}

struct Job {
  RangeFunction* function;
  const void* context;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

// An exception must not cross the C interface, so the first one is carried round it.
void run_range(std::int64_t begin, std::int64_t end, void* context) {
  Job& job = *static_cast<Job*>(context);
  const DefaultFloatingPoint control;
  try {
    job.function(begin, end, job.context);
    finish_stores();
  } catch (...) {
    if (!job.failed.exchange(true)) {
      job.error = std::current_exception();
    }
  }
}

}  // namespace

void use_thread_pool(ThreadPool pool) { thread_pool = pool; }

Index thread_count() {
  std::uint32_t count = 1;
  if (thread_pool.thread_count && thread_pool.thread_count(&count) != 0) {
    throw std::runtime_error("PyTorch did not tell its number of threads");
  }
  return count;
}

Index threads_for(Index work) {
  const Index most = work / kMinimumThreadWork;
  return most < 2 ? 1 : std::min(most, thread_count());
}

void run_ranges(Index count, Index item_work, RangeFunction* function, const void* context) {
  if (count <= 0) {
    return;
  }
  if (count == 1 || count * item_work < 2 * kMinimumThreadWork || !thread_pool.parallel_for) {
    function(0, count, context);
    return;
  }
  Job job{function, context};
  const Index grain = (kMinimumThreadWork + item_work - 1) / item_work;
  if (thread_pool.parallel_for(0, count, grain, run_range, &job) != 0) {
    throw std::runtime_error("PyTorch's thread pool failed");
  }
  if (job.error) {
    std::rethrow_exception(job.error);
  }
}

void run_kernel(KernelFunction* kernel, const Call& call) {
  const DefaultFloatingPoint control;
  kernel(call);
  finish_stores();
}

}  // namespace kitchen::cpu
