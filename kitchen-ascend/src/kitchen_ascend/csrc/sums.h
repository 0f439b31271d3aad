// Sums over rows in the order of sum_order.h. One launch sums each part, and another joins them.
#pragma once

#include "moments.h"
#include "sum_order.h"

namespace kitchen::npu {

// Each group is `terms` rows of `a`, or of `a * b`. With `moments`, b is normalised first.
struct ColumnSums {
  Tensor a, b, moments;
  Tensor parts;  // (part, group, column)
  Index groups, terms, pitch;
};

KITCHEN_INLINE Vec sum_of_leaf(Core& core, const ColumnSums& call, Piece leaf, Piece columns) {
  const int pitch = static_cast<int>(call.pitch);
  const Vec sum = filled(core, {1, pitch}, 0.0f);
  const Index run = call.a.shape[kRank - 2];
  for (Index row = leaf.first; row < leaf.end();) {
    const Index left = smaller(leaf.end() - row, run - row % run);
    const Shape shape{static_cast<int>(smaller<Index>(left, smaller(kMostRows, kTile / pitch))),
                      pitch};
    const Vec a = load(core, Matrix::of(call.a, row).at(0, columns.first), shape, columns.count);
    Vec b;
    if (call.b.present()) {
      b = load(core, Matrix::of(call.b, row).at(0, columns.first), shape, columns.count);
    }
    if (call.moments.present()) {
      const Matrix stored = Matrix::of(call.moments, row);
      const bool centred = call.moments.width() > 1;
      b = Moments::stored(core, stored, shape.rows, centred).spread_to(pitch).normed(moved(b));
    }
    for (int i = 0; i < shape.rows; ++i) {
      if (call.b.present()) {
        ac::MulAddDst(sum.local(), window(a, i).start, window(b, i).start, columns.count);
        finish_instruction();
      } else {
        issue<Op::kAdd>(sum.local(), sum.local(), window(a, i).start, columns.count);
      }
    }
    row += shape.rows;
  }
  return sum;
}

KITCHEN_INLINE void sum_parts(const ColumnSums& call) {
  Core core;
  const int pitch = static_cast<int>(call.pitch);
  const Index width = call.parts.width(), tiles = divide_up(width, pitch);
  for (Index task : own_tasks(kParts * call.groups * tiles)) {
    const Piece columns = piece_of(width, pitch, take_digit(task, tiles));
    const Index group = task % call.groups;
    Vec sum;
    for (const Piece leaf : leaves_of(call.terms, task / call.groups)) {
      sum = moved(sum) +
            sum_of_leaf(core, call, {group * call.terms + leaf.first, leaf.count}, columns);
    }
    if (!sum.is_constant()) {
      store(Matrix::of(call.parts, task).at(0, columns.first), moved(sum), columns.count);
    }
  }
}

// out = sum * alpha + c * beta. A part with no term was never written, and counts as zero.
struct Join {
  Tensor first_part, c, out;
  Tiling tiling;
  Index parts, part_stride, terms;
  float alpha, beta;
};

KITCHEN_INLINE void join_parts(const Join& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.tiles())) {
    const Tile tile(core, call.tiling, task);
    const Matrix first = tile.in(call.first_part);
    Tree<Vec> tree;
    for (Index part = 0; part < call.parts; ++part) {
      const Pieces terms = leaves_of(call.terms, part, call.parts);
      tree.take(terms.first < terms.limit ? tile.load(first.after(part * call.part_stride))
                                          : filled(core, tile.shape, 0.0f));
    }
    Vec sum = tree.root() + 0.0f;
    tile.store(call.out, call.c.present()
                             ? fused(moved(sum), call.alpha, call.beta * tile.load(call.c))
                             : moved(sum) * call.alpha);
  }
}

struct RowSums {
  Tensor x, out;
  Tiling tiling;
  float factor;
};

KITCHEN_INLINE void sum_rows(const RowSums& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Piece rows = call.tiling.band(task);
    Band<1> x(core, Matrix::of(call.x, rows.first), call.tiling.shape(rows), call.tiling.width);
    RowSum sum(core, rows.count);
    for (const Piece piece : x.tiles()) {
      sum.take(x[piece], piece.count);
    }
    store(Matrix::of(call.out, rows.first), spread((sum.result() + 0.0f) * call.factor, kLanes), 1);
  }
}

}  // namespace kitchen::npu
