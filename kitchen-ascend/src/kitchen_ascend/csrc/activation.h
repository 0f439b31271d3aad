// Activations, their gated forms and sums. kitchen/portable_math.h has each value f and slope f'.
//
//   y = f(gate) * up      grad_gate = (grad * up) * f'(gate)      grad_up = grad * f(gate)
#pragma once

#include "tiling.h"

namespace kitchen::npu {

enum class Formula : Index { kSilu, kGelu, kGeluTanh };

// Without `up` the activation is plain, and forward there is no `grad`.
struct Activation {
  Tensor gate, up, grad;
  Tensor out;  // The result, or the gradient of the gate.
  Tensor grad_up;
  Tiling tiling;
  Formula formula;
  float limit;
  bool limited;

  KITCHEN_INLINE Vec capped(Vec x) const { return limited ? lesser(limit, moved(x)) : x; }
  KITCHEN_INLINE Vec clamped(Vec x) const {
    return limited ? greater(-limit, capped(moved(x))) : x;
  }

  // Unlike arithmetic on scalars, an unused slope would not be optimised away.
  KITCHEN_INLINE Vec value(const Vec& x) const {
    if (formula == Formula::kGelu) {
      return x * portable::normal_cdf(x);
    }
    return x / (1.0f + portable::exp(formula == Formula::kSilu ? -x : portable::gelu_exponent(x)));
  }

  KITCHEN_INLINE portable::Activation<Vec> value_and_slope(const Vec& x) const {
    if (formula == Formula::kGelu) {
      return portable::gelu(x);
    }
    return formula == Formula::kSilu ? portable::silu(x) : portable::gelu_tanh(x);
  }
};

KITCHEN_INLINE void activation(const Activation& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.tiles())) {
    const Tile tile(core, call.tiling, task);
    Vec y = call.value(call.capped(tile.load(call.gate)));
    tile.store(call.out, call.up.present() ? moved(y) * call.clamped(tile.load(call.up)) : y);
  }
}

// A NaN passes through the limit, and gets no gradient, as in PyTorch.
KITCHEN_INLINE void activation_backward(const Activation& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.tiles())) {
    const Tile tile(core, call.tiling, task);
    const Vec gate = tile.load(call.gate);
    const portable::Activation<Vec> f = call.value_and_slope(call.capped(gate));
    const Vec grad = tile.load(call.grad), up = call.up.present() ? tile.load(call.up) : Vec();
    if (call.out.present()) {
      const Vec of_gate = (call.up.present() ? grad * call.clamped(up) : grad) * f.slope;
      tile.store(call.out, call.limited ? select(gate <= call.limit, of_gate, 0.0f) : of_gate);
    }
    if (call.grad_up.present()) {
      const Vec of_up = grad * f.value;
      tile.store(call.grad_up,
                 call.limited ? select(magnitude(up) <= call.limit, of_up, 0.0f) : of_up);
    }
  }
}

struct Add {
  Tensor a, b, out;
  Tiling tiling;
  float alpha;
};

// fma(alpha, b, a), or without b a copy in the dtype and the layout of `out`.
KITCHEN_INLINE void add(const Add& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.tiles())) {
    const Tile tile(core, call.tiling, task);
    Vec a = tile.load(call.a);
    tile.store(call.out, call.b.present() ? fused(call.alpha, tile.load(call.b), moved(a)) : a);
  }
}

}  // namespace kitchen::npu
