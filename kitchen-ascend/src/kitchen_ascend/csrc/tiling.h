// How a launch cuts tensors of one shape into tiles, and the rows that a core is working on.
#pragma once

#include "reductions.h"

namespace kitchen::npu {

// The rows come in runs along the last leading axis, and a band of rows stays within its run.
struct Tiling {
  Index runs, run, width;
  Index height, pitch;

  KITCHEN_INLINE Index bands_in_run() const { return divide_up(run, static_cast<int>(height)); }
  KITCHEN_INLINE Index bands() const { return runs * bands_in_run(); }

  KITCHEN_INLINE Piece band(Index index) const {
    const Piece rows = piece_of(run, static_cast<int>(height), take_digit(index, bands_in_run()));
    return {index * run + rows.first, rows.count};
  }

  KITCHEN_INLINE Shape shape(Piece rows) const { return {rows.count, static_cast<int>(pitch)}; }
  KITCHEN_INLINE Index tiles_in_band() const { return divide_up(width, static_cast<int>(pitch)); }
  KITCHEN_INLINE Index tiles() const { return bands() * tiles_in_band(); }
};

// One tile, at the same place in each tensor.
class Tile {
  Core& core_;

 public:
  Piece columns, rows;
  Shape shape;

  KITCHEN_INLINE Tile(Core& core, const Tiling& tiling, Index index)
      : core_(core),
        columns(
            piece_of(tiling.width, static_cast<int>(tiling.pitch), index % tiling.tiles_in_band())),
        rows(tiling.band(index / tiling.tiles_in_band())),
        shape(tiling.shape(rows)) {}

  KITCHEN_INLINE Matrix in(const Tensor& tensor) const {
    return Matrix::of(tensor, rows.first).at(0, columns.first);
  }
  KITCHEN_INLINE Vec load(const Matrix& from) const {
    return npu::load(core_, from, shape, columns.count);
  }
  KITCHEN_INLINE Vec load(const Tensor& tensor) const { return load(in(tensor)); }
  KITCHEN_INLINE void store(const Tensor& tensor, Vec x) const {
    npu::store(in(tensor), moved(x), columns.count);
  }
};

// Some rows, for a kernel that passes over them more than once. The first `Held` tiles stay in
// registers, and any others are read again. With an addend, they are the rounded sum of the two.
template <int Held>
class Band {
  Matrix from_, addend_;
  Vec held_[Held];

  KITCHEN_INLINE Vec read(Piece piece, int pitch) const {
    const Shape wanted{shape.rows, pitch};
    Vec x = load(core, from_.at(0, piece.first), wanted, piece.count);
    if (!addend_.present()) {
      return x;
    }
    return rounded(moved(x) + load(core, addend_.at(0, piece.first), wanted, piece.count),
                   from_.dtype);
  }

 public:
  Core& core;
  const Shape shape;
  const Index width;

  KITCHEN_INLINE Band(Core& owner, const Matrix& from, Shape layout, Index columns,
                      const Matrix& addend = {})
      : from_(from), addend_(addend), core(owner), shape(layout), width(columns) {}

  KITCHEN_INLINE Pieces tiles() const { return pieces(width, shape.pitch); }

  // One of `tiles`.
  KITCHEN_INLINE Vec operator[](Piece piece) {
    if (piece.first >= Held * shape.pitch) {
      return read(piece, shape.pitch);
    }
    Vec& held = held_[piece.first / shape.pitch];
    if (held.is_constant()) {
      held = read(piece, shape.pitch);
    }
    return held;
  }

  // Any columns, in a tile of this pitch. Of a row that is longer than a tile it reads no others,
  // which a kernel that works in place may be writing.
  KITCHEN_INLINE Vec part(Piece piece, int pitch) {
    const Index index = piece.first / shape.pitch;
    const Piece around = piece_of(width, shape.pitch, index);
    const bool at_hand = width <= shape.pitch || (index < Held && !held_[index].is_constant());
    if (!at_hand || piece.end() > around.end() || piece.first % kBlock) {
      return read(piece, pitch);
    }
    const Vec whole = (*this)[around];
    const int skipped = static_cast<int>(piece.first - around.first);
    if (skipped == 0 && pitch == shape.pitch) {
      return whole;
    }
    return copy_of(core, window(whole, 0, skipped), {shape.rows, pitch}, piece.count);
  }
};

}  // namespace kitchen::npu
