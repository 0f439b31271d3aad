// The causal softmax. Over the keys that a row sees, with R a RowSum:
//
//   e = exp(x - max(x))      y = e / R(e)      grad_x = y * (grad - R(grad, y))
#include "kernels/kernels.h"
#include "kernels/rows.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// Calls `body(seen, first, second, out, spare)` with the rows of up to two inputs and of the
// output, and clears the rest of the output's row.
template <class Body>
void for_each_causal_row(const Tensor& first, const Tensor& second, const Tensor& out, Body body) {
  const Index keys = out.width();
  const Index queries = out.shape[kLastAxis - 1];
  const Space<3> space(Axes::all(out), {&out, &first, &second});
  // Late rows are longer, so threads take a few at a time.
  const Index batch = divide_up(16384, keys);
  with_float_type(out.dtype, [&]<class T>() {
    Tasks tasks(divide_up(space.size, batch));
    tasks.run(threads_for(2 * space.size * keys), [&] {
      Rows<T> outs(out), firsts(first), seconds(second);
      Buffer<float> spare(round_up(keys, Vec::kSize));
      for (Index task; tasks.take(task);) {
        Cursor<3> row(space, task * batch);
        for (Index index = task * batch; index < smaller(space.size, (task + 1) * batch);
             ++index, row.advance()) {
          const Index seen = larger(0, index % queries + 1 + keys - queries);
          T* const target = outs.write(row[0]);
          body(seen, firsts.read(row[1], seen), seconds.read(row[2], seen), target, spare.get());
          std::memset(target + seen, 0, (keys - seen) * sizeof(T));
          outs.commit(row[0]);
        }
      }
    });
  });
}

}  // namespace

KITCHEN_KERNEL(causal_softmax) {
  const auto body = []<class T>(Index seen, const T* scores, const T*, T* out, float* powers) {
    RowMax most;
    sum_each_vector(seen, [&](auto at) KITCHEN_LAMBDA { most.add(at, at.load(scores)); });
    const Vec peak = most.result();
    RowSum sum;
    sum_each_vector(seen, [&](auto at) KITCHEN_LAMBDA {
      const Vec power = portable::exp(at.load(scores) - peak);
      keep(powers + at.index, power);
      sum.add(at, power);
    });
    const Vec total = sum.total();
    for_each_vector(
        seen, [=](auto at) KITCHEN_LAMBDA { at.store(out, load(powers + at.index) / total); });
  };
  for_each_causal_row(call.tensors[0], kAbsent, call.tensors[1], body);
}

KITCHEN_KERNEL(causal_softmax_backward) {
  // The hardware does not follow rows that are read in part. The next most likely lies this far on.
  const Index keys = call.tensors[0].width();
  const auto body = [=]<class T>(Index seen, const T* grad, const T* weights, T* out, float*) {
    RowSum sum;
    sum_each_vector(seen, [&](auto at) KITCHEN_LAMBDA {
      at.prefetch(grad + keys);
      at.prefetch(weights + keys);
      sum.add_product(at, at.load(grad), at.load(weights));
    });
    const Vec along = sum.total();
    for_each_vector(seen, [=](auto at) KITCHEN_LAMBDA {
      at.store(out, at.load(weights) * (at.load(grad) - along));
    });
  };
  for_each_causal_row(call.tensors[0], call.tensors[1], call.tensors[2], body);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
