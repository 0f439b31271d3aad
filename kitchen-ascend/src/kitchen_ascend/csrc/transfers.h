// Moves tiles between global memory and registers, in any dtype and with any strides.
//
// The copy engines move bursts of adjacent bytes, each to the start of a block. So rows whose
// elements are adjacent take one copy, and a transposed matrix one copy and a gather. With neither
// stride 1, each element is a burst of its own.
#pragma once

#include "matrix.h"
#include "shapes.h"

namespace kitchen::npu {

// A pitch that is a multiple of this starts each row on a block, in every dtype.
constexpr int kLanes = 32;

using Bytes = ac::LocalTensor<uint8_t>;

// `gap` counts bytes in global memory, and `local_gap` blocks.
KITCHEN_INLINE void copy_bursts(bool inward, const Bytes& local, const Matrix& global, int bursts,
                                Index bytes, Index gap, int local_gap) {
  const auto count = static_cast<uint16_t>(bursts);
  const auto length = static_cast<uint32_t>(bytes);
  const auto far = static_cast<uint32_t>(gap), near = static_cast<uint32_t>(local_gap);
  if (inward) {
    ac::DataCopyPad(local, global.global<uint8_t>(),
                    ac::DataCopyExtParams{count, length, far, near, 0},
                    ac::DataCopyPadExtParams<uint8_t>{false, 0, 0, 0});
  } else {
    ac::DataCopyPad(global.global<uint8_t>(), local,
                    ac::DataCopyExtParams{count, length, near, far, 0});
  }
}

KITCHEN_INLINE void copy_rows(bool inward, const Bytes& local, const Matrix& global, Shape shape,
                              int columns) {
  const int bytes = columns * global.item(), pitch_bytes = shape.pitch * global.item();
  const Index gap = (global.row_stride - columns) * global.item();
  if (gap == 0 && bytes == pitch_bytes) {
    copy_bursts(inward, local, global, 1, shape.rows * bytes, 0, 0);
  } else if (0 <= gap && gap <= 0xffffffff) {
    copy_bursts(inward, local, global, shape.rows, bytes, gap, (pitch_bytes - bytes) / kBlockBytes);
  } else {
    for (int row = 0; row < shape.rows; ++row) {
      copy_bursts(inward, local[row * pitch_bytes], global.at(row, 0), 1, bytes, 0, 0);
    }
  }
}

// The caller frees the buffer.
KITCHEN_INLINE Bytes fetch(Core& core, const Matrix& from, Shape shape, int columns) {
  const Bytes buffer = core.incoming.AllocTensor<uint8_t>();
  copy_rows(true, buffer, from, shape, columns);
  core.incoming.EnQue(buffer);
  return core.incoming.DeQue<uint8_t>();
}

KITCHEN_INLINE void send(Core& core, const Bytes& buffer, const Matrix& to, Shape shape,
                         int columns) {
  core.outgoing.EnQue(buffer);
  Bytes ready = core.outgoing.DeQue<uint8_t>();
  copy_rows(false, ready, to, shape, columns);
  core.outgoing.FreeTensor(ready);
}

// Integers are converted to floats, or else narrowed to 32 bits.
enum class As { kFloats, kIntegers };

KITCHEN_CALLED Vec load_adjacent(Core& core, const Matrix& from, Shape shape, int columns, As as) {
  using Mode = ac::RoundMode;
  Bytes buffer = fetch(core, from, shape, columns);
  Vec tile(core, shape);
  const int count = tile.count();
  if (from.dtype == DType::kFloat16) {
    ac::Cast(tile.local(), buffer.ReinterpretCast<half>(), Mode::CAST_NONE, count);
  } else if (from.dtype == DType::kBFloat16) {
    ac::Cast(tile.local(), buffer.ReinterpretCast<bfloat16_t>(), Mode::CAST_NONE, count);
  } else if (from.dtype == DType::kBool) {
    ac::Cast(tile.local<half>(), buffer, Mode::CAST_NONE, count);
  } else if (from.dtype == DType::kInt64 && as == As::kIntegers) {
    ac::Cast(tile.local<int32_t>(), buffer.ReinterpretCast<int64_t>(), Mode::CAST_NONE, count);
  } else if (from.dtype == DType::kInt64) {
    ac::Cast(tile.local(), buffer.ReinterpretCast<int64_t>(), Mode::CAST_RINT, count);
  } else if (from.dtype == DType::kInt32 && as == As::kFloats) {
    ac::Cast(tile.local(), buffer.ReinterpretCast<int32_t>(), Mode::CAST_RINT, count);
  } else {  // A cast from fp32 to fp32 would do nothing.
    ac::DataCopy(tile.local(), buffer.ReinterpretCast<float>(), count);
  }
  finish_instruction();
  core.incoming.FreeTensor(buffer);
  return from.dtype == DType::kBool ? converted<float, half>(moved(tile), Mode::CAST_NONE) : tile;
}

KITCHEN_CALLED Vec load_strided(Core& core, const Matrix& from, Shape shape, int columns, As as) {
  const Vec tile(core, shape);
  const int most_bursts = kTileBytes / (kLanes * larger(from.item(), 4));
  for (const Piece rows : pieces(shape.rows, from.row_stride == 1 ? kLanes : 1)) {
    for (const Piece piece : pieces(columns, most_bursts)) {
      const Matrix lines = from.at(rows.first, piece.first).transposed();
      gather_rows(window(tile, rows.first, piece.first),
                  load_adjacent(core, lines, {piece.count, kLanes}, rows.count, as), rows.count,
                  piece.count, kLanes);
    }
  }
  return tile;
}

KITCHEN_INLINE Vec load_once(Core& core, const Matrix& from, Shape shape, int columns, As as) {
  return from.step == 1 || columns == 1 ? load_adjacent(core, from, shape, columns, as)
                                        : load_strided(core, from, shape, columns, as);
}

// The first element of each row, as a column.
KITCHEN_CALLED Vec load_column(Core& core, const Matrix& from, int rows, As as = As::kFloats) {
  return column_of(load_once(core, from.transposed(), {1, kLanes}, rows, as), rows);
}

// What is broadcast is read once.
KITCHEN_CALLED Vec load(Core& core, const Matrix& from, Shape shape, int columns,
                        As as = As::kFloats) {
  const int rows = from.row_stride == 0 ? 1 : shape.rows;
  if (from.step == 0 && columns > 1) {
    return repeated(spread(load_column(core, from, rows, as), shape.pitch), shape.rows);
  }
  return repeated(load_once(core, from, {rows, shape.pitch}, columns, as), shape.rows);
}

// Rounds, and gives every NaN the same bits.
KITCHEN_CALLED void store_adjacent(const Matrix& to, Vec x, int columns) {
  Core& core = *x.core;
  const Mask is_number = x == x;
  x = select(is_number, moved(x), portable::from_bits(0x7fc00000));
  const Bytes buffer = core.outgoing.AllocTensor<uint8_t>();
  if (to.dtype == DType::kFloat16) {
    ac::Cast(buffer.ReinterpretCast<half>(), x.local(), ac::RoundMode::CAST_RINT, x.count());
  } else if (to.dtype == DType::kBFloat16) {
    ac::Cast(buffer.ReinterpretCast<bfloat16_t>(), x.local(), ac::RoundMode::CAST_RINT, x.count());
  } else {
    ac::DataCopy(buffer.ReinterpretCast<float>(), x.local(), x.count());
  }
  finish_instruction();
  send(core, buffer, to, x.shape, columns);
}

// A column can go only to an fp32 tensor, in which its rows are whole blocks.
KITCHEN_CALLED void store(const Matrix& to, Vec x, int columns) {
  if (to.step == 1 || columns == 1) {
    store_adjacent(to, moved(x), columns);
  } else if (to.row_stride == 1 && x.shape.rows > 1) {
    for (const Piece piece : pieces(columns, kTile / kLanes)) {
      store_adjacent(to.at(0, piece.first).transposed(), transposed(x, piece, kLanes),
                     x.shape.rows);
    }
  } else {
    for (int row = 0; row < x.shape.rows; ++row) {
      for (const Piece piece : pieces(columns, kTile / kLanes)) {
        const int first = static_cast<int>(row * x.shape.pitch + piece.first);
        store_adjacent(to.at(row, piece.first).transposed(),
                       column_of(x, piece.count, first, kLanes), 1);
      }
    }
  }
}

KITCHEN_INLINE void store_zeros(Core& core, const Matrix& to, Index rows, Index columns) {
  const int pitch = static_cast<int>(smaller<Index>(kTile, round_up(columns, kLanes)));
  for (const Piece piece : pieces(columns, pitch)) {
    for (const Piece some : pieces(rows, smaller(kMostRows, kTile / pitch))) {
      store(to.at(some.first, piece.first), filled(core, {some.count, pitch}, 0.0f), piece.count);
    }
  }
}

KITCHEN_INLINE void store_bits(const Matrix& to, const Vec& x, int count) {
  const Bytes buffer = x.core->outgoing.AllocTensor<uint8_t>();
  ac::DataCopy(buffer.ReinterpretCast<float>(), x.local(), x.count());
  finish_instruction();
  send(*x.core, buffer, to, {1, round_up(count, kLanes)}, count);
}

KITCHEN_INLINE void copy_adjacent(Core& core, const Matrix& to, const Matrix& from, int rows,
                                  int columns) {
  const Shape shape{rows, round_up(columns, kBlockBytes / from.item())};
  Bytes arrived = fetch(core, from, shape, columns);
  const Bytes leaving = core.outgoing.AllocTensor<uint8_t>();
  ac::DataCopy(leaving.ReinterpretCast<float>(), arrived.ReinterpretCast<float>(),
               shape.count() * from.item() / 4);
  finish_instruction();
  core.incoming.FreeTensor(arrived);
  send(core, leaving, to, shape, columns);
}

// Between tensors of one dtype, keeping every bit. There are at most `kMostRows` rows.
KITCHEN_INLINE void copy_bits(Core& core, const Matrix& to, const Matrix& from, int rows,
                              Index columns) {
  if (to.step == 1 && from.step == 1) {
    const int row_bytes = kTileBytes / rows / kBlockBytes * kBlockBytes;
    for (const Piece piece : pieces(columns, row_bytes / from.item())) {
      copy_adjacent(core, to.at(0, piece.first), from.at(0, piece.first), rows, piece.count);
    }
    return;
  }
  for (int row = 0; row < rows; ++row) {
    for (const Piece piece : pieces(columns, kTileBytes / kBlockBytes)) {
      copy_adjacent(core, to.at(row, piece.first).transposed(),
                    from.at(row, piece.first).transposed(), piece.count, 1);
    }
  }
}

}  // namespace kitchen::npu
