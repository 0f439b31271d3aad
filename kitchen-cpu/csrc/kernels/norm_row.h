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

// The rows that the backward pass of one row works on. Null rows are not read or written.
template <class T, class G>
struct BackwardRow {
  const G* grad;
  const T* x;
  const float* weight;
  const T* grad_sum;
  T* grad_x;
  float* weight_sums;
  float* bias_sums;
  const G* next_grad;
  const T* next_x;
};

//   s = grad * weight
//   along = fma(-rest, sum(s), sum(s * d)) * rstd / n        the mean of s * normed
//   grad_x = fma(normed, -along, s - sum(s) / n) * rstd      with fma if grad_sum is added
//   weight_sums = fma(grad, normed, weight_sums)             bias_sums += grad
//
// An RMS norm has no terms in sum(s).
template <bool Centred, class T, class G>
KITCHEN_INLINE void norm_backward_row(const BackwardRow<T, G> row, Index width, float eps) {
  const float n = static_cast<float>(width);
  RowSum products, scaled;
  const auto stats = statistics<Centred>(row.x, width, eps, [&](auto at, Vec d) KITCHEN_LAMBDA {
    const Vec s = at.load(row.grad) * at.load(row.weight);
    products.add_product(at, s, d);
    if constexpr (Centred) {
      scaled.add(at, s);
    }
  });
  const float product =
      Centred ? fused(-stats.rest, scaled.total(), products.total()) : products.total();
  const float along = product * stats.rstd / n;
  const float scaled_mean = Centred ? scaled.total() / n : 0.0f;

  for_each_vector(width, [=](auto at) KITCHEN_LAMBDA {
    at.prefetch(row.next_grad);
    at.prefetch(row.next_x);
    const Vec grad = at.load(row.grad);
    const Vec normed = stats.normed(at.load(row.x));
    if (row.weight_sums) {
      at.keep(row.weight_sums, fused(grad, normed, at.load(row.weight_sums)));
    }
    if (Centred && row.bias_sums) {
      at.keep(row.bias_sums, at.load(row.bias_sums) + grad);
    }
    if (row.grad_x) {
      const Vec s = grad * at.load(row.weight);
      const Vec across = fused(normed, -along, Centred ? s - scaled_mean : s);
      at.store(row.grad_x, row.grad_sum ? fused(across, stats.rstd, at.load(row.grad_sum))
                                        : across * stats.rstd);
    }
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
