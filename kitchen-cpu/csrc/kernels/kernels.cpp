#include "kernels/kernels.h"

#include "kernel_list.h"

namespace kitchen::cpu::KITCHEN_ISA {

#define KITCHEN_DECLARE(name) KernelFunction name;
KITCHEN_KERNELS(KITCHEN_DECLARE)

#define KITCHEN_ENTRY(name) {#name, name},
extern const NamedKernel kKernels[] = {KITCHEN_KERNELS(KITCHEN_ENTRY){nullptr, nullptr}};

}  // namespace kitchen::cpu::KITCHEN_ISA
