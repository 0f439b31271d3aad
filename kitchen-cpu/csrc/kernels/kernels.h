// How a kernel is defined, and how it names its arguments.
#pragma once

#include "runtime/call.h"

// Begins a kernel, named after its op without any trailing underscore. The build finds each line in
// this folder that starts so, and lists it in kernel_list.h.
#define KITCHEN_KERNEL(name) void name(const Call& call)

namespace kitchen::cpu::KITCHEN_ISA {

// The first N of a call's tensors or scalars, to be named by a structured binding.
template <int N, class T>
KITCHEN_INLINE const T (&first(const T* values))
    [N] { return *reinterpret_cast<const T(*)[N]>(values); }

constexpr Tensor kAbsent{};

}  // namespace kitchen::cpu::KITCHEN_ISA
