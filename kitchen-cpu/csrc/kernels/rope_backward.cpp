// The gradients of RoPE that are not themselves a rotation. Sums over rows follow column_sums.h.
#include "kernels/column_sums.h"
#include "kernels/kernels.h"
#include "kernels/norm_row.h"
#include "kernels/rope_table.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

struct NormBackward {
  const Tensor& grad;
  const Tensor& x;
  const Table table;
  const Tensor& scale;
  const Tensor& grad_x;
  const float eps;
};

// One thread's share: the gradient is rotated by the transposed matrix, kept in fp32, and handed
// to the backward pass of the norm.
template <class T>
class NormWorker {
 public:
  NormWorker(const NormBackward& call, const Space<4>& space)
      : call_(call),
        space_(space),
        xs_(call.x),
        grads_(call.grad),
        grad_xs_(call.grad_x),
        scales_(call.scale, call.x.width(), 0.0f, 1.0f),
        scratch_(2 * call.table.unpacked_size() + call.x.width()) {}

  void operator()(Index begin, Index end, float* sums) {
    enum { kX, kGrad, kTable, kGradX };
    const Table& table = call_.table;
    const Index width = call_.x.width(), pairs = table.pairs(), pitch = table.pitch();
    float* const position = scratch_.get();
    float* const unrotated = position + 2 * table.unpacked_size();
    Index unpacked = -1;
    Cursor<4> row(space_, begin), next(space_, begin + kRowsAhead);
    for (Index index = begin; index < end; ++index, row.advance(), next.advance()) {
      if (row[kTable] != unpacked) {
        unpacked = row[kTable];
        table.unpack(position, unpacked, 0, position + table.unpacked_size());
      }
      const T* grad = grads_.read(row[kGrad]);
      const auto input = [=](auto at, Index start) KITCHEN_LAMBDA { return at.load(grad + start); };
      if (table.interleaved) {
        rotate<true>(unrotated, input, position, pairs, pitch);
      } else {
        rotate<false>(unrotated, input, position, pairs, pitch);
      }
      for_each_vector(width - 2 * pairs, [=](auto at) KITCHEN_LAMBDA {
        at.keep(unrotated + 2 * pairs, at.load(grad + 2 * pairs));
      });
      BackwardRow<false, T, float> norm{.grad = unrotated,
                                        .x = xs_.read(row[kX]),
                                        .weight = scales_.read(0),
                                        .grad_sum = nullptr,
                                        .grad_x = grad_xs_.write(row[kGradX]),
                                        .next_grad = grads_.address(next[kGrad]),
                                        .next_x = xs_.address(next[kX])};
      norm.measure(width, call_.eps);
      norm.finish(0, width, sums, nullptr);
      grad_xs_.commit(row[kGradX]);
    }
  }

 private:
  static constexpr Index kRowsAhead = 8;

  const NormBackward& call_;
  const Space<4>& space_;
  Rows<T> xs_, grads_, grad_xs_;
  WeightRows scales_;
  Buffer<float> scratch_;
};

}  // namespace

KITCHEN_KERNEL(rms_rope_backward) {
  const Tensor* tensors = call.tensors;
  const Tensor& grad_scale = tensors[5];
  const NormBackward problem{.grad = tensors[0],
                             .x = tensors[1],
                             .table = Table::of_matrices(tensors[2], call.scalars[1] != 0, true),
                             .scale = tensors[3],
                             .grad_x = tensors[4],
                             .eps = static_cast<float>(call.scalars[0])};
  const Index width = problem.x.width();
  const Reduction reduction(problem.x, problem.scale);
  const Space<4> space(reduction.axes,
                       {&problem.x, &problem.grad, &problem.table.first, &problem.grad_x});
  with_float_type(problem.x.dtype, [&]<class T>() {
    const auto make_worker = [&] { return NormWorker<T>(problem, space); };
    if (grad_scale.present()) {
      sum_columns(reduction, width, make_worker, [&](Index group, const float* sums) {
        store_sums(grad_scale, group, sums, width);
      });
    } else {
      parallel_for(space.size, 4 * width,
                   [&](Index begin, Index end) { make_worker()(begin, end, nullptr); });
    }
  });
}

// The gradient of entry (r, c) of a matrix sums fma(grad[r], x[c], .) over the rows that use it.
KITCHEN_KERNEL(rope_table_backward) {
  const Tensor& grad = call.tensors[0];
  const Tensor& x = call.tensors[1];
  const Tensor out = without_last_axes(call.tensors[2], 2);
  const bool interleaved = call.scalars[0] != 0;
  const Index offset = static_cast<Index>(call.scalars[1]);
  const Index pairs = out.width();
  const Reduction reduction(x, out);
  const Space<2> space(reduction.axes, {&x, &grad});

  // The sums lie as an unpacked position does (rope_table.h), with no padding.
  const auto finish = [&](Index group, const float* sums) {
    float* matrices = reinterpret_cast<float*>(out.data) + group * 4 * pairs;
    for (Index pair = 0; pair < pairs; ++pair) {
      for (int entry = 0; entry < 4; ++entry) {
        const Index place =
            interleaved ? entry % 2 * 2 * pairs + 2 * pair + entry / 2 : entry * pairs + pair;
        matrices[4 * pair + entry] = narrow<float>(sums[place] + 0.0f);
      }
    }
  };
  with_float_type(x.dtype, [&]<class T>() {
    const auto worker = [&](Index begin, Index end, float* sums) {
      Rows<T> xs(x), grads(grad);
      Cursor<2> row(space, begin);
      for (Index index = begin; index < end; ++index, row.advance()) {
        const T* input = xs.read(row[0]) + offset;
        const T* upstream = grads.read(row[1]) + offset;
        const auto add = [=](auto at, Index plane, Vec a, Vec b) KITCHEN_LAMBDA {
          at.keep(sums + plane * pairs, fused(a, b, at.load(sums + plane * pairs)));
        };
        if (interleaved) {
          for_each_vector(2 * pairs, [=](auto at) KITCHEN_LAMBDA {
            add(at, 0, at.load(upstream), repeat_even(at.load(input)));
            add(at, 2, at.load(upstream), repeat_odd(at.load(input)));
          });
        } else {
          for_each_vector(pairs, [=](auto at) KITCHEN_LAMBDA {
            for (int entry = 0; entry < 4; ++entry) {
              add(at, entry, at.load(upstream + entry / 2 * pairs),
                  at.load(input + entry % 2 * pairs));
            }
          });
        }
      }
    };
    sum_columns(reduction, 4 * pairs, [&] { return worker; }, finish);
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
