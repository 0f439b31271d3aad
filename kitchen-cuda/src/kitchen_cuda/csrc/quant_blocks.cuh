// NVFP4 and MXFP8, which have a scale for each block of a row. A thread takes one run, so two or
// four neighbours share a block.
#pragma once

#include "quant_scales.cuh"

namespace kitchen::gpu {

struct BlockScaled {
  Tensor values, codes;
  Tensor scales;        // A column of their bytes.
  Tensor tensor_scale;  // Of NVFP4.
  bool high_first;      // Likewise: the even element of a pair is in the high four bits.
};

struct Nvfp4 {
  static constexpr int kBlock = kNvfp4Block, kBits = 4;

  float tensor_scale;
  bool high_first;

  KITCHEN_INLINE explicit Nvfp4(const BlockScaled& call)
      : tensor_scale(only_element(call.tensor_scale)), high_first(call.high_first) {}

  KITCHEN_INLINE unsigned char scale(float size) const {
    return nvfp4_scale(size, tensor_scale).bits;
  }

  KITCHEN_INLINE Codes<4> encode(Lanes<kRun> x, unsigned char scale) const {
    const float total = tensor_scale * widen(Float8E4M3{scale});
    return ordered(Codes<4>::of([&](int i) { return nvfp4_code(x[i], total).bits; }));
  }

  KITCHEN_INLINE Lanes<kRun> decode(Codes<4> stored, unsigned char scale) const {
    const Codes<4> codes = ordered(stored);
    const float total = tensor_scale * widen(Float8E4M3{scale});
    return Lanes<kRun>::of([&](int i) { return widen(Float4E2M1{codes[i]}); }) * total;
  }

  KITCHEN_INLINE Codes<4> ordered(Codes<4> codes) const {
    const unsigned word = codes.raw.word[0];
    return {{{high_first ? (word & 0x0f0f0f0fu) << 4 | (word >> 4 & 0x0f0f0f0fu) : word}}};
  }
};

struct Mxfp8 {
  static constexpr int kBlock = kMxfp8Block, kBits = 8;

  KITCHEN_INLINE explicit Mxfp8(const BlockScaled&) {}

  KITCHEN_INLINE unsigned char scale(float size) const { return mxfp8_scale(size).bits; }

  KITCHEN_INLINE Codes<8> encode(Lanes<kRun> x, unsigned char scale) const {
    return Codes<8>::of([&](int i) { return mxfp8_code(x[i], Float8E8M0{scale}).bits; });
  }

  KITCHEN_INLINE Lanes<kRun> decode(Codes<8> codes, unsigned char scale) const {
    const auto values = Lanes<kRun>::of([&](int i) { return widen(Float8E4M3{codes[i]}); });
    return values * widen(Float8E8M0{scale});
  }
};

KITCHEN_INLINE Index height(const Tensor& matrix) { return matrix.shape[kRank - 2]; }

// The grid covers the scales with their padding, where blocks of zeros give the scale 0.
template <class Format>
KITCHEN_INLINE void quantize_blocks(const BlockScaled& call) {
  const Index width = call.codes.width() * (8 / Format::kBits), blocks = width / Format::kBlock;
  const Index padded_blocks = (blocks + kScaleTileBlocks - 1) / kScaleTileBlocks * kScaleTileBlocks;
  const NumberedRun place(thread_in_grid(), height(call.codes), padded_blocks * Format::kBlock);
  const bool given = place.row < height(call.values);
  const Run source{place.first, given ? call.values.width() : 0};
  const Fetched fetched = source.fetch(Row<Any>::of(call.values, given ? place.row : 0));
  const Format format(call);
  const Lanes<kRun> x = fetched.as(call.values.dtype);
  const unsigned char scale =
      format.scale(largest_in_warp(largest_of(0.0f, x), Format::kBlock / kRun));
  if (place.first % Format::kBlock == 0) {
    call.scales.data[swizzled_offset(place.row, place.first / Format::kBlock, blocks)] =
        static_cast<char>(scale);
  }
  if (place.width > 0) {
    Run{place.first, width}.store(place.in(call.codes), format.encode(x, scale));
  }
}

template <class Format>
KITCHEN_INLINE void dequantize_blocks(const BlockScaled& call) {
  const NumberedRun run(thread_in_grid(), height(call.values), call.values.width());
  if (run.width == 0) {
    return;
  }
  const auto codes = run.codes<Format::kBits>(run.in(call.codes));
  const Index place =
      swizzled_offset(run.row, run.first / Format::kBlock, run.width / Format::kBlock);
  const auto scale = static_cast<unsigned char>(call.scales.data[row_offset(call.scales, place)]);
  run.store(run.in(call.values), Format(call).decode(codes, scale));
}

}  // namespace kitchen::gpu
