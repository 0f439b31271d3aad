// The causal softmax. Over the keys that a row sees, with R a row sum:
//
//   e = exp(x - max(x))      y = e / R(e)      grad_x = y * (grad - R(grad, y))
#pragma once

#include "tiling.h"

namespace kitchen::npu {

// Backward, `x` is the stored result. A run of the tiling is the queries of one matrix.
struct Softmax {
  Tensor x, grad, out;
  Tiling tiling;
};

// Which keys a band of queries sees.
class Triangle {
  Vec diagonals_;
  Index seen_by_first_;

 public:
  const Index seen_by_last;

  KITCHEN_INLINE Triangle(Core& core, const Tiling& tiling, Piece rows)
      : diagonals_(column_numbers(core, tiling.shape(rows)) -
                   row_numbers(core, tiling.shape(rows))),
        seen_by_first_(rows.first % tiling.run + 1 + tiling.width - tiling.run),
        seen_by_last(larger<Index>(0, seen_by_first_ + rows.count - 1)) {}

  KITCHEN_INLINE Vec where_seen(Piece piece, Vec x, float otherwise) const {
    if (piece.end() <= seen_by_first_) {
      return x;
    }
    return select(diagonals_ < static_cast<float>(seen_by_first_ - piece.first), moved(x),
                  otherwise);
  }
};

KITCHEN_INLINE void causal_softmax(const Softmax& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Piece rows = call.tiling.band(task);
    const Shape shape = call.tiling.shape(rows);
    const Triangle triangle(core, call.tiling, rows);
    Band<6> x(core, Matrix::of(call.x, rows.first), shape, triangle.seen_by_last);
    RowMax largest(core, rows.count);
    for (const Piece piece : x.tiles()) {
      largest.take(triangle.where_seen(piece, x[piece], kLowest), piece.count);
    }
    const Vec peak = spread(largest.result(), shape.pitch);
    RowSum sum(core, rows.count);
    for (const Piece piece : x.tiles()) {
      sum.take(triangle.where_seen(piece, portable::exp(x[piece] - peak), 0.0f), piece.count);
    }
    const Vec total = spread(sum.result(), shape.pitch);
    const Matrix out = Matrix::of(call.out, rows.first);
    for (const Piece piece : x.tiles()) {
      store(out.at(0, piece.first),
            triangle.where_seen(piece, portable::exp(x[piece] - peak) / total, 0.0f), piece.count);
    }
    store_zeros(core, out.at(0, x.width), rows.count, call.tiling.width - x.width);
  }
}

KITCHEN_INLINE void causal_softmax_backward(const Softmax& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Piece rows = call.tiling.band(task);
    const Shape shape = call.tiling.shape(rows);
    const Triangle triangle(core, call.tiling, rows);
    Band<5> y(core, Matrix::of(call.x, rows.first), shape, triangle.seen_by_last);
    Band<5> grad(core, Matrix::of(call.grad, rows.first), shape, y.width);
    RowSum sum(core, rows.count);
    for (const Piece piece : y.tiles()) {  // A product of -0 leaves every sum as it is.
      sum.take_products(triangle.where_seen(piece, grad[piece], 0.0f),
                        triangle.where_seen(piece, y[piece], -0.0f), piece.count);
    }
    const Vec along = spread(sum.result(), shape.pitch);
    const Matrix out = Matrix::of(call.out, rows.first);
    for (const Piece piece : y.tiles()) {
      store(out.at(0, piece.first),
            triangle.where_seen(piece, y[piece] * (grad[piece] - along), 0.0f), piece.count);
    }
    store_zeros(core, out.at(0, y.width), rows.count, call.tiling.width - y.width);
  }
}

}  // namespace kitchen::npu
