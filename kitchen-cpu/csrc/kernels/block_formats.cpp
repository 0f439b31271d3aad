// To NVFP4 and MXFP8, and back.
//
// A quantizer takes a row in pieces whose scales fill one register. It first finds the largest
// magnitudes with a block to each lane, and then encodes the piece from the L1 cache.
#include "kernels/block_formats.h"

#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using namespace codes;

// The largest magnitudes of as many blocks as a register has lanes. Magnitudes are ordered as their
// bits are, with NaN above all.
template <int Block, class T>
KITCHEN_INLINE Register largest_magnitudes(const T* source) {
  using Bits = std::conditional_t<sizeof(T) == 4, Integers, Shorts>;
  constexpr int kWords = Block * sizeof(T) / 4;
  constexpr unsigned kSizes = sizeof(T) == 4 ? 0x7fffffff : 0x7fff7fff;
  Bits largest{};
  unrolled<kWords / 4>([&](int step) KITCHEN_LAMBDA {
    Register words[4];
    simd::transpose(words, [=](int lane) KITCHEN_LAMBDA {
      return reinterpret_cast<const BFloat16*>(source + lane * Block) + 8 * step;
    });
    unrolled<4>([&](int i)
                    KITCHEN_LAMBDA { largest = most(largest, Bits(Unsigned(words[i]) & kSizes)); });
  });
  if constexpr (sizeof(T) == 4) {
    return Register(largest);
  } else {
    const Vec both = widen_halves<T>(Halves(most(largest, Shorts(Unsigned(largest) >> 16))));
    return simd::unzip(both.low, both.high).low;
  }
}

// A quantizer's `scales` takes the largest magnitudes, and writes the scales' codes and a factor
// for each block. `ratio` applies a factor, and `write` encodes a register's bytes of ratios.

struct ToNvfp4 : Nvfp4 {
  KITCHEN_INLINE void scales(const Floats& largest, Byte* stored, float* totals) const {
    const Register zero = simd::splat(0.0f);
    Floats ratios;
    unrolled<4>([&](int i) KITCHEN_LAMBDA {
      const Register needed = simd::divide(largest[i], simd::splat(6.0f));
      const Register ratio = simd::divide(needed, simd::splat(tensor_scale));
      ratios[i] = simd::if_at_most(largest[i], zero, zero, ratio);
    });
    codes::write(stored, codes::saturate<Float8E4M3>(ratios), Cache::kKeep);
    // A total of 0 must give codes of 0, as NaN does.
    unrolled<2>([&](int half) KITCHEN_LAMBDA {
      const Vec total = factors(stored + half * Vec::kSize);
      keep(totals + half * Vec::kSize,
           if_at_most(magnitude(total), 0.0f, from_bits(kCanonicalNan), total));
    });
  }

  static KITCHEN_INLINE Register ratio(Register x, Register total) {
    return simd::divide(x, total);
  }

  KITCHEN_INLINE void write(Byte* target, const Floats& ratios) const {
    using Narrow = Byte __attribute__((vector_size(kBytes / 2)));
    // The product brings both codes of a pair into the upper byte.
    const unsigned short gather = hi_first ? 0x1001 : 0x0110;
    const Halves pairs = Halves(codes::saturate<Float4E2M1>(ratios)) * gather >> 8;
    const Narrow packed = __builtin_convertvector(pairs, Narrow);
    std::memcpy(target, &packed, sizeof packed);
  }
};

struct ToMxfp8 : Mxfp8 {
  KITCHEN_INLINE void scales(const Floats& largest, Byte* stored, float* inverses) const {
    Integers exponents[4];
    unrolled<4>([&](int i) KITCHEN_LAMBDA {
      const Integers bits = Integers(largest[i]);
      const Integers zero = bits == 0, nan = bits >= 0x7f800000;
      const Integers exponent =
          most(Integers((Unsigned(bits) + 0x1fffff) >> 23) - 8, Integers{} + 1);
      simd::keep(inverses + i * kLanes,
                 Register((Integers(Unsigned(254 - exponent) << 23) & ~zero) | nan));
      exponents[i] = Integers(Unsigned((exponent & ~zero) | nan) << 24) >> 24;
    });
    codes::write(stored, to_bytes(exponents), Cache::kKeep);
  }

  // In a block of zeros, -0 too gets the code 0.
  static KITCHEN_INLINE Register ratio(Register x, Register inverse) {
    return Register(Integers(simd::multiply(x, inverse)) & ~(Integers(inverse) == 0));
  }

  KITCHEN_INLINE void write(Byte* target, const Floats& ratios) const {
    codes::write(target, codes::saturate<Float8E4M3>(ratios), Cache::kKeep);
  }
};

// The ratios are a step ahead of the codes, which hides the latency of a division.
template <class Format, class T>
[[gnu::noinline]] void encode_blocks(const Format format, const T* source, Index count,
                                     const float* factors, Byte* target) {
  constexpr int kPieceBytes = kBytes * Format::kBlock * sizeof(T);
  const auto divide = [=](Floats& ratios, Index index) KITCHEN_LAMBDA {
    prefetch_ahead<kBytes>(source + index, 2 * kPieceBytes);
    load_floats(ratios, source + index);
    const float* const own = factors + static_cast<std::size_t>(index) / Format::kBlock;
    unrolled<4>([&](int i) KITCHEN_LAMBDA {
      ratios[i] = format.ratio(ratios[i], factor_at<Format::kBlock>(own, i * kLanes));
    });
  };
  Floats ratios, next;
  divide(ratios, 0);
  for (Index index = kBytes; index < count; index += kBytes) {
    divide(next, index);
    format.write(target, ratios);
    target += kBytes * Format::kBlockBytes / Format::kBlock;
    unrolled<4>([&](int i) KITCHEN_LAMBDA { ratios[i] = next[i]; });
  }
  format.write(target, ratios);
}

// Quantizes `width` elements and the zeros after them, as `blocks` blocks, at most `kBytes`.
template <class Format, class T>
KITCHEN_INLINE void quantize_piece(const Format format, const T* source, Index width, Index blocks,
                                   Byte* target, Byte* tile) {
  constexpr int kGroup = kLanes * Format::kBlock, kGroupBytes = kLanes * Format::kBlockBytes;
  const Index whole = width / kGroup, groups = divide_up(blocks, kLanes);
  T last[kGroup];
  Byte last_codes[kGroupBytes], scales[kBytes];
  float factors[kBytes];
  if (whole < groups) {
    std::memset(last, 0, sizeof last);
    std::memcpy(last, source + whole * kGroup, (width - whole * kGroup) * sizeof(T));
  }

  Floats largest = {};
  for (Index group = 0; group < groups; ++group) {
    largest[group] =
        largest_magnitudes<Format::kBlock>(group < whole ? source + group * kGroup : last);
  }
  format.scales(largest, scales, factors);
  if (whole > 0) {
    encode_blocks(format, source, whole * kGroup, factors, target);
  }
  if (whole < groups) {
    encode_blocks(format, last, kGroup, factors + whole * kLanes, last_codes);
    const Index done = whole * kGroupBytes;
    std::memcpy(target + done, last_codes, blocks * Format::kBlockBytes - done);
  }
  for (Index block = 0; block < blocks; block += kScaleTileBlocks, tile += kScaleTileBytes) {
    std::memcpy(tile, scales + block, kScaleTileBlocks);
  }
}

template <class Format>
void quantize(const Format format, const Tensor& x, const Tensor& out, const Tensor& scales) {
  if (out.numel() == 0) {
    return;
  }
  const Index rows = x.shape[kLastAxis - 1], width = x.width();
  const Index blocks = out.width() / Format::kBlockBytes;
  Byte* const stored = reinterpret_cast<Byte*>(scales.data);
  const Index in_whole_tiles = swizzled_offset(rows / kScaleTileRows * kScaleTileRows, 0, blocks);
  std::memset(stored + in_whole_tiles, 0, scales.numel() - in_whole_tiles);
  std::memset(out.data + rows * out.width(), 0, out.numel() - rows * out.width());

  with_float_type(x.dtype, [&]<class T>() {
    parallel_for(rows, width, [&](Index begin, Index end) {
      Rows<T> sources(x);
      for (Index row = begin; row < end; ++row) {
        const T* const source = sources.read(row * x.strides[kLastAxis - 1] * sizeof(T));
        Byte* const target = reinterpret_cast<Byte*>(out.data) + row * out.width();
        for (Index block = 0; block < blocks; block += kBytes) {
          const Index start = block * Format::kBlock;
          quantize_piece(format, source + start, smaller(width - start, kBytes * Format::kBlock),
                         smaller(blocks - block, kBytes), target + block * Format::kBlockBytes,
                         stored + swizzled_offset(row, block, blocks));
        }
      }
    });
  });
}

template <class Format>
void dequantize(const Format format, const Tensor& qx, const Tensor& scales, const Tensor& out) {
  constexpr int kPiece = 128;
  if (out.numel() == 0) {
    return;
  }
  Scratch scratch;
  const BlockMatrix matrix(qx, scales, Format::kBlockBytes, scratch);
  const Cache cache = cache_policy(out, bytes(qx) + bytes(out), out.width());
  with_float_type(out.dtype, [&]<class T>() {
    parallel_for(matrix.rows, out.width(), [&](Index begin, Index end) {
      Rows<Byte> sources(qx);
      for (Index row = begin; row < end; ++row) {
        const Byte* const source = sources.read(row * matrix.stride);
        for (Index block = 0; block < matrix.blocks; block += kPiece) {
          const Index count = smaller(kPiece, matrix.blocks - block);
          const Byte* const from = source + block * Format::kBlockBytes;
          T* const to = reinterpret_cast<T*>(out.data) + row * out.width() + block * Format::kBlock;
          decode_blocks(format, RowScales<kPiece>(matrix, row, block, count), from, count,
                        [to, cache = cache](auto at, Vec values)
                            KITCHEN_LAMBDA { at.store(to, values, cache); });
        }
      }
    });
  });
}

}  // namespace

KITCHEN_KERNEL(quantize_nvfp4) {
  const auto& [x, tensor_scale, out, scales] = first<4>(call.tensors);
  quantize(ToNvfp4{{read_float(tensor_scale), call.scalars[1] != 0}}, x, out, scales);
}

KITCHEN_KERNEL(dequantize_nvfp4) {
  const auto& [qx, tensor_scale, scales, out] = first<4>(call.tensors);
  dequantize(Nvfp4{read_float(tensor_scale), call.scalars[0] != 0}, qx, scales, out);
}

KITCHEN_KERNEL(quantize_mxfp8) {
  const auto& [x, out, scales] = first<3>(call.tensors);
  quantize(ToMxfp8{}, x, out, scales);
}

KITCHEN_KERNEL(dequantize_mxfp8) {
  const auto& [qx, scales, out] = first<3>(call.tensors);
  dequantize(Mxfp8{}, qx, scales, out);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
