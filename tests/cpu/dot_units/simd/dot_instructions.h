// Stands in for the header of this name: VNNI and AMX as their manual defines them, in plain C++.
// So a CPU without them can run the code that uses them.
#pragma once

#include <cstdlib>

#include "simd/integers.h"

#if defined(KITCHEN_IS_AVX2)
#define KITCHEN_HAS_QUADS
#define KITCHEN_HAS_TILES

namespace kitchen::cpu::KITCHEN_ISA::simd {

constexpr int kQuadOffset = 128;

template <class Left>
inline std::uint32_t quad(std::uint32_t left, std::uint32_t right) {
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<Left>(left >> shift) * static_cast<std::int8_t>(right >> shift);
  }
  return sum;
}

[[gnu::noinline]] inline void add_quads(Unsigned& sum, Unsigned left, Unsigned right) {
  for (int lane = 0; lane < kLanes; ++lane) {
    sum[lane] += quad<std::uint8_t>(left[lane], right[lane]);
  }
}

// Only whole tiles are modelled. Any use before `configure_tiles` faults, as it does on the CPU.
inline thread_local bool configured = false;

inline auto& tile(int index) {
  thread_local std::uint32_t tiles[8][16][16];
  if (!configured) {
    std::abort();
  }
  return tiles[index];
}

inline void configure_tiles(const void* configuration) {
  std::uint8_t whole[64] = {1};
  for (int index = 0; index < 8; ++index) {
    whole[16 + 2 * index] = 64;
    whole[48 + index] = 16;
  }
  configured = std::memcmp(configuration, whole, sizeof whole) == 0;
}

inline void release_tiles() { configured = false; }

template <int Tile>
void load_tile(const void* source, Index stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(tile(Tile)[row], static_cast<const char*>(source) + row * stride, 64);
  }
}

template <int Tile>
void store_tile(void* target, Index stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(static_cast<char*>(target) + row * stride, tile(Tile)[row], 64);
  }
}

template <int Tile>
void clear_tile() {
  std::memset(tile(Tile), 0, sizeof tile(Tile));
}

template <int Sums, int Left, int Right>
[[gnu::noinline]] void add_tile_product() {
  auto &sums = tile(Sums), &left = tile(Left), &right = tile(Right);
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 16; ++column) {
        sums[row][column] += quad<std::int8_t>(left[row][k], right[k][column]);
      }
    }
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA::simd
#endif
