// Moves values within and between tiles.
//
// A value for each row of a tile is kept as a "column": a tile with a pitch of one block, whose 8
// elements are equal. An instruction can then spread it along the row.
#pragma once

#include "integers.h"

namespace kitchen::npu {

// A column of this many rows fits a small register.
constexpr int kMostRows = kSmall / kBlock;

// Part of a register. With `spreads`, each row repeats its first block.
struct Window {
  ac::LocalTensor<float> start;
  int pitch;
  bool spreads = false;
};

KITCHEN_INLINE Window window(const Vec& x, int row = 0, int column = 0) {
  return {x.local()[row * x.shape.pitch + column], x.shape.pitch};
}

// One instruction repeats either down the rows or along one of them.
KITCHEN_INLINE void copy_window(const Window& to, const Window& from, int rows, int columns) {
  const uint16_t block_stride = from.spreads ? 0 : 1;
  const int along = columns / kRepeat > rows ? columns / kRepeat : 0;
  for (int row = 0; row < rows && along > 0; ++row) {
    const uint16_t repeat_stride = block_stride * kBlock;
    ac::Copy(to.start[row * to.pitch], from.start[row * from.pitch], uint64_t{kRepeat},
             static_cast<uint8_t>(along), {1, block_stride, kBlock, repeat_stride});
  }
  for (const Piece piece : Pieces{along * kRepeat, columns, kRepeat}) {
    const auto to_blocks = static_cast<uint16_t>(to.pitch / kBlock);
    const auto from_blocks = static_cast<uint16_t>(from.pitch / kBlock);
    ac::Copy(to.start[piece.first], from.start[piece.first * block_stride],
             static_cast<uint64_t>(piece.count), static_cast<uint8_t>(rows),
             {1, block_stride, to_blocks, from_blocks});
  }
  finish_instruction();
}

KITCHEN_INLINE Vec copy_of(Core& core, const Window& from, Shape shape, int columns) {
  const Vec result(core, shape);
  copy_window(window(result), from, shape.rows, columns);
  return result;
}

// Gives each row the value that a column has for it.
KITCHEN_INLINE Vec spread(const Vec& column, int pitch) {
  return copy_of(*column.core, {column.local(), kBlock, true}, {column.shape.rows, pitch}, pitch);
}

// Gives each of so many rows the values of one.
KITCHEN_INLINE Vec repeated(const Vec& row, int rows) {
  if (row.shape.rows == rows) {
    return row;
  }
  return copy_of(*row.core, {row.local(), 0}, {rows, row.shape.pitch}, row.shape.pitch);
}

// Makes a column of `count` elements, from one at a multiple of 8 on. A wider pitch leaves gaps.
KITCHEN_INLINE Vec column_of(const Vec& x, int count, int first = 0, int pitch = kBlock) {
  Vec result(*x.core, {round_up(count, kBlock), pitch});
  const auto blocks = static_cast<uint16_t>(pitch / kBlock);
  ac::Brcb(result.local(), x.local()[first], static_cast<uint8_t>(divide_up(count, kBlock)),
           {blocks, static_cast<uint16_t>(blocks * kBlock)});
  finish_instruction();
  result.shape.rows = count;
  return result;
}

KITCHEN_INLINE void set_row(const Vec& x, int row, float value) {
  ac::Duplicate(window(x, row).start, value, x.shape.pitch);
  finish_instruction();
}

// Row r of `to` gets `count` elements of `from`, `step` apart, from element `first + r` on.
KITCHEN_INLINE void gather_rows(const Window& to, const Vec& from, int rows, int count, int step,
                                int first = 0) {
  const Vec offsets = integer_steps(*from.core, count, step * sizeof(float));
  for (int row = 0; row < rows; ++row) {
    ac::Gather(to.start[row * to.pitch], from.local(), offsets.local<uint32_t>(),
               static_cast<uint32_t>((first + row) * sizeof(float)), count);
  }
  finish_instruction();
}

// Some columns of a tile, as rows.
KITCHEN_INLINE Vec transposed(const Vec& x, Piece columns, int pitch) {
  const Vec result(*x.core, {columns.count, pitch});
  gather_rows(window(result), x, columns.count, x.shape.rows, x.shape.pitch,
              static_cast<int>(columns.first));
  return result;
}

// One of every 2 or every 4 elements. The pitch must be a multiple of a repeat.
KITCHEN_INLINE Vec one_of_every(int group, const Vec& x, int which) {
  const Vec result(*x.core, {x.shape.rows, x.shape.pitch / group});
  const auto pattern = static_cast<uint8_t>((group == 2 ? 1 : 3) + which);
  uint64_t kept = 0;
  ac::GatherMask(result.local(), x.local(), pattern, false, 0,
                 {1, static_cast<uint16_t>(x.count() / kRepeat), kBlock, 0}, kept);
  finish_instruction();
  return result;
}

// Makes a[0], b[0], a[1], b[1] and so on of two tiles, which have half a register each.
class Interleaver {
  Vec offsets_;

 public:
  KITCHEN_INLINE Vec operator()(const Vec& a, const Vec& b) {
    Core& core = *a.core;
    if (offsets_.is_constant()) {
      const Vec index = integer_steps(core, kSmall, 1);
      const Vec first = integer_sum(shifted_left(shifted_right(index, 1), 2),
                                    integer_times(low_bits(index, 1), kTileBytes / 2));
      offsets_ = Vec(core, {1, kTile});
      for (int32_t start = 0; start < kTile; start += kSmall) {
        ac::Adds(offsets_.local<int32_t>()[start], first.local<int32_t>(), 2 * start, kSmall);
      }
    }
    const Vec halves(core, {2, kTile / 2});
    ac::DataCopy(halves.local(), a.local(), a.count());
    ac::DataCopy(window(halves, 1).start, b.local(), b.count());
    finish_instruction();
    const Vec result(core, {a.shape.rows, 2 * a.shape.pitch});
    ac::Gather(result.local(), halves.local(), offsets_.local<uint32_t>(), 0, result.count());
    finish_instruction();
    return result;
  }
};

// 0, 1, 2 and so on along each row, which is at most `kSmall` long.
KITCHEN_INLINE Vec column_numbers(Core& core, Shape shape) {
  return repeated(to_float(integer_steps(core, shape.pitch, 1)), shape.rows);
}

KITCHEN_INLINE Vec row_numbers(Core& core, Shape shape) {
  return spread(column_of(to_float(integer_steps(core, shape.rows, 1)), shape.rows), shape.pitch);
}

}  // namespace kitchen::npu
