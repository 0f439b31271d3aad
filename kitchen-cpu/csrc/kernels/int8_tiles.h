// The register tiles of an integer product: some rows of the left operand, whose words are
// broadcast, times a panel of the right, which holds one vector of columns for each word.
#pragma once

#include "kernels/matrix.h"
#include "kernels/tile.h"
#include "simd/dots.h"

namespace kitchen::cpu::KITCHEN_ISA {

// All sizes count words of 32 bits.
struct WordOperands {
  const std::uint32_t* left;
  const std::uint32_t* panel;
  Index panel_pitch;  // To the next panel, for a tile that is wider than one.
  Index length;
};

// A tile in vector registers.
template <class Dots>
struct VectorTiles {
  using Engine = Dots;
  static constexpr Index kRows = kTileRows;
  static constexpr Index kColumns = Vec::kSize;

  // Stores the sums, or adds them to those that are there.
  template <Index LeftPitch>
  KITCHEN_INLINE static void multiply(const WordOperands operands, bool adds, std::uint32_t* sums,
                                      Index sum_pitch) {
    using simd::kLanes, simd::load_as, simd::Unsigned;
    Unsigned low[kRows], high[kRows];
    unrolled<kRows>([&](int row) KITCHEN_LAMBDA { low[row] = high[row] = Unsigned{}; });
    const std::uint32_t *left = operands.left, *right = operands.panel;
    const auto step = [&](int) KITCHEN_LAMBDA {
      const auto first = load_as<Unsigned>(right), second = load_as<Unsigned>(right + kLanes);
      unrolled<kRows>([&](int row) KITCHEN_LAMBDA {
        const Unsigned word = Unsigned{} + load_as<std::uint32_t>(left + row * LeftPitch);
        Engine::add(low[row], word, first);
        Engine::add(high[row], word, second);
      });
      left += 1;
      right += Vec::kSize;
    };
    Index remaining = operands.length;
    for (; remaining >= 4; remaining -= 4) {
      unrolled<4>(step);
    }
    for (; remaining > 0; --remaining) {
      step(0);
    }
    unrolled<kRows>([&](int row) KITCHEN_LAMBDA {
      std::uint32_t* const place = sums + row * sum_pitch;
      simd::keep_as(place, adds ? low[row] + load_as<Unsigned>(place) : low[row]);
      simd::keep_as(place + kLanes,
                    adds ? high[row] + load_as<Unsigned>(place + kLanes) : high[row]);
    });
  }
};

#if defined(KITCHEN_HAS_TILES)
// Four tiles of AMX, each of 16 x 16 sums. A thread may use them while it has one of these.
class MatrixTiles {
 public:
  using Engine = Bytes<0>;
  static constexpr Index kRows = 32;
  static constexpr Index kColumns = 32;

  MatrixTiles() {
    struct alignas(64) {
      std::uint8_t palette = 1, first_row = 0, reserved[14] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } configuration;
    simd::configure_tiles(&configuration);
  }
  MatrixTiles(const MatrixTiles&) = delete;
  MatrixTiles& operator=(const MatrixTiles&) = delete;
  ~MatrixTiles() { simd::release_tiles(); }

  // The length is a multiple of 16.
  template <Index LeftPitch>
  KITCHEN_INLINE static void multiply(const WordOperands operands, bool adds, std::uint32_t* sums,
                                      Index sum_pitch) {
    constexpr Index kWord = sizeof(std::uint32_t);
    const auto quarter = [=](int tile) KITCHEN_LAMBDA {
      return sums + tile / 2 * 16 * sum_pitch + tile % 2 * 16;
    };
    const Index second = 16 / Vec::kSize * operands.panel_pitch + 16 % Vec::kSize;
    unrolled<4>([&](auto tile) KITCHEN_LAMBDA {
      adds ? simd::load_tile<tile>(quarter(tile), sum_pitch * kWord) : simd::clear_tile<tile>();
    });
    for (Index word = 0; word < operands.length; word += 16) {
      const std::uint32_t* const right = operands.panel + word * Vec::kSize;
      simd::load_tile<4>(operands.left + word, LeftPitch * kWord);
      simd::load_tile<6>(right, Vec::kSize * kWord);
      simd::add_tile_product<0, 4, 6>();
      simd::load_tile<7>(right + second, Vec::kSize * kWord);
      simd::add_tile_product<1, 4, 7>();
      simd::load_tile<5>(operands.left + 16 * LeftPitch + word, LeftPitch * kWord);
      simd::add_tile_product<2, 5, 6>();
      simd::add_tile_product<3, 5, 7>();
    }
    unrolled<4>([&](auto tile)
                    KITCHEN_LAMBDA { simd::store_tile<tile>(quarter(tile), sum_pitch * kWord); });
  }
};
#endif

// Copies a matrix of words into `target` with its rows as the columns, `pitch` apart. `pack` only
// moves the bits of fp32.
inline void transpose_words(const std::uint32_t* source, Index rows, Index columns,
                            Index source_pitch, std::uint32_t* target, Index pitch) {
  pack(Matrix::of(reinterpret_cast<const float*>(source), rows, columns, source_pitch).transposed(),
       reinterpret_cast<float*>(target), pitch);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
