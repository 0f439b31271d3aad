// CUDA's built-in names, for compiling the kernels on the host. scheduler.cpp runs their threads.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

// As on a GPU, all is inlined. That spares the sanitizers a great many temporaries.
#define __global__ __attribute__((flatten))
// Blocks run one after another, so they can all have the same memory.
#define __shared__ static

struct Dimensions {
  unsigned x;
};

extern "C" {
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;

char* dynamic_shared();
void emulated_barrier(int line);
float emulated_shuffle(float value, int lanes);
// Ends the launch with an error.
void emulated_fault(const char* kind, const char* detail);
}

inline void __syncthreads(int line = __builtin_LINE()) { emulated_barrier(line); }

inline float __shfl_xor_sync(unsigned mask, float value, int lanes) {
  if (mask != 0xffffffffu) {
    emulated_fault("not emulated", "a shuffle among some lanes");
  }
  return emulated_shuffle(value, lanes);
}

inline void __assertfail(const char* message, const char*, unsigned, const char*, size_t) {
  emulated_fault("device-side assert", message);
}

// A vector is checked whenever it is loaded or stored. Hiding its address keeps the compiler from
// taking the alignment for granted.
template <class Words>
struct alignas(sizeof(Words)) Vector : Words {
  explicit Vector(Words words) : Words(words) {}
  Vector(const Vector& other) : Words(*checked(&other)) {}
  void operator=(const Vector& other) { *const_cast<Words*>(checked(this)) = other; }

  static const Words* checked(const Words* address) {
    asm("" : "+r"(address));
    if (reinterpret_cast<uintptr_t>(address) % sizeof(Words) != 0) {
      emulated_fault("misaligned address", "a vector must start at a multiple of its size");
    }
    return address;
  }
};

struct TwoWords {
  unsigned x, y;
};

struct FourWords {
  unsigned x, y, z, w;
};

using uint2 = Vector<TwoWords>;
using uint4 = Vector<FourWords>;

inline uint2 make_uint2(unsigned x, unsigned y) { return uint2({x, y}); }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
  return uint4({x, y, z, w});
}
