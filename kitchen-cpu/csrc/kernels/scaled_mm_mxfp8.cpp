// The product of two MXFP8 matrices: `linear` with one part, on the operands decoded to fp32. A
// leaf is a chain of fma over 256 ascending k.
#include "kernels/kernels.h"
#include "kernels/scaled_mm.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using namespace codes;

constexpr int kBlock = Mxfp8::kBlock;
// One transposition gives so many elements of each column.
constexpr int kStep = 16;

// The scale of one block in each lane.
class Scale {
 public:
  KITCHEN_INLINE Scale(Words four, Index place)
      : exponents_(four >> (8 * unsigned(place)) & 0xff) {}

  // Calls `body(i, x)` for a step from `offset` on, in ascending order.
  //
  // Nearly always, all codes and all results are normal numbers. Then a code's bits need only be
  // moved into a bf16, and the scale added to its exponent, which is done for two at once.
  template <class Body>
  KITCHEN_INLINE void decode(const Columns& columns, Index offset, Body body) const {
    Register words[4];
    columns.transpose(words, offset);
    // This turns a NaN into 0, and zero and the subnormals into 2 to 16.
    Bytes lowest = Bytes(exponents_ - 7 <= 246 - 7);
    unrolled<4>([&](int word) KITCHEN_LAMBDA {
      lowest = least(lowest, Bytes(Bytes(words[word]) + Bytes(words[word]) + 2));
    });
    if (any(Ints(lowest <= 16))) [[unlikely]] {
      const Register factor = widen_exponents(exponents_);
      unrolled<kStep>([&](int i) KITCHEN_LAMBDA {
        const Register element = widen_top_byte(Words(words[i / 4]) << (24 - i % 4 * 8));
        body(i, simd::multiply(element, factor));
      });
      return;
    }
    const Words shift = (exponents_ - 7) << 7;
    const auto upper_bytes = [both = Halves(shift | shift << 16)](Halves codes) KITCHEN_LAMBDA {
      return Register((Halves(Shorts(codes) >> 4) & 0x87f0) + both);
    };
    unrolled<4>([&](int word) KITCHEN_LAMBDA {
      const Register even = upper_bytes(Halves(words[word]) << 8);
      const Register odd = upper_bytes(Halves(words[word]));
      body(4 * word, simd::first_of_pair(even));
      body(4 * word + 1, simd::first_of_pair(odd));
      body(4 * word + 2, simd::second_of_pair(even));
      body(4 * word + 3, simd::second_of_pair(odd));
    });
  }

 private:
  Words exponents_;
};

struct Mxfp8Product {
  static constexpr int kBlockBytes = Mxfp8::kBlockBytes;
  static constexpr int kLeafBlocks = 8;
  static constexpr int kLeaf = kLeafBlocks * kBlock;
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
    Words scales[Leaves] = {};
    for (Index index = 0; index < count; ++index) {
      const Index place = index & (kScaleTileBlocks - 1);
      if (place == 0) {
        unrolled<Leaves>([&](int side) KITCHEN_LAMBDA {
          scales[side] = columns.scales(first + side * kLeafBlocks + index);
          ahead.scales();
        });
      }
      for (Index k = index * kBlock; k < (index + 1) * kBlock; k += kStep) {
        unrolled<Leaves>([&](int side) KITCHEN_LAMBDA {
          ahead.codes();
          Scale(scales[side], place)
              .decode(columns, first * kBlock + side * kLeaf + k,
                      [&](int i, Register x) KITCHEN_LAMBDA { body(side, k + i, x); });
        });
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

  // One chain would wait for the latency of fma, so two leaves run side by side.
  template <int Rows>
  static KITCHEN_INLINE void add_leaves(Register (&sums)[Rows], const Left* left,
                                        const Columns& columns, Lookahead ahead) {
    Index first = 0;
    for (; first + 2 * kLeafBlocks <= columns.blocks; first += 2 * kLeafBlocks, left += 2 * Rows) {
      add_side_by_side<2>(sums, left, columns, first, kLeafBlocks, ahead);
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
