// The instructions for integer products that only some CPUs of an instruction set have. They are
// written in assembly, so that the compiler need not be allowed to use them anywhere else.
#pragma once

#include "simd/integers.h"

namespace kitchen::cpu::KITCHEN_ISA::simd {

// `add_quads` adds to each lane the products of its four bytes. Those of `left` are unsigned if
// kQuadOffset is 128. Nothing saturates.
#if defined(KITCHEN_IS_AVX512) || defined(KITCHEN_IS_AVX2)
#define KITCHEN_HAS_QUADS
constexpr int kQuadOffset = 128;

KITCHEN_INLINE void add_quads(Unsigned& sum, Unsigned left, Unsigned right) {
#if defined(KITCHEN_IS_AVX512)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#endif
}
#elif defined(KITCHEN_IS_NEON)
#define KITCHEN_HAS_QUADS
constexpr int kQuadOffset = 0;

KITCHEN_INLINE void add_quads(Unsigned& sum, Unsigned left, Unsigned right) {
  asm volatile(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
               : "+w"(sum)
               : "w"(left), "w"(right));
}
#endif

// AMX has eight tiles. Strides count bytes.
#if defined(KITCHEN_IS_AVX512)
#define KITCHEN_HAS_TILES

KITCHEN_INLINE void configure_tiles(const void* configuration) {
  asm volatile("ldtilecfg (%0)" : : "r"(configuration) : "memory");
}

KITCHEN_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
KITCHEN_INLINE void load_tile(const void* source, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(source), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
KITCHEN_INLINE void store_tile(void* target, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(target), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
KITCHEN_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// Word (r, c) of `Sums` gains, for each k, the products of the signed bytes in word (r, k) of
// `Left` and word (k, c) of `Right`.
template <int Sums, int Left, int Right>
KITCHEN_INLINE void add_tile_product() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}
#endif

}  // namespace kitchen::cpu::KITCHEN_ISA::simd
