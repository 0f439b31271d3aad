// The product of two MXFP8 matrices: `linear` with one part, on the operands decoded to fp32. A
// leaf is a chain of fma over 256 ascending k.
#include "kernels/kernels.h"
#include "kernels/scaled_mm.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using namespace codes;

constexpr int kBlock = Mxfp8::kBlock;
constexpr int kLeaf = kLeafLength;
constexpr int kLeafBlocks = kLeaf / kBlock;
// One transposition gives so many elements of each column.
constexpr int kStep = 16;

// Nearly always, all codes and all decoded elements are normal numbers. Then a code's bits need
// only be moved into a bf16, and its exponent raised by the scale, which is done for two at once.
constexpr Byte kBias = Float8E4M3::kBias;
constexpr Byte kMostRaise = 254 - 15;

// The scales of one tile of blocks, of each of some leaves.
template <int Leaves>
struct Scales {
  // The tile has `count` blocks, or more.
  KITCHEN_INLINE Scales(const Columns& columns, Index block, Index count) {
    const unsigned present = count < kScaleTileBlocks ? ~(~0u << 8 * count) : ~0u;
    Bytes largest{};
    unrolled<Leaves>([&](int side) KITCHEN_LAMBDA {
      raises[side] = Unsigned(Bytes(columns.scales(block + side * kLeafBlocks)) - kBias) & present;
      largest = most(largest, Bytes(raises[side]));
    });
    usual = Bytes(largest <= kMostRaise);
  }

  KITCHEN_INLINE void next_block() {
    unrolled<Leaves>([&](int side) KITCHEN_LAMBDA { raises[side] >>= 8; });
  }

  Unsigned raises[Leaves];  // The low byte is that of the current block.
  Bytes usual;              // It has a zero if an element could leave the normal numbers.
};

// Calls `body(side, i, x)` for one step of each of some leaves, with i ascending. The first leaf's
// starts at `offset`.
template <int Leaves, class Body>
KITCHEN_INLINE void decode_any_step(const Columns& columns, Index offset,
                                    const Scales<Leaves>& scales, Body body) {
  Register words[Leaves][4], factors[Leaves];
  unrolled<Leaves>([&](int side) KITCHEN_LAMBDA {
    columns.transpose(words[side], offset + side * kLeaf);
    factors[side] = widen_exponents((scales.raises[side] + kBias) & 0xff);
  });
#pragma GCC unroll 1
  for (int word = 0; word < 4; ++word) {
    unrolled<4 * Leaves>([&](int turn) KITCHEN_LAMBDA {
      const int side = turn % Leaves, byte = turn / Leaves;
      const Register element = widen_top_byte(Unsigned(words[side][word]) << (24 - 8 * byte));
      body(side, 4 * word + byte, simd::multiply(element, factors[side]));
    });
  }
}

// The same, in the quick way if it can.
template <int Leaves, class Body>
KITCHEN_INLINE void decode_step(const Columns& columns, Index offset, const Scales<Leaves>& scales,
                                Body body) {
  Register words[Leaves][4];
  Bytes lowest = scales.usual;
  unrolled<Leaves>([&](int side) KITCHEN_LAMBDA {
    columns.transpose(words[side], offset + side * kLeaf);
    // This turns a NaN into 0, and zero and the subnormals into 2 to 16.
    unrolled<4>([&](int word) KITCHEN_LAMBDA {
      const Bytes codes = Bytes(words[side][word]);
      lowest = least(lowest, Bytes(codes + codes + 2));
    });
  });
  if (any(Integers(lowest <= 16))) [[unlikely]] {
    return decode_any_step(columns, offset, scales, body);
  }
  unrolled<4 * Leaves>([&](int turn) KITCHEN_LAMBDA {
    const int side = turn % Leaves, word = turn / Leaves;
    const Unsigned raise = (scales.raises[side] & 0xff) << 7;
    const auto upper_bytes = [both = Halves(raise | raise << 16)](Halves codes) KITCHEN_LAMBDA {
      return Register((Halves(Shorts(codes) >> 4) & 0x87f0) + both);
    };
    const Register even = upper_bytes(Halves(words[side][word]) << 8);
    const Register odd = upper_bytes(Halves(words[side][word]));
    body(side, 4 * word, simd::first_of_pair(even));
    body(side, 4 * word + 1, simd::first_of_pair(odd));
    body(side, 4 * word + 2, simd::second_of_pair(even));
    body(side, 4 * word + 3, simd::second_of_pair(odd));
  });
}

struct Mxfp8Product {
  static constexpr int kBlockBytes = Mxfp8::kBlockBytes;
  static constexpr int kLeafBlocks = KITCHEN_ISA::kLeafBlocks;
  static constexpr int kScales = kLeafBlocks > Vec::kSize ? kLeafBlocks : Vec::kSize;

  struct Left {
    float elements[pitch_for(kLeaf)];
  };

  struct Right {
    float elements[panel_size(kLeaf)];
  };

  // Calls `body(side, k, x)` for `count` blocks of each of some leaves, side by side.
  template <int Leaves, class Ahead, class Body>
  static KITCHEN_INLINE void for_each_element(const Columns& columns, Index first, Index count,
                                              Ahead& ahead, Body body) {
    for (Index tile = 0; tile < count; tile += kScaleTileBlocks) {
      Scales<Leaves> scales(columns, first + tile, count - tile);
      unrolled<Leaves>([&](int) KITCHEN_LAMBDA { ahead.scales(); });
      const Index end = smaller(count, tile + kScaleTileBlocks) * kBlock;
      for (Index start = tile * kBlock; start < end; start += kBlock, scales.next_block()) {
#pragma GCC unroll 1
        for (Index k = start; k < start + kBlock; k += kStep) {
          unrolled<Leaves>([&](int) KITCHEN_LAMBDA { ahead.codes(); });
          decode_step(columns, first * kBlock + k, scales,
                      [&](int side, int i, Register x) KITCHEN_LAMBDA { body(side, k + i, x); });
        }
      }
    }
  }

  static KITCHEN_INLINE void pack(Left& left, const Byte* source, const RowScales<kScales>& scales,
                                  Index count) {
    decode_blocks(Mxfp8{}, scales, source, count,
                  [&](auto at, Vec values) KITCHEN_LAMBDA { at.keep(left.elements, values); });
  }

  static void pack(Right& right, Index half, const Columns& columns) {
    NoLookahead none;
    for_each_element<1>(columns, 0, columns.blocks, none,
                        [lanes = right.elements + half * kLanes](int, Index k, Register x)
                            KITCHEN_LAMBDA { simd::keep(lanes + k * Vec::kSize, x); });
  }

  template <int Rows, Index Pitch>
  [[gnu::noinline]] static void add_tile(float* sums, const Left* left, const Right& right,
                                         Index count) {
    Tile<Rows> tile{};
    tile.template add_products<pitch_for(kLeaf)>(
        {reinterpret_cast<const float*>(left), 1, right.elements, Vec::kSize, count * kBlock});
    tile.each([=](Index row, Vec& leaf)
                  KITCHEN_LAMBDA { keep(sums + row * Pitch, load(sums + row * Pitch) + leaf); });
  }

  template <int Leaves, int Rows>
  static KITCHEN_INLINE void add_side_by_side(Register (&sums)[Rows], const Left* left,
                                              const Columns& columns, Index first, Index count,
                                              Lookahead& ahead) {
    Register leaves[Leaves][Rows] = {};
    for_each_element<Leaves>(
        columns, first, count, ahead, [&](int side, Index k, Register x) KITCHEN_LAMBDA {
          unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
            simd::accumulate(leaves[side][row], simd::splat(left[side * Rows + row].elements[k]),
                             x);
          });
        });
    unrolled<Leaves * Rows>([&](int i) KITCHEN_LAMBDA {
      sums[i % Rows] = simd::add(sums[i % Rows], leaves[i / Rows][i % Rows]);
    });
  }

  // The chains of one or two rows would wait for the latency of fma, so two leaves run side by
  // side.
  template <int Rows>
  static KITCHEN_INLINE void add_leaves(Register (&sums)[Rows], const Left* left,
                                        const Columns& columns, Lookahead ahead) {
    Index first = 0;
    if constexpr (Rows <= 2) {
      for (; first + 2 * kLeafBlocks <= columns.blocks;
           first += 2 * kLeafBlocks, left += 2 * Rows) {
        add_side_by_side<2>(sums, left, columns, first, kLeafBlocks, ahead);
      }
    }
    for (; first < columns.blocks; first += kLeafBlocks, left += Rows) {
      const Index count = smaller(kLeafBlocks, columns.blocks - first);
      add_side_by_side<1>(sums, left, columns, first, count, ahead);
    }
  }
};

}  // namespace

KITCHEN_KERNEL(scaled_mm_mxfp8) {
  const auto& [a, b, scales_a, scales_b, bias, out] = first<6>(call.tensors);
  Scratch scratch;
  const BlockMatrix left(a, scales_a, Mxfp8::kBlockBytes, scratch);
  const BlockMatrix right(b, scales_b, Mxfp8::kBlockBytes, scratch);
  ScaledMm<Mxfp8Product>(left, right, bias, 1.0f, out, scratch).run();
}

}  // namespace kitchen::cpu::KITCHEN_ISA
