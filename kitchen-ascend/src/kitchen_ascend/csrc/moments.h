// What a norm finds for each row, with R a row sum and n the length of a row:
//
//   d = x - R(x) / n      rest = R(d) / n      rstd = 1 / sqrt(R(d, d) / n - rest^2 + eps)
//   normed = (d - rest) * rstd
//
// An RMS norm is not centred: d is x, and there is no rest.
#pragma once

#include "tiling.h"

namespace kitchen::npu {

// Columns, or whole tiles after `spread_to`.
struct Moments {
  Vec mean, rest, rstd;

  template <int Held>
  KITCHEN_INLINE static Moments of(Band<Held>& x, bool centred, float eps) {
    const auto n = static_cast<float>(x.width);
    Moments found;
    RowSum squares(x.core, x.shape.rows);
    if (!centred) {
      for (const Piece piece : x.tiles()) {
        const Vec d = x[piece];
        squares.take_products(d, d, piece.count);
      }
      found.rstd = 1.0f / square_root(squares.result() / n + eps);
      return found;
    }
    RowSum values(x.core, x.shape.rows);
    for (const Piece piece : x.tiles()) {
      values.take(x[piece], piece.count);
    }
    found.mean = values.result() / n;
    const Vec mean = spread(found.mean, x.shape.pitch);
    RowSum deviations(x.core, x.shape.rows);
    for (const Piece piece : x.tiles()) {
      const Vec d = x[piece] - mean;
      deviations.take(d, piece.count);
      squares.take_products(d, d, piece.count);
    }
    found.rest = deviations.result() / n;
    const Vec variance = greater(0.0f, fused(-found.rest, found.rest, squares.result() / n));
    found.rstd = 1.0f / square_root(variance + eps);
    return found;
  }

  // They are stored as rstd, and then the mean and the rest if there are any.
  KITCHEN_INLINE static Moments stored(Core& core, const Matrix& from, int rows, bool centred) {
    const Vec rstd = load_column(core, from, rows);
    if (!centred) {
      return {Vec(), Vec(), rstd};
    }
    return {load_column(core, from.at(0, 1), rows), load_column(core, from.at(0, 2), rows), rstd};
  }

  KITCHEN_INLINE void store_in(const Matrix& to) const {
    store(to, rstd, 1);
    if (centred()) {
      store(to.at(0, 1), mean, 1);
      store(to.at(0, 2), rest, 1);
    }
  }

  KITCHEN_INLINE bool centred() const { return !mean.is_constant(); }

  KITCHEN_INLINE Moments spread_to(int pitch) const {
    if (!centred()) {
      return {Vec(), Vec(), spread(rstd, pitch)};
    }
    return {spread(mean, pitch), spread(rest, pitch), spread(rstd, pitch)};
  }

  KITCHEN_INLINE Vec deviation(Vec x) const { return centred() ? moved(x) - mean : x; }
  KITCHEN_INLINE Vec normed(Vec x) const {
    return (centred() ? deviation(moved(x)) - rest : Vec(moved(x))) * rstd;
  }
};

}  // namespace kitchen::npu
