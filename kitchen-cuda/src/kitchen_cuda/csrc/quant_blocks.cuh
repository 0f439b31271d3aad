// NVFP4 and MXFP8, which have a scale for each block of a row. Two or four neighbouring threads
// share a block.
#pragma once

#include "quant_scales.cuh"

namespace kitchen::gpu {

struct BlockScaled {
  Tensor values, codes;
  Tensor scales;        // A column of their bytes.
  Tensor tensor_scale;  // Of NVFP4.
  Stretches stretches;
  bool high_first;  // Of NVFP4: the even element of a pair is in the high four bits.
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

// Without a sign, a division by a power of two is one shift.
template <class Format>
KITCHEN_INLINE Index scale_offset(Index row, Run run) {
  constexpr unsigned long long kBlock = Format::kBlock;
  return swizzled_offset(row, run.first / kBlock, run.width / kBlock);
}

// The stretches cover the scales with their padding, where blocks of zeros give the scale 0.
template <class Format>
KITCHEN_INLINE void quantize_blocks(const BlockScaled& call) {
  const Stretch stretch(call.stretches);
  const Index row = stretch.row;
  const Index given = row < height(call.values) ? call.values.width() : 0;
  const Index stored = row < height(call.codes) ? call.codes.width() * (8 / Format::kBits) : 0;
  const auto values = Row<Any>::of(call.values, given > 0 ? row : 0);
  const auto codes = Row<Any>::of(call.codes, stored > 0 ? row : 0);
  const Format format(call);
  const auto fetch = [&](Run run) { return run.within(given).fetch(values); };
  stretch.each(fetch, [&](Run run, Fetched fetched) {
    const Lanes<kRun> x = fetched.as(values.dtype);
    const unsigned char scale =
        format.scale(largest_in_warp(largest_of(0.0f, x), Format::kBlock / kRun));
    if (run.first < run.width && run.first % Format::kBlock == 0) {
      call.scales.data[scale_offset<Format>(row, run)] = static_cast<char>(scale);
    }
    run.within(stored).store(codes, format.encode(x, scale));
  });
}

template <class Format>
KITCHEN_INLINE void dequantize_blocks(const BlockScaled& call) {
  struct Stored {
    Codes<Format::kBits> codes;
    unsigned char scale;
  };
  const Stretch stretch(call.stretches);
  const Row<Any> codes = stretch.in(call.codes), values = stretch.in(call.values);
  const Format format(call);
  const auto fetch = [&](Run run) -> Stored {
    if (run.first >= run.width) {
      return {};
    }
    const Index place = scale_offset<Format>(stretch.row, run);
    return {run.codes<Format::kBits>(codes),
            static_cast<unsigned char>(call.scales.data[row_offset(call.scales, place)])};
  };
  stretch.each(fetch, [&](Run run, Stored stored) {
    run.store(values, format.decode(stored.codes, stored.scale));
  });
}

}  // namespace kitchen::gpu
