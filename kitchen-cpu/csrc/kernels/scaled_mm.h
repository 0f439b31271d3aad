// The product `a @ b.T` of two matrices in a block format.
//
// k is cut into leaves. Each is a chain of fma from +0, and they add left to right onto +0. Lanes
// run across the rows of b, which are the columns of the result. With few rows of a, b goes from
// memory through the registers once. With many, it is decoded into panels, a leaf at a time.
//
// A `Product` says how to make a leaf:
//   kBlockBytes, kLeafBlocks    the size of a block, and the blocks in a leaf
//   Left, pack(Left&, ...)      a leaf of one row of a, decoded. All zero bytes are a row of zeros.
//   Right, pack(Right&, ...)    a leaf of one vector of columns, decoded a register at a time
//   add_tile<Rows>              adds the product of some Lefts and a Right to their sums
//   add_leaves<Rows>            adds all leaves for one register of columns, decoding as it goes
#pragma once

#include "kernels/block_formats.h"
#include "kernels/column_sums.h"
#include "kernels/matrix.h"
#include "kernels/result_blocks.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Some blocks of as many rows of b as a register has lanes. Past the last row, lanes repeat it.
class Columns {
 public:
  // Codes that are not adjacent go through `spare`.
  KITCHEN_INLINE Columns(const BlockMatrix& b, Index first_row, Index first_block, Index count,
                         Buffer<codes::Byte>& spare)
      : blocks(count),
        quarter_(first_row / 32 % 4),
        scales_(b.scales_at(first_row - 32 * quarter_, first_block)) {
    const Index step = b.codes.step(), length = count * b.block_bytes;
    for (int lane = 0; lane < simd::kLanes; ++lane) {
      rows_[lane] = b.codes_at(smaller(first_row + lane, b.rows - 1), first_block);
      if (step != 1) [[unlikely]] {
        rows_[lane] = gathered(spare.get() + lane * length, rows_[lane], step, length);
      }
    }
  }

  // Lane i of `words[w]` becomes word w of the 16 bytes at `offset` in row i.
  KITCHEN_INLINE void transpose(simd::Register (&words)[4], Index offset) const {
    simd::transpose(words, [&](int lane) KITCHEN_LAMBDA {
      return reinterpret_cast<const BFloat16*>(rows_[lane] + offset);
    });
  }

  KITCHEN_INLINE simd::Unsigned word(Index offset) const {
    unsigned words[simd::kLanes];
    for (int lane = 0; lane < simd::kLanes; ++lane) {
      words[lane] = simd::load_as<unsigned>(rows_[lane] + offset);
    }
    return simd::load_as<simd::Unsigned>(words);
  }

  // The scales of four blocks, of which the first is a multiple of 4. In a tile, each 16 bytes hold
  // those of four rows that lie 32 apart.
  KITCHEN_INLINE simd::Unsigned scales(Index block) const {
    simd::Register quarters[4];
    simd::transpose(quarters, [tile = scales_ + block * kScaleTileRows](int lane) KITCHEN_LAMBDA {
      return reinterpret_cast<const BFloat16*>(tile + 16 * lane);
    });
    return simd::Unsigned(quarters[quarter_]);
  }

  const Index blocks;

 private:
  Index quarter_;
  const codes::Byte* rows_[simd::kLanes];
  const codes::Byte* scales_;
};

// While a register of columns is in use, asks for the codes of the next one, and for its share of
// the scales of the next 128 rows. Both lie in one run of memory, unless b has gaps.
class Lookahead {
 public:
  KITCHEN_INLINE Lookahead(const BlockMatrix& b, Index first_row)
      : codes_(reinterpret_cast<std::uintptr_t>(b.codes.data) +
               (first_row + simd::kLanes) * b.stride),
        scales_(reinterpret_cast<std::uintptr_t>(b.scales) +
                (first_row + kScaleTileRows) * round_up(b.blocks, kScaleTileBlocks)) {}

  // After each `Columns::transpose`.
  KITCHEN_INLINE void codes() { fetch<16 * simd::kLanes>(codes_); }
  // After each `Columns::scales`.
  KITCHEN_INLINE void scales() { fetch<kScaleTileBlocks * simd::kLanes>(scales_); }

 private:
  template <int Bytes>
  static KITCHEN_INLINE void fetch(std::uintptr_t& next) {
    prefetch_ahead<Bytes>(reinterpret_cast<const char*>(next), 0);
    next += Bytes;
  }

  std::uintptr_t codes_, scales_;
};

// For b that is in the cache already.
struct NoLookahead {
  KITCHEN_INLINE void codes() {}
  KITCHEN_INLINE void scales() {}
};

// out = fma(a @ b.T, factor, bias), or without a bias the plain product with the factor.
template <class Product>
class ScaledMm {
 public:
  ScaledMm(const BlockMatrix& a, const BlockMatrix& b, const Tensor& bias, float factor,
           const Tensor& out, Scratch& scratch)
      : a_(a), b_(b), out_(out), factor_(factor), leaves_(divide_up(a.blocks, kLeafBlocks)) {
    if (bias.present()) {
      bias_ = scratch.take(b.rows);
      widen_row(bias_, bias.data, bias.dtype, bias.step(), b.rows);
    }
  }

  void run() const {
    if (out_.numel() == 0) {
      return;
    }
    Index live = a_.rows;
    while (live > 1 && a_.rows <= kMostPaddedRows && is_padding(live - 1)) {
      --live;
    }
    if (live > kFewRows) {
      return run_many_rows();
    }
    unrolled<kFewRows>([&](auto index) {
      if (index + 1 == live) {
        run_few_rows<index + 1>();
      }
    });
  }

 private:
  using Byte = codes::Byte;
  using Left = typename Product::Left;
  using Right = typename Product::Right;

  static constexpr Index kLeafBlocks = Product::kLeafBlocks;
  static constexpr Index kLeafBytes = kLeafBlocks * Product::kBlockBytes;
  static constexpr int kFewRows = 4;
  // The quantizers pad to 16 or 32 rows.
  static constexpr Index kMostPaddedRows = 32;
  // The sums of a block of the result take about 1 MiB.
  static constexpr Index kBlockRows = 1024;
  static constexpr Index kPitch = pitch_for(kBlockColumns);

  Index blocks_in(Index leaf) const { return smaller(kLeafBlocks, a_.blocks - leaf * kLeafBlocks); }

  // Whether all bytes of a row of a are zero.
  bool is_padding(Index row) const {
    const Byte* const bytes = a_.codes_at(row, 0);
    const Index width = a_.codes.width();
    // Each byte equals the next, and the first is zero.
    if (width == 0 || a_.codes.step() != 1 || *bytes || std::memcmp(bytes, bytes + 1, width - 1)) {
      return false;
    }
    unsigned scales = 0;
    const Byte* tile = a_.scales_at(row, 0);
    for (Index block = 0; block < a_.blocks; block += kScaleTileBlocks, tile += kScaleTileBytes) {
      scales |= simd::load_as<unsigned>(tile);
    }
    return scales == 0;
  }

  [[gnu::noinline]] void pack_left(Left& left, Index row, Index leaf) const {
    const Index first = leaf * kLeafBlocks, count = blocks_in(leaf);
    const Byte* source = a_.codes_at(row, first);
    Byte spare[kLeafBytes];
    if (a_.codes.step() != 1) {
      source = gathered(spare, source, a_.codes.step(), count * Product::kBlockBytes);
    }
    Product::pack(left, source, {a_, row, first, count}, count);
  }

  [[gnu::noinline]] void finish(Index row, Index first, Index count, const float* sums) const {
    with_float_type(out_.dtype, [&]<class T>() {
      T* const target = reinterpret_cast<T*>(out_.data) + row * b_.rows + first;
      const float* const bias = bias_ ? bias_ + first : nullptr;
      for_each_vector(count, [=, factor = factor_](auto at) KITCHEN_LAMBDA {
        const Vec sum = at.load(sums);
        at.store(target, bias ? fused(sum, factor, at.load(bias)) : sum * factor);
      });
    });
  }

  // Returns whether all the sums are finite. `left` has the rows of each leaf in turn.
  template <int Rows>
  [[gnu::noinline]] bool multiply_few_rows(const Left* left, Index first, Index count,
                                           float* sums) const {
    Buffer<Byte> spare(simd::kLanes * b_.codes.width());
    simd::Integers not_finite{};
    for (Index column = 0; column < count; column += simd::kLanes) {
      simd::Register totals[Rows] = {};
      Product::add_leaves(totals, left, Columns(b_, first + column, 0, b_.blocks, spare),
                          Lookahead(b_, first + column));
      unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
        simd::keep(sums + row * kPitch + column, totals[row]);
        not_finite |= (simd::Integers(totals[row]) & 0x7f800000) == 0x7f800000;
      });
    }
    return !codes::any(not_finite);
  }

  // The rows after the first `Rows` are padding. Their sums are +0 unless b has a NaN or an
  // infinity, and that shows in the other rows.
  template <int Rows>
  void run_few_rows() const {
    const Index work = Vec::kSize * (b_.codes.width() + a_.rows);
    parallel_for(divide_up(b_.rows, Vec::kSize), work, [&](Index begin, Index end) {
      Scratch scratch;
      Left* const left = scratch.take<Left>(leaves_ * Rows);
      float* const sums = scratch.take((Rows + 1) * kPitch);
      float* const padding = sums + Rows * kPitch;
      for (Index index = 0; index < leaves_ * Rows; ++index) {
        pack_left(left[index], index % Rows, index / Rows);
      }
      const Index last = smaller(end * Vec::kSize, b_.rows);
      for (Index first = begin * Vec::kSize; first < last; first += kBlockColumns) {
        const Index count = smaller(kBlockColumns, last - first);
        if (multiply_few_rows<Rows>(left, first, count, sums) || a_.rows == Rows) {
          clear(padding, kBlockColumns);
        } else {
          Buffer<Left> zeros(leaves_);
          std::memset(zeros.get(), 0, leaves_ * sizeof(Left));
          multiply_few_rows<1>(zeros.get(), first, count, padding);
        }
        for (Index row = 0; row < a_.rows; ++row) {
          finish(row, first, count, sums + smaller(row, Rows) * kPitch);
        }
      }
    });
  }

  struct Workspace {
    Left* left;
    Right* right;
    float* sums;
    Buffer<Byte> spare{simd::kLanes * kLeafBytes};
  };

  // The codes of one leaf of some rows.
  Matrix codes_of(const BlockMatrix& matrix, Index first, Index count, Index leaf) const {
    const Byte* const start = matrix.codes_at(first, leaf * kLeafBlocks);
    return {reinterpret_cast<char*>(const_cast<Byte*>(start)),
            DType::kUInt8,
            {count, matrix.stride},
            {blocks_in(leaf) * Product::kBlockBytes, matrix.codes.step()}};
  }

  void multiply_block(Index top, Index height, Index first, Index width, Workspace& own) const {
    // The next leaf of b is fetched during so many rows. Earlier, it would be crowded out again.
    constexpr Index kRowsAhead = 48;
    const Index panels = divide_up(width, Vec::kSize);
    for (Index leaf = 0; leaf < leaves_; ++leaf) {
      const Index count = blocks_in(leaf);
      for (Index half = 0; half < 2 * panels; ++half) {
        const Columns columns(b_, first + half * simd::kLanes, leaf * kLeafBlocks, count,
                              own.spare);
        Product::pack(own.right[half / 2], half % 2, columns);
      }
      Prefetcher next_right;
      bool fetches = leaf + 1 == leaves_;
      for_each_tile(height, [&]<int Rows>(Tile<Rows>, Index row) {
        const Index real = smaller(Rows, height - row), after = height - row - real;
        float* const sums = own.sums + row * kPitch;
        for (Index index = 0; index < real; ++index) {
          pack_left(own.left[index], top + row + index, leaf);
        }
        std::memset(own.left + real, 0, (Rows - real) * sizeof(Left));
        if (leaf == 0) {
          clear(sums, Rows * kPitch);
        }
        if (after < kRowsAhead && !std::exchange(fetches, true)) {
          next_right = {codes_of(b_, first, width, leaf + 1),
                        divide_up(height - row, kTileRows) * panels};
        }
        Prefetcher next_left;
        if (after > 0) {
          next_left = {codes_of(a_, top + row + Rows, smaller(kTileRows, after), leaf), panels};
        }
        for (Index panel = 0; panel < panels; ++panel) {
          float* const tile = sums + panel * Vec::kSize;
          next_left.step();
          next_right.step();
          unrolled<Rows>([&](int index) KITCHEN_LAMBDA { Whole{index * kPitch}.prefetch(tile); });
          Product::template add_tile<Rows, kPitch>(tile, own.left, own.right[panel], count);
        }
        for (Index index = 0; leaf + 1 == leaves_ && index < real; ++index) {
          finish(top + row + index, first, width, sums + index * kPitch);
        }
      });
    }
    for (Index row = 0; leaves_ == 0 && row < height; ++row) {
      clear(own.sums, kPitch);
      finish(top + row, first, width, own.sums);
    }
  }

  void run_many_rows() const {
    const Index threads = threads_for(out_.numel() * (a_.blocks + 1));
    const Blocks blocks = choose_blocks(a_.rows, b_.rows, 1, kBlockRows, threads);
    Tasks tasks(blocks.rows.count * blocks.columns.count);
    tasks.run(threads, [&] {
      Scratch scratch;
      Workspace own{scratch.take<Left>(kTileRows), scratch.take<Right>(kBlockColumns / Vec::kSize),
                    scratch.take(blocks.rows.longest() * kPitch)};
      for (Index task; tasks.take(task);) {
        const Index down = task / blocks.columns.count, across = task % blocks.columns.count;
        const Index top = blocks.rows.edge(down), first = blocks.columns.edge(across);
        multiply_block(top, blocks.rows.edge(down + 1) - top, first,
                       blocks.columns.edge(across + 1) - first, own);
      }
    });
  }

  const BlockMatrix &a_, &b_;
  const Tensor& out_;
  float factor_;
  Index leaves_;
  float* bias_ = nullptr;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
