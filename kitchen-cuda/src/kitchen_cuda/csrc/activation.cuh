// Activations, their gated forms and sums. kitchen/portable_math.h has each value f and slope f'.
//
//   y = f(gate) * up      grad_gate = (grad * up) * f'(gate)      grad_up = grad * f(gate)
#pragma once

#include "rows.cuh"

namespace kitchen::gpu {

struct Silu {
  KITCHEN_INLINE static auto at(float x) { return portable::silu(x); }
};
struct Gelu {
  KITCHEN_INLINE static auto at(float x) { return portable::gelu(x); }
};
struct GeluTanh {
  KITCHEN_INLINE static auto at(float x) { return portable::gelu_tanh(x); }
};

// Without `up` the activation is plain, and forward there is no `grad`.
struct Activation {
  Tensor gate, up, grad;
  Tensor out;  // The result, or the gradient of the gate.
  Tensor grad_up;
  Index rows;
  float limit;
  bool limited;
};

// A NaN passes through the limit, and gets no gradient, as in PyTorch.
template <int N>
KITCHEN_INLINE void apply_limit(float limit, Lanes<N>& gate, Lanes<N>& up) {
  gate = Lanes<N>::of([&](int i) { return lesser(limit, gate[i]); });
  up = Lanes<N>::of([&](int i) { return greater(-limit, lesser(limit, up[i])); });
}

template <class T, class F>
KITCHEN_INLINE void activation(const Activation& call) {
  using Value = typename Piece<T>::Value;
  const Piece<T> piece(call.gate.width());
  if (piece.row >= call.rows) {
    return;
  }
  const auto gates = piece.fetch(call.gate), ups = piece.fetch(call.up);
  Value gate = Row<T>::value(gates), up = call.up.present() ? Row<T>::value(ups) : 1.0f;
  if (call.limited) {
    apply_limit(call.limit, gate, up);
  }
  piece.store(call.out, Value::of([&](int i) { return F::at(gate[i]).value; }) * up);
}

template <class T, class F>
KITCHEN_INLINE void activation_backward(const Activation& call) {
  using Value = typename Piece<T>::Value;
  const Piece<T> piece(call.gate.width());
  if (piece.row >= call.rows) {
    return;
  }
  const auto grads = piece.fetch(call.grad);
  const auto gates = piece.fetch(call.gate), ups = piece.fetch(call.up);
  const Value grad = Row<T>::value(grads), given_gate = Row<T>::value(gates);
  const Value given_up = call.up.present() ? Row<T>::value(ups) : 1.0f;
  Value gate = given_gate, up = given_up;
  if (call.limited) {
    apply_limit(call.limit, gate, up);
  }
  Value of_gate, of_up;
#pragma unroll
  for (int i = 0; i < kLanes<T>; ++i) {
    const auto [value, slope] = F::at(gate[i]);
    const bool gate_counts = !call.limited || given_gate[i] <= call.limit;
    const bool up_counts = !call.limited || magnitude(given_up[i]) <= call.limit;
    of_gate.lane[i] = gate_counts ? grad[i] * up[i] * slope : 0.0f;
    of_up.lane[i] = up_counts ? grad[i] * value : 0.0f;
  }
  if (call.out.present()) {
    piece.store(call.out, of_gate);
  }
  if (call.grad_up.present()) {
    piece.store(call.grad_up, of_up);
  }
}

struct Add {
  Tensor a, b, out;
  Index rows;
  float alpha;
};

// fma(alpha, b, a)
template <class T>
KITCHEN_INLINE void add(const Add& call) {
  const Piece<T> piece(call.out.width());
  if (piece.row < call.rows) {
    const auto a = piece.fetch(call.a), b = piece.fetch(call.b);
    piece.store(call.out, fused(call.alpha, Row<T>::value(b), Row<T>::value(a)));
  }
}

}  // namespace kitchen::gpu
