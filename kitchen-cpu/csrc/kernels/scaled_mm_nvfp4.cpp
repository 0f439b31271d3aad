// The product of two NVFP4 matrices.
//
// Twice an element is an integer up to 12, so the 16 products of two blocks are summed in integers.
// That sum times both scales is exact in fp32. A leaf adds 32 such terms in ascending order.
#include "kernels/kernels.h"
#include "kernels/scaled_mm.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using namespace codes;

// Twice each element. Those of b are raised by 12, because x86 multiplies unsigned by signed bytes.
constexpr Byte kRaise = 12;
constexpr signed char kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr signed char kRaised[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// One block in each lane.
struct Block {
  Block() = default;

  // From the two words of its codes.
  KITCHEN_INLINE Block(const signed char (&table)[16], Unsigned first, Unsigned second,
                       Register scale)
      : elements{look_up(table, Bytes(first >> 4 & 0x0f0f0f0f)),
                 look_up(table, Bytes(first & 0x0f0f0f0f)),
                 look_up(table, Bytes(second >> 4 & 0x0f0f0f0f)),
                 look_up(table, Bytes(second & 0x0f0f0f0f))},
        scale(scale) {}

  Bytes elements[4];
  Register scale;
};

// Calls `body(index, block)` for `count` blocks from `first` on.
template <class Ahead, class Body>
KITCHEN_INLINE void for_each_block(const Columns& columns, Index first, Index count, Ahead& ahead,
                                   Body body) {
  const auto block = [](auto first, auto second, Unsigned scales, int place) KITCHEN_LAMBDA {
    return Block(kRaised, Unsigned(first), Unsigned(second),
                 widen_top_byte(scales << (24 - 8 * place)));
  };
  Index index = 0;
  for (; index + kScaleTileBlocks <= count; index += kScaleTileBlocks) {
    const Unsigned scales = columns.scales(first + index);
    ahead.scales();
    unrolled<2>([&](int pair) KITCHEN_LAMBDA {
      Register words[4];
      columns.transpose(words, (first + index + 2 * pair) * Nvfp4::kBlockBytes);
      ahead.codes();
      body(index + 2 * pair, block(words[0], words[1], scales, 2 * pair));
      body(index + 2 * pair + 1, block(words[2], words[3], scales, 2 * pair + 1));
    });
  }
  for (int place = 0; index + place < count; ++place) {
    const Index offset = (first + index + place) * Nvfp4::kBlockBytes;
    const Unsigned scales = columns.scales(first + index);
    body(index + place, block(columns.word(offset), columns.word(offset + 4), scales, place));
  }
}

struct Nvfp4Product {
  static constexpr int kBlockBytes = Nvfp4::kBlockBytes;
  static constexpr int kLeafBlocks = 32;

  struct Left {
    unsigned elements[4][kLeafBlocks];
    float scales[kLeafBlocks];       // With the 1/4 that undoes the doubling.
    float corrections[kLeafBlocks];  // These undo the raise.
  };

  struct Right {
    Block halves[2][kLeafBlocks];
  };

  static KITCHEN_INLINE void pack(Left& left, const Byte* source,
                                  const RowScales<kLeafBlocks>& scales, Index count) {
    for (Index index = 0; index < count; index += Vec::kSize) {
      keep(left.scales + index, widen_fp8<Float8E4M3>(scales.bytes + index) * 0.25f);
    }
    const auto decode = [&](const Byte* from, Index index) KITCHEN_LAMBDA {
      const simd::Pair words =
          simd::unzip(load_as<Register>(from), load_as<Register>(from + kBytes));
      const Block block(kDoubled, Unsigned(words.low), Unsigned(words.high),
                        load_as<Register>(left.scales + index));
      const Bytes raise = Bytes{} + kRaise;
      const Integers excess = dot({raise, raise, raise, raise}, block.elements);
      simd::keep(left.corrections + index, simd::multiply(simd::to_floats(-excess), block.scale));
      unrolled<4>([&](int part) KITCHEN_LAMBDA {
        std::memcpy(left.elements[part] + index, &block.elements[part], kBytes);
      });
    };
    Index index = 0;
    for (; index + kLanes <= count; index += kLanes, source += 2 * kBytes) {
      decode(source, index);
    }
    if (index < count) {
      decode(Padded<Byte, 2 * kBytes>(source, (count - index) * kBlockBytes).elements, index);
    }
  }

  static void pack(Right& right, Index half, const Columns& columns) {
    NoLookahead none;
    for_each_block(columns, 0, columns.blocks, none,
                   [blocks = right.halves[half]](Index index, const Block& block)
                       KITCHEN_LAMBDA { blocks[index] = block; });
  }

  template <int Rows>
  static KITCHEN_INLINE void add_block(Register (&sums)[Rows], const Left* left, Index index,
                                       const Block& block) {
    unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
      const auto part = [&](int part) KITCHEN_LAMBDA {
        return Bytes(Unsigned{} + left[row].elements[part][index]);
      };
      const Integers raised = dot(block.elements, {part(0), part(1), part(2), part(3)});
      const Register term =
          simd::fused(simd::to_floats(raised), simd::splat(left[row].scales[index]),
                      simd::splat(left[row].corrections[index]));
      simd::accumulate(sums[row], term, block.scale);
    });
  }

  template <int Rows, Index Pitch>
  [[gnu::noinline]] static void add_tile(float* sums, const Left* left, const Right& right,
                                         Index count) {
    for (int half = 0; half < 2; ++half, sums += kLanes) {
      Register leaf[Rows] = {};
      for (Index index = 0; index < count; ++index) {
        add_block(leaf, left, index, right.halves[half][index]);
      }
      unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
        simd::keep(sums + row * Pitch, simd::add(load_as<Register>(sums + row * Pitch), leaf[row]));
      });
    }
  }

  template <int Rows>
  static KITCHEN_INLINE void add_leaves(Register (&sums)[Rows], const Left* left,
                                        const Columns& columns, Lookahead ahead) {
    for (Index first = 0; first < columns.blocks; first += kLeafBlocks, left += Rows) {
      Register leaf[Rows] = {};
      for_each_block(columns, first, smaller(kLeafBlocks, columns.blocks - first), ahead,
                     [&](Index index, const Block& block)
                         KITCHEN_LAMBDA { add_block(leaf, left, index, block); });
      unrolled<Rows>([&](int row) KITCHEN_LAMBDA { sums[row] = simd::add(sums[row], leaf[row]); });
    }
  }
};

}  // namespace

KITCHEN_KERNEL(scaled_mm_nvfp4) {
  const auto& [a, b, tensor_scale_a, tensor_scale_b, scales_a, scales_b, bias, alpha, out] =
      first<9>(call.tensors);
  const float factor =
      alpha.present() ? read_float(alpha) : read_float(tensor_scale_a) * read_float(tensor_scale_b);
  Scratch scratch;
  const BlockMatrix left(a, scales_a, Nvfp4::kBlockBytes, scratch);
  const BlockMatrix right(b, scales_b, Nvfp4::kBlockBytes, scratch);
  ScaledMm<Nvfp4Product>(left, right, bias, factor, out, scratch).run();
}

}  // namespace kitchen::cpu::KITCHEN_ISA
