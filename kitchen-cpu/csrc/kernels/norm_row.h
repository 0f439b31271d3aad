// One row of a norm, forward and backward. Every sum is a RowSum, and n is the row's length.
//
//   RMS       d = x                      rstd = 1 / sqrt(sum(d * d) / n + eps)
//   centred   d = x - sum(x) / n         rest = sum(d) / n, what the rounding of the mean left
//             rstd = 1 / sqrt(max(0, fma(-rest, rest, sum(d * d) / n)) + eps)
//   normed = (d - rest) * rstd           y = normed * weight, or fma(normed, weight, bias)
#pragma once

#include "kernels/rows.h"

namespace kitchen::cpu::KITCHEN_ISA {

template <bool Centred>
struct Statistics {
  float mean = 0.0f;
  float rest = 0.0f;
  float rstd = 0.0f;

  KITCHEN_INLINE Vec deviation(Vec x) const { return Centred ? x - mean : x; }
  KITCHEN_INLINE Vec normed(Vec x) const { return (Centred ? x - mean - rest : x) * rstd; }
};

// `also(at, d)` sees each deviation, so that a caller can take its own sums in the same pass.
template <bool Centred, class T, class Also>
KITCHEN_INLINE Statistics<Centred> statistics(const T* x, Index width, float eps, Also also) {
  const float n = static_cast<float>(width);
  Statistics<Centred> result;
  if constexpr (Centred) {
    RowSum values;
    sum_each_vector(width, [&](auto at) KITCHEN_LAMBDA { values.add(at, at.load(x)); });
    result.mean = values.total() / n;
  }
  RowSum deviations, squares;
  sum_each_vector(width, [&](auto at) KITCHEN_LAMBDA {
    const Vec d = result.deviation(at.load(x));
    squares.add_product(at, d, d);
    if constexpr (Centred) {
      deviations.add(at, d);
    }
    also(at, d);
  });
  float variance = squares.total() / n;
  if constexpr (Centred) {
    result.rest = deviations.total() / n;
    variance = greater(0.0f, fused(-result.rest, result.rest, variance));
  }
  result.rstd = 1.0f / std::sqrt(variance + eps);
  return result;
}

template <bool Centred, class T>
KITCHEN_INLINE Statistics<Centred> statistics(const T* x, Index width, float eps) {
  return statistics<Centred>(x, width, eps, [](auto, Vec) KITCHEN_LAMBDA {});
}

// The backward pass of one row. Null rows are not read or written.
//
//   s = grad * weight
//   along = fma(-rest, sum(s), sum(s * d)) * rstd / n        the mean of s * normed
//   grad_x = fma(normed, -along, s - sum(s) / n) * rstd      with fma if grad_sum is added
//   weight_sums = fma(grad, normed, weight_sums)             bias_sums += grad
//
// An RMS norm has no terms in sum(s).
template <bool Centred, class T, class G>
struct BackwardRow {
  const G* grad;
  const T* x;
  const float* weight;
  const T* grad_sum;
  T* grad_x;
  const T* next_grad;  // To be prefetched.
  const T* next_x;

  Statistics<Centred> stats{};
  float along = 0.0f;
  float scaled_mean = 0.0f;

  // The first pass takes the sums along the row.
  KITCHEN_INLINE void measure(Index width, float eps) {
    const float n = static_cast<float>(width);
    RowSum products, scaled;
    stats = statistics<Centred>(x, width, eps, [&](auto at, Vec d) KITCHEN_LAMBDA {
      const Vec s = at.load(grad) * at.load(weight);
      products.add_product(at, s, d);
      if constexpr (Centred) {
        scaled.add(at, s);
      }
    });
    const float product =
        Centred ? fused(-stats.rest, scaled.total(), products.total()) : products.total();
    along = product * stats.rstd / n;
    scaled_mean = Centred ? scaled.total() / n : 0.0f;
  }

  // The second pass, for `count` columns from `start`.
  KITCHEN_INLINE void finish(Index start, Index count, float* weight_sums, float* bias_sums) const {
    for_each_vector(count, [=, row = *this](auto at) KITCHEN_LAMBDA {
      at.index += start;
      at.prefetch(row.next_grad);
      at.prefetch(row.next_x);
      const Vec grad = at.load(row.grad);
      const Vec normed = row.stats.normed(at.load(row.x));
      if (weight_sums) {
        at.keep(weight_sums, fused(grad, normed, at.load(weight_sums)));
      }
      if (Centred && bias_sums) {
        at.keep(bias_sums, at.load(bias_sums) + grad);
      }
      if (row.grad_x) {
        const Vec s = grad * at.load(row.weight);
        const Vec across = fused(normed, -row.along, Centred ? s - row.scaled_mean : s);
        const Vec rstd = row.stats.rstd;
        at.store(row.grad_x,
                 row.grad_sum ? fused(across, rstd, at.load(row.grad_sum)) : across * rstd);
      }
    });
  }
};

}  // namespace kitchen::cpu::KITCHEN_ISA
