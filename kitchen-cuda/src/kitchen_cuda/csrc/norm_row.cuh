// The statistics of one row of a norm. Every sum is a team's, and n is the row's length.
//
//   RMS       d = x                      rstd = 1 / sqrt(sum(d * d) / n + eps)
//   centred   d = x - sum(x) / n         rest = sum(d) / n, what the rounding of the mean left
//             rstd = 1 / sqrt(max(0, fma(-rest, rest, sum(d * d) / n)) + eps)
#pragma once

#include "teams.cuh"

namespace kitchen::gpu {

// An RMS norm has a mean and a rest of +0, which change no bit.
struct alignas(16) Statistics {
  float mean, rest, rstd;

  template <class V>
  KITCHEN_INLINE V normed(V x) const {
    return (x - mean - rest) * rstd;
  }
};

template <class Team, class Source>
KITCHEN_INLINE Statistics statistics(Source x, Index width, float eps, bool centred) {
  const float n = static_cast<float>(width);
  float mean = 0.0f, rest = 0.0f, variance;
  if (centred) {
    mean = Team::template sum<1>(width, [&](auto at, auto& sums) { sums[0] = sums[0] + x(at); })[0];
    mean = mean / n;
    const Lanes<2> totals = Team::template sum<2>(width, [&](auto at, auto& sums) {
      const auto d = x(at) - mean;
      sums[0] = sums[0] + d;
      sums[1] = fused(d, d, sums[1]);
    });
    rest = totals[0] / n;
    variance = greater(0.0f, fused(-rest, rest, totals[1] / n));
  } else {
    const Lanes<1> total = Team::template sum<1>(width, [&](auto at, auto& sums) {
      const auto d = x(at);
      sums[0] = fused(d, d, sums[0]);
    });
    variance = total[0] / n;
  }
  return {mean, rest, 1.0f / sqrtf(variance + eps)};
}

}  // namespace kitchen::gpu
