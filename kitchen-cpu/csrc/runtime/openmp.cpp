#include "runtime/openmp.h"

#include <algorithm>

namespace kitchen::cpu {
namespace {

OpenMp openmp{};

// The `ident_t` of LLVM's and Intel's runtimes, for a region with no known source.
struct Location {
  std::int32_t reserved = 0, flags = 2, more_reserved[2] = {};
  const char* source = ";unknown;unknown;0;0;;";
} location;

struct Loop {
  std::int64_t begin, end, grain;
  ThreadPool::Task* task;
  void* context;
};

std::int64_t divide_up(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

// A team may be smaller than was asked for. Within another region, it has one member.
void run_share(void* data) {
  const Loop& loop = *static_cast<const Loop*>(data);
  const std::int64_t count = loop.end - loop.begin;
  const std::int64_t shares =
      std::min<std::int64_t>(openmp.team_size(), divide_up(count, loop.grain));
  const std::int64_t share = divide_up(count, shares);
  if (const std::int64_t first = loop.begin + openmp.member() * share; first < loop.end) {
    loop.task(first, std::min(loop.end, first + share), loop.context);
  }
}

std::int32_t run_loop(std::int64_t begin, std::int64_t end, std::int64_t grain,
                      ThreadPool::Task* task, void* context) {
  Loop loop{begin, end, grain, task, context};
  if (openmp.thread_count() == 1 || end - begin <= grain) {
    task(begin, end, context);
  } else if (openmp.llvm_fork) {
    const auto region = [](std::int32_t*, std::int32_t*, void* data) { run_share(data); };
    openmp.llvm_fork(&location, 1, region, &loop);
  } else {
    openmp.gnu_fork(run_share, &loop, 0, 0);
  }
  return 0;
}

std::int32_t count_threads(std::uint32_t* count) {
  *count = openmp.thread_count();
  return 0;
}

}  // namespace

ThreadPool pool_of(OpenMp runtime) {
  openmp = runtime;
  return {run_loop, count_threads};
}

}  // namespace kitchen::cpu
