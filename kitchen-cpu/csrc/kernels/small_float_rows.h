// What the kernels of fp8, NVFP4 and MXFP8 share in reading their tensors.
#pragma once

#include "kernels/rows.h"
#include "simd/small_floats.h"

namespace kitchen::cpu::KITCHEN_ISA {

// A copy of the last elements of a row, with zeros after them.
template <class T, int Size>
struct Padded {
  KITCHEN_INLINE Padded(const T* source, Index count) {
    std::memcpy(elements, source, count * sizeof(T));
  }

  T elements[Size] = {};
};

// Asks for `Count` elements that a loop along memory will soon reach.
template <int Count, class T>
KITCHEN_INLINE void prefetch_ahead(const T* source, Index bytes_ahead = 2048) {
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(source) + bytes_ahead;
  for (unsigned byte = 0; byte < Count * sizeof(T); byte += 64) {
    simd::prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
