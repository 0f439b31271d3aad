// A register as bytes and as halves, in the compiler's own vector types, which have C's operators.
#pragma once

#include "simd/integers.h"

namespace kitchen::cpu::KITCHEN_ISA::codes {

using simd::Integers, simd::Register, simd::Unsigned;
using simd::kLanes, simd::least, simd::load_as, simd::most;

using Byte = unsigned char;
constexpr int kBytes = sizeof(Register);

using Halves = unsigned short __attribute__((vector_size(kBytes)));
using Shorts = short __attribute__((vector_size(kBytes)));
using Bytes = Byte __attribute__((vector_size(kBytes)));

}  // namespace kitchen::cpu::KITCHEN_ISA::codes
