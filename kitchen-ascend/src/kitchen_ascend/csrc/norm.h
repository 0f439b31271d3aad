// Norms over the last axis. moments.h has `normed`, and with w = weight + offset:
//
//   y = normed * w + bias
//   s = grad * w      grad_x = (s - R(s) / n - normed * R(s, normed) / n) * rstd + grad_sum
//
// A band of rows stays in registers between the passes, so it is read once.
#pragma once

#include "moments.h"

namespace kitchen::npu {

struct Norm {
  Tensor x, residual, weight, bias, out, sum;
  Tiling tiling;
  float eps, weight_offset;
  bool centred;
};

struct Weights {
  Matrix from;
  float offset;

  KITCHEN_INLINE Vec at(Core& core, Shape shape, Piece piece) const {
    return from.present() ? load(core, from.at(0, piece.first), shape, piece.count) + offset : 1.0f;
  }
};

KITCHEN_INLINE void norm(const Norm& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Piece rows = call.tiling.band(task);
    const Shape shape = call.tiling.shape(rows);
    Band<8> x(core, Matrix::of(call.x, rows.first), shape, call.tiling.width,
              Matrix::of(call.residual, rows.first));
    const Weights w{Matrix::of(call.weight, rows.first), call.weight_offset};
    const Matrix bias = Matrix::of(call.bias, rows.first);
    const Matrix out = Matrix::of(call.out, rows.first), sum = Matrix::of(call.sum, rows.first);
    const Moments moments = Moments::of(x, call.centred, call.eps).spread_to(shape.pitch);
    for (const Piece piece : x.tiles()) {
      Vec y = x[piece];
      if (sum.present()) {
        store(sum.at(0, piece.first), y, piece.count);
      }
      y = moments.normed(moved(y));
      if (bias.present()) {
        y = fused(moved(y), w.at(core, shape, piece),
                  load(core, bias.at(0, piece.first), shape, piece.count));
      } else if (w.from.present()) {
        y = moved(y) * w.at(core, shape, piece);
      }
      store(out.at(0, piece.first), moved(y), piece.count);
    }
  }
}

struct NormBackward {
  Tensor grad, x, weight, grad_sum, grad_x;
  Tensor moments;  // For the gradient of the weight.
  Tiling tiling;
  float eps, weight_offset;
  bool centred;
};

KITCHEN_INLINE void norm_backward(const NormBackward& call) {
  Core core;
  const auto n = static_cast<float>(call.tiling.width);
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Piece rows = call.tiling.band(task);
    const Shape shape = call.tiling.shape(rows);
    Band<3> x(core, Matrix::of(call.x, rows.first), shape, call.tiling.width);
    const Moments columns = Moments::of(x, call.centred, call.eps);
    if (call.moments.present()) {
      columns.store_in(Matrix::of(call.moments, rows.first));
    }
    if (!call.grad_x.present()) {
      continue;
    }
    Band<3> grad(core, Matrix::of(call.grad, rows.first), shape, call.tiling.width);
    const Weights w{Matrix::of(call.weight, rows.first), call.weight_offset};
    const Moments moments = columns.spread_to(shape.pitch);
    RowSum products(core, rows.count), plain(core, rows.count);
    for (const Piece piece : x.tiles()) {
      const Vec s = grad[piece] * w.at(core, shape, piece);
      products.take_products(s, moments.deviation(x[piece]), piece.count);
      if (call.centred) {
        plain.take(s, piece.count);
      }
    }
    Vec along = products.result(), mean_of_s;
    if (call.centred) {
      const Vec sum = plain.result();
      along = fused(-columns.rest, sum, moved(along));
      mean_of_s = spread(sum / n, shape.pitch);
    }
    const Vec against = spread(-(moved(along) * columns.rstd / n), shape.pitch);
    const Matrix grad_sum = Matrix::of(call.grad_sum, rows.first);
    const Matrix grad_x = Matrix::of(call.grad_x, rows.first);
    for (const Piece piece : x.tiles()) {
      Vec y = grad[piece] * w.at(core, shape, piece);
      y = fused(moments.normed(x[piece]), against,
                call.centred ? moved(y) - mean_of_s : Vec(moved(y)));
      if (grad_sum.present()) {
        y = fused(moved(y), moments.rstd,
                  load(core, grad_sum.at(0, piece.first), shape, piece.count));
      } else {
        y = moved(y) * moments.rstd;
      }
      store(grad_x.at(0, piece.first), moved(y), piece.count);
    }
  }
}

}  // namespace kitchen::npu
