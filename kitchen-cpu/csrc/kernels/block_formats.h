// NVFP4 and MXFP8: a matrix of codes with a scale for each block of a row, and how one is decoded.
#pragma once

#include "kernels/small_float_rows.h"
#include "runtime/memory.h"

namespace kitchen::cpu::KITCHEN_ISA {

constexpr Index kScaleTileBytes = kScaleTileRows * kScaleTileBlocks;

// Copies bytes that lie `step` apart, and returns the copy.
inline const codes::Byte* gathered(codes::Byte* target, const codes::Byte* source, Index step,
                                   Index count) {
  for (Index i = 0; i < count; ++i) {
    target[i] = source[i * step];
  }
  return target;
}

// Codes with any strides, and their swizzled scales.
struct BlockMatrix {
  // Scales that are not row-major are copied.
  BlockMatrix(const Tensor& codes, const Tensor& stored, Index block_bytes, Scratch& scratch)
      : codes(codes),
        rows(codes.shape[kLastAxis - 1]),
        blocks(codes.width() / block_bytes),
        block_bytes(block_bytes),
        stride(codes.strides[kLastAxis - 1]),
        scales(reinterpret_cast<const codes::Byte*>(stored.data)) {
    const Index height = stored.shape[kLastAxis - 1], width = stored.width();
    const Index down = stored.strides[kLastAxis - 1], across = stored.step();
    if (across != 1 || (height > 1 && down != width)) {
      codes::Byte* const copy = scratch.take<codes::Byte>(height * width);
      for (Index row = 0; row < height; ++row) {
        gathered(copy + row * width, scales + row * down, across, width);
      }
      scales = copy;
    }
  }

  KITCHEN_INLINE const codes::Byte* codes_at(Index row, Index block) const {
    const Index offset = row * stride + block * block_bytes * codes.step();
    return reinterpret_cast<const codes::Byte*>(codes.data) + offset;
  }

  // Four scales of a row, from a block that is a multiple of 4. The next four lie a tile further.
  KITCHEN_INLINE const codes::Byte* scales_at(Index row, Index block) const {
    return scales + swizzled_offset(row, block, blocks);
  }

  const Tensor& codes;
  Index rows, blocks, block_bytes, stride;
  const codes::Byte* scales;
};

// Some scales of a row, side by side. After them come zeros, or the padding of their last tile.
template <int Size>
struct RowScales {
  KITCHEN_INLINE RowScales(const BlockMatrix& matrix, Index row, Index first, Index count) {
    const codes::Byte* tile = matrix.scales_at(row, first);
    for (Index block = 0; block < count; block += kScaleTileBlocks, tile += kScaleTileBytes) {
      std::memcpy(bytes + block, tile, kScaleTileBlocks);
    }
  }

  codes::Byte bytes[Size] = {};
};

// For the elements from `index` on, the factors of their blocks.
template <int Block>
KITCHEN_INLINE simd::Register factor_at(const float* factors, Index index) {
  return simd::splat(factors[static_cast<std::size_t>(index) / Block]);
}

struct Nvfp4 {
  static constexpr int kBlock = kNvfp4Block;
  static constexpr int kBlockBytes = kBlock / 2;

  float tensor_scale = 1.0f;
  bool hi_first = true;

  // Each of these takes a vector of codes.
  KITCHEN_INLINE Vec factors(const codes::Byte* scales) const {
    return codes::widen_fp8<Float8E4M3>(scales) * tensor_scale;
  }
  KITCHEN_INLINE Vec elements(const codes::Byte* source) const {
    return codes::widen_fp4(source, hi_first);
  }
};

struct Mxfp8 {
  static constexpr int kBlock = kMxfp8Block;
  static constexpr int kBlockBytes = kBlock;

  KITCHEN_INLINE Vec factors(const codes::Byte* scales) const {
    return {codes::widen_exponents(codes::zero_extend(scales)),
            codes::widen_exponents(codes::zero_extend(scales + simd::kLanes))};
  }
  KITCHEN_INLINE Vec elements(const codes::Byte* source) const {
    return codes::widen_fp8<Float8E4M3>(source);
  }
};

// Calls `body(at, values)` for `count` blocks of a row, whose codes are at `source`.
template <int MostBlocks, class Format, class Body>
KITCHEN_INLINE void decode_blocks(const Format format, const RowScales<MostBlocks>& scales,
                                  const codes::Byte* source, Index count, Body body) {
  constexpr int kBlock = Format::kBlock;
  constexpr int kVectorBytes = Vec::kSize * Format::kBlockBytes / kBlock;
  static_assert(MostBlocks % Vec::kSize == 0);
  float factors[MostBlocks];
  for (Index block = 0; block < count; block += Vec::kSize) {
    keep(factors + block, format.factors(scales.bytes + block));
  }
  const auto decoded = [&](const codes::Byte* from, Index index) KITCHEN_LAMBDA {
    const simd::Register low = factor_at<kBlock>(factors, index);
    const simd::Register high =
        Vec::kSize > kBlock ? factor_at<kBlock>(factors, index + simd::kLanes) : low;
    return format.elements(from) * Vec(low, high);
  };
  Index index = 0;
  for (; index + Vec::kSize <= count * kBlock; index += Vec::kSize, source += kVectorBytes) {
    body(Whole{index}, decoded(source, index));
  }
  if (Vec::kSize > kBlock && index < count * kBlock) {
    const Padded<codes::Byte, Vec::kSize> last(source, Format::kBlockBytes);
    body(Tail{index, kBlock}, decoded(last.elements, index));
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
