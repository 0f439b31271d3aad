// The one calling convention of all kernels, and how to find a kernel for an instruction set.
#pragma once

#include "kitchen/descriptors.h"

namespace kitchen::cpu {

constexpr int kRank = 8;
constexpr int kMaxTensors = 16;
constexpr int kMaxScalars = 8;

using Tensor = TensorArg<kRank>;

// An op's tensor arguments, then its outputs, and its scalars, each in the order of its spec.
// An output has memory of its own, except that an in-place op gets none.
struct Call {
  Tensor tensors[kMaxTensors];
  double scalars[kMaxScalars];
};

using KernelFunction = void(const Call&);

struct NamedKernel {
  const char* name;
  KernelFunction* function;
};

struct InstructionSet {
  const char* name;
  bool (*runs_here)();
  const NamedKernel* kernels;  // Ends with a null name.
};

// The instruction sets in this build, best first. The list ends with a null name.
extern const InstructionSet kInstructionSets[];

// Whether the `avx512` kernels may use this extension. It changes no bit.
extern const bool has_avx512_bf16;

// Returns null if there is no such kernel, or if this CPU lacks the instruction set.
KernelFunction* find_kernel(const char* instruction_set, const char* name);

// Runs a kernel with the default floating-point control word, whatever the caller has set.
void run_kernel(KernelFunction* kernel, const Call& call);

}  // namespace kitchen::cpu
