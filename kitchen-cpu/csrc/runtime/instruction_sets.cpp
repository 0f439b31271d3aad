// Which instruction sets were built, and which of them this CPU runs.
#include <cstring>

#include "runtime/call.h"
#include "runtime/x86_features.h"

namespace kitchen::cpu {

namespace generic {
extern const NamedKernel kKernels[];
}
namespace avx2 {
extern const NamedKernel kKernels[];
}
namespace avx512 {
extern const NamedKernel kKernels[];
}
namespace neon {
extern const NamedKernel kKernels[];
}

namespace {

bool always() { return true; }

#if defined(KITCHEN_X86)
bool has_avx2() { return x86_features().avx2; }
bool has_avx512() { return x86_features().avx512; }
#endif

}  // namespace

#if defined(KITCHEN_X86)
const bool has_avx512_bf16 = x86_features().avx512_bf16;
#endif

const InstructionSet kInstructionSets[] = {
#if defined(KITCHEN_X86)
    {"avx512", has_avx512, avx512::kKernels},
    {"avx2", has_avx2, avx2::kKernels},
#elif defined(KITCHEN_ARM)
    {"neon", always, neon::kKernels},
#endif
    {"generic", always, generic::kKernels},
    {nullptr, nullptr, nullptr},
};

KernelFunction* find_kernel(const char* instruction_set, const char* name) {
  for (const InstructionSet* set = kInstructionSets; set->name; ++set) {
    if (std::strcmp(set->name, instruction_set) == 0 && set->runs_here()) {
      for (const NamedKernel* kernel = set->kernels; kernel->name; ++kernel) {
        if (std::strcmp(kernel->name, name) == 0) {
          return kernel->function;
        }
      }
    }
  }
  return nullptr;
}

}  // namespace kitchen::cpu
