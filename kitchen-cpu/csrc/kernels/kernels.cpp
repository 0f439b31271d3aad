#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {

#define KITCHEN_ENTRY(name) {#name, name},
extern const NamedKernel kKernels[] = {KITCHEN_KERNELS(KITCHEN_ENTRY){nullptr, nullptr}};

}  // namespace kitchen::cpu::KITCHEN_ISA
