// Stands in for runtime/dot_unit.cpp and the lists of kernels: a CPU whose unit is DOT_UNIT in the
// environment, and a build that has only the integer products.
#include <cstdlib>

#include "runtime/call.h"
#include "runtime/dot_unit.h"

namespace kitchen::cpu {

DotUnit dot_unit(int) { return static_cast<DotUnit>(std::atoi(std::getenv("DOT_UNIT"))); }

namespace avx2 {
KernelFunction quant_gemm, int8_linear, convrot_w4a4_linear;
}

KernelFunction* find_kernel(const char*, const char* name) {
  return name[0] == 'q'   ? avx2::quant_gemm
         : name[0] == 'i' ? avx2::int8_linear
                          : avx2::convrot_w4a4_linear;
}

}  // namespace kitchen::cpu
