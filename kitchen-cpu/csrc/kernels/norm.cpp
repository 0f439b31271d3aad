// Norms over the last axis. norm_row.h has the formulas, and column_sums.h the order in which the
// gradient of a weight is summed. A residual is added first, and that sum rounded to the dtype.
#include "kernels/column_sums.h"
#include "kernels/kernels.h"
#include "kernels/norm_row.h"
#include "kernels/row_stream.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

struct Forward {
  const Tensor& x;
  const Tensor& residual = kAbsent;
  const Tensor& weight;
  const Tensor& bias = kAbsent;
  const Tensor& out;
  const Tensor& sum = kAbsent;
  double eps;
  double weight_offset = 0.0;
};

// Rows of a weight as W. If they lie so in memory they are used in place, and otherwise W is float.
template <class W>
class Parameter {
 public:
  static bool usable_as_it_is(const Tensor& tensor, DType dtype) {
    return tensor.present() && tensor.dtype == dtype && tensor.step() == 1;
  }

  Parameter(const Tensor& tensor, Index width, float if_absent)
      : data_(usable_as_it_is(tensor, std::is_same_v<W, float> ? DType::kFloat32 : tensor.dtype)
                  ? tensor.data
                  : nullptr),
        converted_(tensor, width, -0.0f, if_absent) {}

  KITCHEN_INLINE const W* read(Index offset) {
    if constexpr (std::is_same_v<W, float>) {
      if (!data_) {
        return converted_.read(offset);
      }
    }
    return reinterpret_cast<const W*>(data_ + offset);
  }

 private:
  const char* data_;
  WeightRows converted_;
};

template <class T, class W, bool Centred>
void forward(const Forward& call) {
  enum { kX, kResidual, kWeight, kBias, kOut };
  const Space<5> space(Axes::all(call.x).in_order_of(call.out),
                       {&call.x, &call.residual, &call.weight, &call.bias, &call.out});
  parallel_for(space.size, call.x.width(), [&](Index begin, Index end) {
    const Index width = call.x.width();
    const float eps = static_cast<float>(call.eps);
    const float offset = static_cast<float>(call.weight_offset);
    RowStream<T> xs(call.x, space, kX), residuals(call.residual, space, kResidual);
    RowStream<T> outs(call.out, space, kOut), sums(call.sum, space, kOut);
    Parameter<W> weights(call.weight, width, 1.0f), biases(call.bias, width, 0.0f);
    Cursor<5> row(space, begin), next(space, begin);
    for (Index index = begin; index < end; ++index, row.advance()) {
      next.advance();
      const Visit visit{index, end};
      const T* x = xs.read(row[kX], visit);
      const T* next_x = xs.address(next[kX]);
      const T* next_residual = next_x;
      if (call.residual.present()) {
        const T* residual = residuals.read(row[kResidual], visit);
        T* sum = sums.write(row[kOut], visit);
        for_each_vector(
            width, [=](auto at) KITCHEN_LAMBDA { at.store(sum, at.load(x) + at.load(residual)); });
        sums.commit(row[kOut], visit);
        x = sum;
        next_residual = residuals.address(next[kResidual]);
      }
      const auto stats = statistics<Centred>(x, width, eps);
      const W* weight = weights.read(row[kWeight]);
      const W* bias = call.bias.present() ? biases.read(row[kBias]) : nullptr;
      T* out = outs.write(row[kOut], visit);
      // This pass reads only from the cache, so the memory is free to bring the next row.
      for_each_vector(width, [=](auto at) KITCHEN_LAMBDA {
        at.prefetch(next_x);
        at.prefetch(next_residual);
        const Vec normed = stats.normed(at.load(x));
        const Vec factor = at.load(weight) + offset;
        at.store(out, bias ? fused(normed, factor, at.load(bias)) : normed * factor);
      });
      outs.commit(row[kOut], visit);
    }
  });
}

struct Backward {
  const Tensor& grad;
  const Tensor& x;
  const Tensor& weight;
  const Tensor& grad_sum = kAbsent;
  const Tensor& grad_x;
  const Tensor& grad_weight;
  const Tensor& grad_bias = kAbsent;
  double eps;
  double weight_offset = 0.0;
};

// One thread's share of a backward pass. The sums for the bias follow those for the weight.
template <class T, bool Centred>
class BackwardWorker {
 public:
  static Space<5> space(const Backward& call, const Axes& axes) {
    return {axes, {&call.x, &call.grad, &call.weight, &call.grad_sum, &call.grad_x}};
  }

  BackwardWorker(const Backward& call, const Space<5>& space)
      : call_(call),
        space_(space),
        xs_(call.x, space, kX),
        grads_(call.grad, space, kGrad),
        grad_sums_(call.grad_sum, space, kGradSum),
        grad_xs_(call.grad_x, space, kGradX),
        weights_(call.weight, call.x.width(), static_cast<float>(call.weight_offset), 1.0f) {}

  void operator()(Index begin, Index end, float* sums) {
    const Index width = call_.x.width();
    float* const weight_sums = call_.grad_weight.present() ? sums : nullptr;
    float* const bias_sums = call_.grad_bias.present() ? sums + (weight_sums ? width : 0) : nullptr;
    const bool in_scratch =
        !(xs_.adjacent() && grads_.adjacent() && grad_sums_.adjacent() && grad_xs_.adjacent());
    Cursor<5> row(space_, begin), next(space_, begin + kBatch);
    BackwardRow<Centred, T, T> batch[kBatch];
    while (begin < end) {
      const Index weight_offset = row[kWeight], out_offset = row[kGradX];
      const float* weight = weights_.read(weight_offset);
      const Index most = in_scratch ? 1 : smaller(kBatch, end - begin);
      Index count = 0;
      for (; count < most && row[kWeight] == weight_offset;
           ++count, row.advance(), next.advance()) {
        const Visit visit{begin + count, end};
        batch[count] = {.grad = grads_.read(row[kGrad], visit),
                        .x = xs_.read(row[kX], visit),
                        .weight = weight,
                        .grad_sum = grad_sums_.read(row[kGradSum], visit),
                        .grad_x = grad_xs_.write(row[kGradX], visit),
                        .next_grad = grads_.address(next[kGrad]),
                        .next_x = xs_.address(next[kX])};
        batch[count].measure(width, static_cast<float>(call_.eps));
      }
      for (Index start = 0; start < width; start += kColumns) {
        for (Index slot = 0; slot < count; ++slot) {
          batch[slot].finish(start, smaller(kColumns, width - start), weight_sums, bias_sums);
        }
      }
      grad_xs_.commit(out_offset, {begin, end});
      begin += count;
    }
  }

 private:
  enum { kX, kGrad, kWeight, kGradSum, kGradX };

  // Rows that share a weight are finished together, a block of columns at a time. The weight and
  // the sums, which are fp32, then come from the L1 cache for all but the first.
  static constexpr Index kBatch = 4;
  static constexpr Index kColumns = 512;

  const Backward& call_;
  const Space<5>& space_;
  RowStream<T> xs_, grads_, grad_sums_, grad_xs_;
  WeightRows weights_;
};

template <class T, bool Centred>
void backward(const Backward& call) {
  using Worker = BackwardWorker<T, Centred>;
  const Index width = call.x.width();
  const Index summed = call.grad_weight.present() + call.grad_bias.present();
  if (summed == 0) {
    const auto space = Worker::space(call, Axes::all(call.x).in_order_of(call.x));
    parallel_for(space.size, 2 * width,
                 [&](Index begin, Index end) { Worker(call, space)(begin, end, nullptr); });
    return;
  }
  const Reduction reduction(call.x, call.grad_weight.present() ? call.grad_weight : call.grad_bias);
  const auto space = Worker::space(call, reduction.axes);
  const auto finish = [&](Index group, const float* sums) {
    for (const Tensor* gradient : {&call.grad_weight, &call.grad_bias}) {
      if (gradient->present()) {
        store_sums(*gradient, group, sums, width);
        sums += width;
      }
    }
  };
  sum_columns(reduction, summed * width, [&] { return Worker(call, space); }, finish);
}

template <bool Centred>
void run(const Forward& call) {
  with_float_type(call.x.dtype, [&]<class T>() {
    const auto as_it_is = [&](const Tensor& tensor) {
      return Parameter<T>::usable_as_it_is(tensor, call.x.dtype);
    };
    const bool alike = as_it_is(call.weight) && (!call.bias.present() || as_it_is(call.bias));
    alike ? forward<T, T, Centred>(call) : forward<T, float, Centred>(call);
  });
}

template <bool Centred>
void run(const Backward& call) {
  with_float_type(call.x.dtype, [&]<class T>() { backward<T, Centred>(call); });
}

constexpr bool kRms = false;
constexpr bool kCentred = true;

template <bool Centred>
void adaptive(const Call& call) {
  const auto& [x, scale, shift, out] = first<4>(call.tensors);
  run<Centred>(Forward{.x = x,
                       .weight = scale,
                       .bias = shift,
                       .out = out,
                       .eps = call.scalars[0],
                       .weight_offset = 1.0});
}

template <bool Centred>
void adaptive_backward(const Call& call) {
  const auto& [grad, x, scale, grad_x, grad_scale] = first<5>(call.tensors);
  run<Centred>(Backward{.grad = grad,
                        .x = x,
                        .weight = scale,
                        .grad_x = grad_x,
                        .grad_weight = grad_scale,
                        .eps = call.scalars[0],
                        .weight_offset = 1.0});
}

}  // namespace

KITCHEN_KERNEL(rms_norm) {
  const auto& [x, weight, out] = first<3>(call.tensors);
  const auto& [eps, offset] = first<2>(call.scalars);
  run<kRms>(Forward{.x = x, .weight = weight, .out = out, .eps = eps, .weight_offset = offset});
}

KITCHEN_KERNEL(layer_norm) {
  const auto& [x, weight, bias, out] = first<4>(call.tensors);
  run<kCentred>(
      Forward{.x = x, .weight = weight, .bias = bias, .out = out, .eps = call.scalars[0]});
}

KITCHEN_KERNEL(add_rms_norm) {
  const auto& [x, residual, weight, out, sum] = first<5>(call.tensors);
  const auto& [eps, offset] = first<2>(call.scalars);
  run<kRms>(Forward{x, residual, weight, kAbsent, out, sum, eps, offset});
}

KITCHEN_KERNEL(add_layer_norm) {
  const auto& [x, residual, weight, bias, out, sum] = first<6>(call.tensors);
  run<kCentred>(Forward{x, residual, weight, bias, out, sum, call.scalars[0]});
}

KITCHEN_KERNEL(adaln) { adaptive<kCentred>(call); }

KITCHEN_KERNEL(rms_adaln) { adaptive<kRms>(call); }

KITCHEN_KERNEL(rms_norm_backward) {
  const auto& [grad, x, weight, grad_sum, grad_x, grad_weight] = first<6>(call.tensors);
  const auto& [eps, offset] = first<2>(call.scalars);
  run<kRms>(Backward{grad, x, weight, grad_sum, grad_x, grad_weight, kAbsent, eps, offset});
}

KITCHEN_KERNEL(layer_norm_backward) {
  const auto& [grad, x, weight, bias, grad_sum, grad_x, grad_weight, grad_bias] =
      first<8>(call.tensors);
  run<kCentred>(
      Backward{grad, x, weight, grad_sum, grad_x, grad_weight, grad_bias, call.scalars[0]});
}

KITCHEN_KERNEL(adaln_backward) { adaptive_backward<kCentred>(call); }

KITCHEN_KERNEL(rms_adaln_backward) { adaptive_backward<kRms>(call); }

}  // namespace kitchen::cpu::KITCHEN_ISA
