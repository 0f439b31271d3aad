// logp = (x[target] - max(x)) / temperature - log(sum(exp((x - max(x)) / temperature))), in the
// order of logp.h.
#include "kernels/logp.h"

#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {

void logp(const Call& call) {
  const Tensor& logits = call.tensors[0];
  Scratch scratch;
  const Matrix rows = Matrix::of(logits, scratch);
  const Targets targets(call.tensors[1], logits.width(), call.scalars, scratch);
  const LogpResults results(call.tensors + 2);

  with_float_type(logits.dtype, [&]<class T>() {
    const auto summarise = [&](Rows<T>& source, Index token, int part) {
      const Index first = targets.edge(part);
      const Index length = targets.edge(part + 1) - first;
      Summary summary;
      if (targets[token] != Targets::kIgnored) {
        const T* const values = source.read(rows.rows[token] + rows.columns[first], length);
        results.add(targets, summary, true, values, length);
      }
      return summary;
    };
    const auto finish = [&](Index token, Summary* parts) {
      if (targets[token] == Targets::kIgnored) {
        return results.ignore(token);
      }
      const char* const chosen = rows.row(token) + rows.columns[targets[token]];
      results.finish(targets, token, parts, widen(*reinterpret_cast<const T*>(chosen)));
    };

    const Index threads = threads_for(2 * targets.count * logits.width());
    if (targets.count < 8 * threads && threads > 1) {  // Threads share the parts of so few rows.
      Summary* const parts = scratch.take<Summary>(targets.count * kParts);
      parallel_for(targets.count * kParts, logits.width() / 4 + 1, [&](Index begin, Index end) {
        Rows<T> source(logits);
        for (Index item = begin; item < end; ++item) {
          parts[item] = summarise(source, item / kParts, item % kParts);
        }
      });
      for (Index token = 0; token < targets.count; ++token) {
        finish(token, parts + token * kParts);
      }
      return;
    }
    // Ignored rows cost nothing and come in runs, so threads take a few rows at a time.
    const Index batch = divide_up(32768, logits.width());
    Tasks tasks(divide_up(targets.count, batch));
    tasks.run(threads, [&] {
      Rows<T> source(logits);
      for (Index task; tasks.take(task);) {
        for (Index token = task * batch; token < smaller(targets.count, (task + 1) * batch);
             ++token) {
          Summary parts[kParts];
          for (int part = 0; part < kParts; ++part) {
            parts[part] = summarise(source, token, part);
          }
          finish(token, parts);
        }
      }
    });
  });
}

void logp_backward(const Call& call) {
  const Tensor* const tensors = call.tensors;
  const Tensor &logits = tensors[2], &out = tensors[6];
  Scratch scratch;
  const Matrix rows = Matrix::of(logits, scratch);
  const Matrix result = Matrix::of(out, scratch);
  const Targets targets(tensors[3], logits.width(), call.scalars, scratch);
  const LogitGradients gradients(targets, tensors[0], tensors[1], tensors[4], tensors[5], scratch);

  constexpr Index kPiece = 32768;
  const Index width = smaller(kPiece, logits.width());
  const Index pieces = divide_up(logits.width(), kPiece);
  with_float_type(logits.dtype, [&]<class T>() {
    parallel_for(targets.count * pieces, 2 * width, [&](Index begin, Index end) {
      Rows<T> source(logits, logits.step(), width), target(out, out.step(), width);
      for (Index item = begin; item < end; ++item) {
        const Index token = item / pieces;
        const Index first = item % pieces * kPiece;
        const Index length = smaller(kPiece, logits.width() - first);
        if (targets[token] == Targets::kIgnored) {
          clear_row(result.with_columns(first, length), token);
          continue;
        }
        const Index place = result.rows[token] + result.columns[first];
        const T* const values = source.read(rows.rows[token] + rows.columns[first], length);
        gradients.make(token, first, length, values, target.write(place));
        target.commit(place, length);
      }
    });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
