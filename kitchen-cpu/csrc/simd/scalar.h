// What the kernels use one element at a time.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kitchen/portable_math.h"
#include "kitchen/storage.h"

#define KITCHEN_LAMBDA __attribute__((always_inline))

// Everything that is compiled for one instruction set lives in a namespace of that name, so that
// the linker cannot hand one set's code to another.
namespace kitchen::cpu::KITCHEN_ISA {

using kitchen::widen;
using portable::from_bits;
using portable::fused;
using portable::greater;
using portable::kInfinity;
using portable::kLowest;
using portable::lesser;
using portable::magnitude;
using portable::to_bits;

// Whether a store may go round the caches. If so, its address is a multiple of 64.
enum class Cache : bool { kKeep, kBypass };

}  // namespace kitchen::cpu::KITCHEN_ISA
