// A register as integers, in the compiler's own vector types, which have C's operators.
#pragma once

#include "simd/vec.h"

namespace kitchen::cpu::KITCHEN_ISA::codes {

using simd::kLanes;
using simd::Register;

using Byte = unsigned char;
constexpr int kBytes = sizeof(Register);

using Words = unsigned __attribute__((vector_size(kBytes)));
using Ints = int __attribute__((vector_size(kBytes)));
using Halves = unsigned short __attribute__((vector_size(kBytes)));
using Shorts = short __attribute__((vector_size(kBytes)));
using Bytes = Byte __attribute__((vector_size(kBytes)));

template <class V>
KITCHEN_INLINE V read(const void* source) {
  V x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

template <class V>
KITCHEN_INLINE V least(V a, V b) {
  return a < b ? a : b;
}

template <class V>
KITCHEN_INLINE V most(V a, V b) {
  return a > b ? a : b;
}

}  // namespace kitchen::cpu::KITCHEN_ISA::codes
