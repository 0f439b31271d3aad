// Runs kernel calls that arrive on standard input, so that a build for another architecture can
// serve the tests from inside an emulator. client.py writes the other end.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "runtime/call.h"
#include "runtime/threads.h"

using namespace kitchen;
using namespace kitchen::cpu;

namespace {

struct Request {
  char kernel[48];
  Index threads;
  double scalars[kMaxScalars];
  struct {
    Index shape[kRank];
    Index strides[kRank];
    Index dtype;
    Index bytes;
  } tensors[kMaxTensors];
};

Request request;

std::int32_t run_on_threads(std::int64_t begin, std::int64_t end, std::int64_t,
                            ThreadPool::Task* task, void* context) {
  const std::int64_t share = (end - begin + request.threads - 1) / request.threads;
  std::vector<std::jthread> threads;
  for (; begin < end; begin += share) {
    threads.emplace_back(task, begin, std::min(end, begin + share), context);
  }
  return 0;
}

std::int32_t count_threads(std::uint32_t* count) {
  *count = request.threads;
  return 0;
}

}  // namespace

int main(int, char** arguments) {
  use_thread_pool({run_on_threads, count_threads});
  while (std::fread(&request, sizeof request, 1, stdin) == 1) {
    Call call{};
    std::vector<char> memory[kMaxTensors];
    for (int index = 0; index < kMaxTensors; ++index) {
      const auto& sent = request.tensors[index];
      Tensor& tensor = call.tensors[index];
      memory[index].reserve(1);  // Even an empty one has an address.
      memory[index].resize(sent.bytes);
      if (std::fread(memory[index].data(), 1, sent.bytes, stdin) != memory[index].size()) {
        return 1;
      }
      std::copy_n(sent.shape, kRank, tensor.shape);
      std::copy_n(sent.strides, kRank, tensor.strides);
      tensor.dtype = static_cast<DType>(sent.dtype);
      tensor.data = memory[index].data();
    }
    std::copy_n(request.scalars, kMaxScalars, call.scalars);
    KernelFunction* kernel = find_kernel(arguments[1], request.kernel);
    if (!kernel) {
      return 2;
    }
    run_kernel(kernel, call);
    for (const std::vector<char>& bytes : memory) {
      std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    }
    std::fflush(stdout);
  }
}
