// Reductions along the rows of tiles, in the order of a row sum (docs/numerics.md): element i joins
// lane i mod 32, and then the lanes fold in halves. The shape of a tile changes no bit.
#pragma once

#include "transfers.h"

namespace kitchen::npu {

template <Op op>
class RowReduction {
  Vec lanes_;

  // A tile of one row may be too long for the stride, which then has no effect.
  KITCHEN_INLINE static uint8_t row_stride(const Vec& x) {
    return static_cast<uint8_t>(x.shape.rows > 1 ? x.shape.pitch / kBlock : 0);
  }

  KITCHEN_INLINE uint8_t rows() const { return static_cast<uint8_t>(lanes_.shape.rows); }

  KITCHEN_INLINE Vec halved(const Vec& x) const {
    const Vec result(*x.core, {x.shape.rows, x.shape.pitch / 2});
    const int lanes = result.shape.pitch;
    issue<op>(result.local(), x.local(), x.local()[lanes], static_cast<uint64_t>(lanes), rows(),
              ac::BinaryRepeatParams{1, 1, 1, row_stride(result), row_stride(x), row_stride(x)});
    return result;
  }

 public:
  KITCHEN_INLINE RowReduction(Core& core, int rows)
      : lanes_(filled(core, {rows, kLanes}, op == Op::kMax ? kLowest : 0.0f)) {}

  KITCHEN_INLINE void take(const Vec& x, int columns) {
    const uint8_t own = row_stride(lanes_);
    for (const Piece piece : pieces(columns, kLanes)) {
      issue<op>(lanes_.local(), lanes_.local(), x.local()[piece.first],
                static_cast<uint64_t>(piece.count), rows(),
                ac::BinaryRepeatParams{1, 1, 1, own, own, row_stride(x)});
    }
  }

  KITCHEN_INLINE void take_products(const Vec& a, const Vec& b, int columns) {
    static_assert(op == Op::kAdd);
    for (const Piece piece : pieces(columns, kLanes)) {
      ac::MulAddDst(
          lanes_.local(), a.local()[piece.first], b.local()[piece.first],
          static_cast<uint64_t>(piece.count), rows(),
          ac::BinaryRepeatParams{1, 1, 1, row_stride(lanes_), row_stride(a), row_stride(b)});
      finish_instruction();
    }
  }

  // Returns a column. Within a block, where no operand can start, a gather shifts the lanes.
  KITCHEN_INLINE Vec result() {
    Core& core = *lanes_.core;
    Vec folded = halved(halved(lanes_));
    lanes_.release();
    const Vec offsets = integer_steps(core, folded.count(), sizeof(float));
    for (int lanes = kBlock / 2; lanes > 0; lanes /= 2) {
      Vec shifted(core, folded.shape);
      ac::Gather(shifted.local(), folded.local(), offsets.local<uint32_t>(),
                 static_cast<uint32_t>(lanes * sizeof(float)), folded.count() - lanes);
      finish_instruction();
      folded = with_vector<op>(folded, shifted);
    }
    const Vec firsts = shifted_left(shifted_right(offsets, 5), 5), column(core, folded.shape);
    ac::Gather(column.local(), folded.local(), firsts.local<uint32_t>(), 0, column.count());
    finish_instruction();
    return column;
  }
};

using RowSum = RowReduction<Op::kAdd>;
// The result is at least `kLowest`.
using RowMax = RowReduction<Op::kMax>;

// The sum of the first `count` elements of a register, in no fixed order, for the scalar unit.
KITCHEN_INLINE float total(const Vec& x, int count) {
  const int whole = count / kRepeat, rest = count % kRepeat;
  const Vec sums(*x.core, {2, kRepeat});
  if (whole > 0) {
    ac::WholeReduceSum(sums.local(), x.local(), kRepeat, whole, 1, 1, kBlock);
    finish_instruction();
  }
  if (rest > 0) {
    ac::WholeReduceSum(sums.local()[whole], x.local()[whole * kRepeat], rest, 1, 1, 1, kBlock);
    finish_instruction();
  }
  const auto result = window(sums, 1).start;
  ac::WholeReduceSum(result, sums.local(), divide_up(count, kRepeat), 1, 1, 1, kBlock);
  finish_instruction();
  return x.core->read(result);
}

KITCHEN_INLINE bool any(const Mask& mask, int count) {
  return total(select(mask, 1.0f, 0.0f), count) > 0.0f;
}

// The padding counts too, so a tile may be finite and still fail this.
KITCHEN_INLINE bool surely_finite(const Vec& x) { return total(x * 0.0f, x.count()) == 0.0f; }

}  // namespace kitchen::npu
