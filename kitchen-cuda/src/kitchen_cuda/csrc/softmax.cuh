// The causal softmax, with a warp for each row. Over the keys that it sees, with R a row sum:
//
//   e = exp(x - max(x))      y = e / R(e)      grad_x = y * (grad - R(grad, y))
#pragma once

#include "teams.cuh"

namespace kitchen::gpu {

// Backward, `x` is the stored result. A typed kernel needs adjacent elements, but no alignment.
struct Softmax {
  Tensor x, grad, out;
  Index rows, queries;

  KITCHEN_INLINE Index seen(Index row) const {
    return larger<Index>(0, row % queries + 1 + x.width() - queries);
  }
};

template <class T>
KITCHEN_INLINE void causal_softmax(const Softmax& call) {
  const Index row = Warp::number();
  if (row >= call.rows) {
    return;
  }
  const Index seen = call.seen(row);
  const auto x = Row<T>::of(call.x, row), out = Row<T>::of(call.out, row);
  float peak = kLowest;
  Warp::each<kLoadsAtOnce>(seen, [&](At<1> at) { peak = greater(x[at.index], peak); });
  peak = largest(peak);
  const auto power = [&](At<1> at) { return portable::exp(x[at.index] - peak); };
  const float total =
      Warp::sum<1>(seen, [&](At<1> at, auto& sums) { sums[0] = sums[0] + power(at); })[0];
  Warp::each(call.x.width(),
             [&](At<1> at) { out.store(at, at.index < seen ? power(at) / total : 0.0f); });
}

template <class T>
KITCHEN_INLINE void causal_softmax_backward(const Softmax& call) {
  const Index row = Warp::number();
  if (row >= call.rows) {
    return;
  }
  const Index seen = call.seen(row);
  const auto y = Row<T>::of(call.x, row), grad = Row<T>::of(call.grad, row);
  const auto out = Row<T>::of(call.out, row);
  const Lanes<1> along =
      Warp::sum<1>(seen, [&](At<1> at, auto& sums) { sums[0] = fused(grad(at), y(at), sums[0]); });
  Warp::each(call.x.width(),
             [&](At<1> at) { out.store(at, at.index < seen ? y(at) * (grad(at) - along) : 0.0f); });
}

}  // namespace kitchen::gpu
