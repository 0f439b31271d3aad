// Activations and their gated forms. kitchen/portable_math.h has each value f and slope f'.
//
//   y = f(gate) * up      grad_gate = (grad * up) * f'(gate)      grad_up = grad * f(gate)
#include "kernels/column_sums.h"
#include "kernels/elementwise.h"
#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// An activation takes about this many times as long as a copy.
constexpr Index kCost = 4;

constexpr auto kSilu = [](Vec x) KITCHEN_LAMBDA { return portable::silu(x); };
constexpr auto kGelu = [](Vec x) KITCHEN_LAMBDA { return portable::gelu(x); };
constexpr auto kGeluTanh = [](Vec x) KITCHEN_LAMBDA { return portable::gelu_tanh(x); };

struct NoLimit {
  KITCHEN_INLINE Vec cap(Vec x) const { return x; }
  KITCHEN_INLINE Vec clamp(Vec x) const { return x; }
  KITCHEN_INLINE Vec unless_above(Vec, Vec gradient) const { return gradient; }
};

// A NaN passes through the limit, and gets no gradient, as in PyTorch.
struct Limit {
  float limit;
  KITCHEN_INLINE Vec cap(Vec x) const { return lesser(limit, x); }
  KITCHEN_INLINE Vec clamp(Vec x) const { return greater(-limit, cap(x)); }
  KITCHEN_INLINE Vec unless_above(Vec x, Vec gradient) const {
    return if_at_most(x, limit, gradient, 0.0f);
  }
};

template <class F>
void plain(const Call& call, F f) {
  const Tensor* tensors = call.tensors;
  elementwise<1>(tensors[1], {tensors, tensors + 1}, kCost,
                 [=](auto at, Cache cache, const auto* x, auto* out)
                     KITCHEN_LAMBDA { at.store(out, f(at.load(x)).value, cache); });
}

template <class F>
void plain_backward(const Call& call, F f) {
  const Tensor* tensors = call.tensors;
  elementwise<2>(
      tensors[2], {tensors, tensors + 1, tensors + 2}, kCost,
      [=](auto at, Cache cache, const auto* grad, const auto* x, auto* grad_x)
          KITCHEN_LAMBDA { at.store(grad_x, at.load(grad) * f(at.load(x)).slope, cache); });
}

template <class F, class Bound = NoLimit>
void gated(const Call& call, F f, Bound bound = {}) {
  const Tensor* tensors = call.tensors;
  elementwise<2>(
      tensors[2], {tensors, tensors + 1, tensors + 2}, kCost,
      [=](auto at, Cache cache, const auto* gate, const auto* up, auto* out) KITCHEN_LAMBDA {
        at.store(out, f(bound.cap(at.load(gate))).value * bound.clamp(at.load(up)), cache);
      });
}

template <class F, class Bound = NoLimit>
void gated_backward(const Call& call, F f, Bound bound = {}) {
  const Tensor* tensors = call.tensors;
  const auto formula = [=](auto at, Cache cache, const auto* grads, const auto* gates,
                           const auto* ups, auto* grad_gate, auto* grad_up) KITCHEN_LAMBDA {
    const Vec grad = at.load(grads);
    const Vec gate = at.load(gates);
    const Vec up = at.load(ups);
    const auto [value, slope] = f(bound.cap(gate));
    if (grad_gate) {
      at.store(grad_gate, bound.unless_above(gate, grad * bound.clamp(up) * slope), cache);
    }
    if (grad_up) {
      at.store(grad_up, bound.unless_above(magnitude(up), grad * value), cache);
    }
  };
  elementwise<3>(tensors[tensors[3].present() ? 3 : 4],
                 {tensors, tensors + 1, tensors + 2, tensors + 3, tensors + 4}, kCost, formula);
}

bool uses_tanh(const Call& call) { return call.scalars[0] != 0; }
bool has_limit(const Call& call) { return call.scalars[0] == call.scalars[0]; }
Limit limit(const Call& call) { return {static_cast<float>(call.scalars[0])}; }

}  // namespace

KITCHEN_KERNEL(silu) { plain(call, kSilu); }

KITCHEN_KERNEL(gelu) { uses_tanh(call) ? plain(call, kGeluTanh) : plain(call, kGelu); }

KITCHEN_KERNEL(swiglu) { has_limit(call) ? gated(call, kSilu, limit(call)) : gated(call, kSilu); }

KITCHEN_KERNEL(geglu) { uses_tanh(call) ? gated(call, kGeluTanh) : gated(call, kGelu); }

KITCHEN_KERNEL(silu_backward) { plain_backward(call, kSilu); }

KITCHEN_KERNEL(gelu_backward) {
  uses_tanh(call) ? plain_backward(call, kGeluTanh) : plain_backward(call, kGelu);
}

KITCHEN_KERNEL(swiglu_backward) {
  has_limit(call) ? gated_backward(call, kSilu, limit(call)) : gated_backward(call, kSilu);
}

KITCHEN_KERNEL(geglu_backward) {
  uses_tanh(call) ? gated_backward(call, kGeluTanh) : gated_backward(call, kGelu);
}

// fma(alpha, b, a)
KITCHEN_KERNEL(add) {
  const Tensor* tensors = call.tensors;
  const float alpha = static_cast<float>(call.scalars[0]);
  elementwise<2>(tensors[2], {tensors, tensors + 1, tensors + 2}, 1,
                 [=](auto at, Cache cache, const auto* a, const auto* b, auto* out) KITCHEN_LAMBDA {
                   at.store(out, fused(alpha, at.load(b), at.load(a)), cache);
                 });
}

// alpha times the sum of the gradient over the axes that the output lacks, as in column_sums.h.
KITCHEN_KERNEL(broadcast_backward) {
  const Tensor& grad = call.tensors[0];
  const Tensor& out = call.tensors[1];
  const Index width = grad.width();
  const Reduction reduction(grad, out);
  const Space<1> space(reduction.axes, {&grad});
  with_float_type(grad.dtype, [&]<class T>() {
    const auto worker = [&](Index begin, Index end, float* sums) {
      Rows<T> grads(grad);
      Cursor<1> row(space, begin);
      const auto next = [&] {
        const T* values = grads.read(row[0]);
        row.advance();
        return values;
      };
      // Four rows at a time, in the same order, load and store the sums a quarter as often.
      for (; grad.step() == 1 && begin + 4 <= end; begin += 4) {
        const T *a = next(), *b = next(), *c = next(), *d = next();
        for_each_vector(width, [=](auto at) KITCHEN_LAMBDA {
          at.keep(sums, at.load(sums) + at.load(a) + at.load(b) + at.load(c) + at.load(d));
        });
      }
      for (; begin < end; ++begin) {
        const T* values = next();
        for_each_vector(
            width, [=](auto at) KITCHEN_LAMBDA { at.keep(sums, at.load(sums) + at.load(values)); });
      }
    };
    sum_columns(
        reduction, width, [&] { return worker; },
        [&](Index group, const float* sums) {
          store_sums(out, group, sums, width, static_cast<float>(call.scalars[0]));
        });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
