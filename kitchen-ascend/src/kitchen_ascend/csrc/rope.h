// RoPE. One launch rotates q and k, and a pair (a, b) with the matrix M becomes
//
//   fma(M01, b, M00 * a),  and  fma(M11, b, M10 * a) if interleaved, else fma(M10, a, M11 * b).
//
// The RMS forms first normalise the row, and round it to its dtype. Where heads share a table, the
// rows of a tile are heads, so one read of the table serves them all.
#pragma once

#include "moments.h"

namespace kitchen::npu {

struct Rotated {
  Tensor x, out;
  Tensor table, sin;  // Entry (0, 0) of each pair's matrix, or its cosine and its sine.
  Tensor scale;
  Tiling tiling;
};

struct Rope {
  Rotated q, k;
  Index offset, pairs, pairs_in_tile;
  Index row_step, column_step;  // Between the entries of a matrix.
  float eps;
  bool interleaved, transposed;
};

struct Pairs {
  Vec a, b;
};

// The matrices of a tile's pairs.
class Table {
  const Rope& call_;
  Core& core_;
  Matrix first_;
  Shape shape_;
  int pairs_;
  Vec packed_, cos_, sin_;

 public:
  KITCHEN_INLINE Table(Core& core, const Rope& call, const Rotated& side, Piece rows, Piece pairs)
      : call_(call),
        core_(core),
        first_(Matrix::of(side.table, rows.first).at(0, pairs.first)),
        shape_{rows.count, static_cast<int>(call.pairs_in_tile)},
        pairs_(pairs.count) {
    const Shape wide{first_.row_stride == 0 ? 1 : rows.count, 4 * shape_.pitch};
    if (side.sin.present()) {
      cos_ = load(core, first_, shape_, pairs_);
      sin_ = load(core, Matrix::of(side.sin, rows.first).at(0, pairs.first), shape_, pairs_);
    } else if (first_.step == 4 && call.row_step * call.column_step == 2 && wide.count() <= kTile) {
      packed_ = load_adjacent(core, first_, wide, 4 * pairs_, As::kFloats);
    }
  }

  KITCHEN_INLINE Vec entry(int r, int c) const {
    const int row = call_.transposed ? c : r, column = call_.transposed ? r : c;
    if (!sin_.is_constant()) {
      return row == column ? cos_ : row == 0 ? -sin_ : sin_;
    }
    const Index distance = row * call_.row_step + column * call_.column_step;
    if (packed_.is_constant()) {
      return load(core_, first_.after(distance), shape_, pairs_);
    }
    return repeated(one_of_every(4, packed_, static_cast<int>(distance)), shape_.rows);
  }
};

class Rotation {
  const Rope& call_;
  const Rotated& side_;
  Piece rows_;
  Band<2> x_;
  Band<1> scale_;
  Matrix out_;
  Vec rstd_;

  // What is rotated, or passed through.
  KITCHEN_INLINE Vec input(Piece columns, int pitch) {
    Vec x = x_.part(columns, pitch);
    if (rstd_.is_constant()) {
      return x;
    }
    return rounded(moved(x) * spread(rstd_, pitch) * (scale_.part(columns, pitch) + 0.0f),
                   side_.x.dtype);
  }

  KITCHEN_INLINE Pairs rotated(const Pairs& x, Piece pairs) const {
    const Table m(x_.core, call_, side_, rows_, pairs);
    const Vec a = fused(m.entry(0, 1), x.b, m.entry(0, 0) * x.a);
    if (call_.interleaved) {
      return {a, fused(m.entry(1, 1), x.b, m.entry(1, 0) * x.a)};
    }
    return {a, fused(m.entry(1, 0), x.a, m.entry(1, 1) * x.b)};
  }

  KITCHEN_INLINE void rotate_interleaved(Piece pairs, Interleaver& interleave) {
    const Piece columns{call_.offset + 2 * pairs.first, 2 * pairs.count};
    Vec x = input(columns, static_cast<int>(2 * call_.pairs_in_tile));
    const Pairs given{one_of_every(2, x, 0), one_of_every(2, x, 1)};
    x.release();
    const Pairs y = rotated(given, pairs);
    store(out_.at(0, columns.first), interleave(y.a, y.b), columns.count);
  }

  KITCHEN_INLINE void rotate_halves(Piece pairs) {
    const int pitch = static_cast<int>(call_.pairs_in_tile);
    const Piece first{call_.offset + pairs.first, pairs.count};
    const Piece second{first.first + call_.pairs, pairs.count};
    const Pairs y = rotated({input(first, pitch), input(second, pitch)}, pairs);
    if (pairs.count == call_.pairs && pairs.count % kBlock == 0) {  // One longer burst is faster.
      Vec both = copy_of(x_.core, window(y.a), {rows_.count, 2 * pitch}, pairs.count);
      copy_window(window(both, 0, pairs.count), window(y.b), rows_.count, pairs.count);
      store(out_.at(0, first.first), moved(both), 2 * pairs.count);
    } else {
      store(out_.at(0, first.first), y.a, pairs.count);
      store(out_.at(0, second.first), y.b, pairs.count);
    }
  }

  KITCHEN_INLINE void pass_through(Index first, Index end) {
    const Matrix x = Matrix::of(side_.x, rows_.first);
    if (!rstd_.is_constant() || x.dtype != out_.dtype) {
      for (const Piece piece : Pieces{first, end, x_.shape.pitch}) {
        store(out_.at(0, piece.first), input(piece, x_.shape.pitch), piece.count);
      }
    } else if (x.address != out_.address) {
      copy_bits(x_.core, out_.at(0, first), x.at(0, first), rows_.count, end - first);
    }
  }

 public:
  KITCHEN_INLINE Rotation(Core& core, const Rope& call, const Rotated& side, Piece rows)
      : call_(call),
        side_(side),
        rows_(rows),
        x_(core, Matrix::of(side.x, rows.first), side.tiling.shape(rows), side.tiling.width),
        scale_(core, Matrix::of(side.scale), x_.shape, x_.width),
        out_(Matrix::of(side.out, rows.first)) {}

  KITCHEN_INLINE void run(Interleaver& interleave) {
    if (side_.scale.present()) {
      rstd_ = Moments::of(x_, false, call_.eps).rstd;
    }
    for (const Piece pairs : pieces(call_.pairs, static_cast<int>(call_.pairs_in_tile))) {
      if (call_.interleaved) {
        rotate_interleaved(pairs, interleave);
      } else {
        rotate_halves(pairs);
      }
    }
    pass_through(0, call_.offset);
    pass_through(call_.offset + 2 * call_.pairs, x_.width);
  }
};

KITCHEN_INLINE void rope(const Rope& call) {
  Core core;
  Interleaver interleave;
  const Index of_q = call.q.tiling.bands();
  for (const Index task : own_tasks(of_q + call.k.tiling.bands())) {
    const Rotated& side = task < of_q ? call.q : call.k;
    Rotation(core, call, side, side.tiling.band(task < of_q ? task : task - of_q)).run(interleave);
  }
}

}  // namespace kitchen::npu
