// Which instruction sets were built, and which of them this CPU runs.
#include <cstring>

#include "runtime/call.h"

#if defined(KITCHEN_X86)
#include <cpuid.h>
#endif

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
// The builtin also checks that the operating system saves the registers.
bool has_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

}  // namespace

#if defined(KITCHEN_X86)
const bool has_avx512_bf16 = (__builtin_cpu_init(), __builtin_cpu_supports("avx512bf16"));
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
