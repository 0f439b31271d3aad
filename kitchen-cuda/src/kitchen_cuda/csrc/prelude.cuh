// All that differs between NVRTC and hipRTC. Any other compiler takes the plain C++ here, and must
// declare CUDA's built-in names and `dynamic_shared` beforehand.
#pragma once

#if defined(__HIPCC_RTC__)
#define KITCHEN_INLINE __device__ inline __attribute__((always_inline))
#define KITCHEN_BOUNDS(threads, blocks) __launch_bounds__(threads)
#define KITCHEN_BY_VALUE const
#elif defined(__CUDACC_RTC__)
#define KITCHEN_INLINE __device__ __forceinline__
#define KITCHEN_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
// Without it, indexing a descriptor at run time would copy all parameters to local memory.
#if __CUDA_ARCH__ >= 700
#define KITCHEN_BY_VALUE const __grid_constant__
#else
#define KITCHEN_BY_VALUE const
#endif
// The shared headers use these, which NVRTC lacks.
#define __builtin_fmaf fmaf
#define __builtin_huge_valf() __builtin_bit_cast(float, 0x7f800000u)
#else
#define KITCHEN_BOUNDS(threads, blocks)
#define KITCHEN_BY_VALUE const
#endif

#include "kitchen/storage.h"

namespace kitchen::gpu {

using portable::from_bits;
using portable::fused;
using portable::greater;
using portable::kInfinity;
using portable::kLowest;
using portable::lesser;
using portable::magnitude;
using portable::to_bits;

// On AMD a wave of 64 counts as two warps.
constexpr int kWarp = 32;

#if defined(__HIPCC_RTC__) || defined(__CUDACC_RTC__)
KITCHEN_INLINE char* dynamic_shared() {
  extern __shared__ uint4 shared_words[];
  return reinterpret_cast<char*>(shared_words);
}
#endif

// The value of the lane whose number differs in these bits. All lanes of the warp must call it.
KITCHEN_INLINE float exchange(float value, int lanes) {
#if defined(__HIPCC_RTC__)
  return __shfl_xor(value, lanes, kWarp);
#else
  return __shfl_xor_sync(0xffffffffu, value, lanes);
#endif
}

// Adds the four products of the signed bytes of two words.
KITCHEN_INLINE int add_byte_products(unsigned a, unsigned b, int sum) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 610
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<signed char>(a >> shift) * static_cast<signed char>(b >> shift);
  }
  return sum;
#endif
}

// Trips a device assert, which ends this kernel and all that were queued after it.
KITCHEN_INLINE void fail([[maybe_unused]] const char* message) {
#if defined(__HIPCC_RTC__)
  __builtin_trap();
#else
  __assertfail(message, "kitchen-cuda", 0, "", 1);
#endif
}

KITCHEN_INLINE float widen_half(unsigned short bits, BFloat16) { return widen(BFloat16{bits}); }

KITCHEN_INLINE float widen_half(unsigned short bits, Float16) {
#if defined(__HIPCC_RTC__)
  return __builtin_bit_cast(_Float16, bits);
#elif defined(__CUDACC_RTC__)
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
#else
  return widen(Float16{bits});
#endif
}

// Rounds two numbers into the halves of a word.
template <class T>
KITCHEN_INLINE unsigned narrow_pair(float low, float high) {
  return narrow<T>(low).bits | unsigned{narrow<T>(high).bits} << 16;
}

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
// The instruction makes every NaN 0x7fff. As a signed integer that is above all numbers, so a
// minimum turns it into the canonical one.
template <>
KITCHEN_INLINE unsigned narrow_pair<BFloat16>(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return __vmins2(pair, 0x7fc07fc0u);
}

template <>
KITCHEN_INLINE unsigned narrow_pair<Float16>(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return __vmins2(pair, 0x7e007e00u);
}
#endif

}  // namespace kitchen::gpu
