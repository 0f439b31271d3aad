// Norms over the last axis, with one team for each row. norm_row.cuh has the statistics.
#pragma once

#include "norm_row.cuh"

namespace kitchen::gpu {

struct Norm {
  Tensor x, residual, weight, bias, out, sum;
  Index rows;
  float eps, weight_offset;
  bool centred;
};

template <int N>
KITCHEN_INLINE Lanes<N> factor(Row<Any> weight, At<N> at, float offset) {
  return weight ? weight(at) + offset : 1.0f;
}

// normed * w, or fma(normed, w, bias). A residual is added first, and that sum is rounded.
template <class T, class Team, bool Adds>
KITCHEN_INLINE void norm(const Norm& call) {
  Team team;
  const Index row = smaller(Team::number(), call.rows - 1);
  const Index width = row == Team::number() ? call.x.width() : 0;
  const auto given = Row<T>::of(call.x, row), residual = Row<T>::of(call.residual, row);
  const auto x = team.template keep<T>(
      width, [=](auto at) { return Adds ? given.rounded(given(at) + residual(at)) : given(at); });
  const Statistics stats = statistics<Team>(x, width, call.eps, call.centred);

  const auto weight = Row<Any>::of(call.weight, row), bias = Row<Any>::of(call.bias, row);
  const auto out = Row<T>::of(call.out, row), sum = Row<T>::of(call.sum, row);
  team.each(width, [&](auto at) {
    const auto value = x(at);
    const auto w = factor(weight, at, call.weight_offset);
    out.store(at, bias ? fused(stats.normed(value), w, bias(at)) : stats.normed(value) * w);
    if (Adds) {
      sum.store(at, value);
    }
  });
}

struct NormBackward {
  Tensor grad, x, weight, grad_sum, grad_x;
  Tensor statistics;  // Kept for the gradient of the weight, which column_sums.cuh makes.
  Index rows;
  float eps, weight_offset;
  bool centred;
};

//   s = grad * w
//   along = fma(-rest, sum(s), sum(s * d)) * rstd / n
//   grad_x = fma(normed, -along, s - sum(s) / n) * rstd      with fma if grad_sum is added
//
// An RMS norm has no terms in sum(s).
template <class T, class Grad, class Team>
KITCHEN_INLINE void norm_backward(const NormBackward& call) {
  Team team;
  const Index row = smaller(Team::number(), call.rows - 1);
  const Index width = row == Team::number() ? call.x.width() : 0;
  const auto grad = Row<Grad>::of(call.grad, row);
  const auto weight = Row<Any>::of(call.weight, row);
  const auto x = team.template keep<T>(width, Row<T>::of(call.x, row));
  const auto scaled = team.template keep<float>(width, grad, [&](auto value, auto at) {
    return value * factor(weight, at, call.weight_offset);
  });
  const Statistics stats = statistics<Team>(x, width, call.eps, call.centred);
  if (call.statistics.present() && width > 0 && Team::leads()) {
    *reinterpret_cast<Statistics*>(Row<float>::of(call.statistics, row).data) = stats;
  }
  if (!call.grad_x.present()) {
    return;
  }

  const float n = static_cast<float>(width);
  const Lanes<2> totals = Team::template sum<2>(width, [&](auto at, auto& sums) {
    const auto s = scaled(at);
    sums[0] = fused(s, x(at) - stats.mean, sums[0]);
    sums[1] = sums[1] + s;
  });
  const float product = call.centred ? fused(-stats.rest, totals[1], totals[0]) : totals[0];
  const float along = product * stats.rstd / n;
  const float mean = call.centred ? totals[1] / n : 0.0f;
  const auto grad_sum = Row<T>::of(call.grad_sum, row), grad_x = Row<T>::of(call.grad_x, row);
  team.each(width, [&](auto at) {
    const auto across = fused(stats.normed(x(at)), -along, scaled(at) - mean);
    grad_x.store(at, grad_sum ? fused(across, stats.rstd, grad_sum(at)) : across * stats.rstd);
  });
}

}  // namespace kitchen::gpu
