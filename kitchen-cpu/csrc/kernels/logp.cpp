// logp = (x[target] - max(x)) / temperature - log(sum(exp((x - max(x)) / temperature))), in the
// order of logp.h.
#include "kernels/logp.h"

#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {

namespace {

// Up to here a part has no more logits than a RowSum has lanes.
constexpr Index kShortRow = kParts * RowSum::kLanes;

class Finder {
 public:
  Finder(const Matrix& logits, const Index* tokens, const Targets& targets,
         const LogpResults& results)
      : logits_(logits), tokens_(tokens), targets_(targets), results_(results) {}

  // Lanes run across the rows, since so short a part would leave most of them idle.
  void run_short_rows() const {
    const Index rows = logits_.rows.size;
    parallel_for(
        divide_up(rows, Vec::kSize), Vec::kSize * (2 * targets_.vocabulary + 64),
        [&](Index begin, Index end) {
          Scratch scratch;
          float* const columns = scratch.take(targets_.vocabulary * Vec::kSize);
          for (Index first = begin * Vec::kSize; first < end * Vec::kSize; first += Vec::kSize) {
            const Index count = smaller(Vec::kSize, rows - first);
            pack(logits_.with_rows(first, count).transposed(), columns, Vec::kSize);
            SummaryOf<Vec> parts[kParts];
            for (int part = 0; part < kParts; ++part) {
              const Index edge = targets_.edge(part);
              parts[part] =
                  summarise_lanes(columns + edge * Vec::kSize, targets_.edge(part + 1) - edge);
            }
            const SummaryOf<Vec> joined = targets_.joined(parts);
            float peaks[Vec::kSize], totals[Vec::kSize], moments[Vec::kSize];
            keep(peaks, joined.peak);
            keep(totals, joined.total);
            keep(moments, joined.moment);
            for (Index lane = 0; lane < count; ++lane) {
              finish(first + lane, {peaks[lane], totals[lane], moments[lane]},
                     [&](Index id) { return columns[id * Vec::kSize + lane]; });
            }
          }
        });
  }

  template <class T>
  void run_long_rows() const {
    const Index rows = logits_.rows.size;
    const Index threads = threads_for(2 * rows * targets_.vocabulary);
    const auto finish_row = [&](Index row, Summary* parts) {
      finish(row, targets_.joined(parts), [&](Index id) {
        return widen(*reinterpret_cast<const T*>(logits_.row(row) + logits_.columns[id]));
      });
    };
    if (rows < 8 * threads && threads > 1) {  // Threads share the parts of so few rows.
      Scratch scratch;
      Summary* const parts = scratch.take<Summary>(rows * kParts);
      parallel_for(rows * kParts, targets_.vocabulary / 4, [&](Index begin, Index end) {
        for (Index item = begin; item < end; ++item) {
          parts[item] = summarise<T>(item / kParts, item % kParts);
        }
      });
      for (Index row = 0; row < rows; ++row) {
        finish_row(row, parts + row * kParts);
      }
      return;
    }
    // Ignored rows cost nothing and come in runs, so threads take a few rows at a time.
    const Index batch = divide_up(32768, targets_.vocabulary);
    Tasks tasks(divide_up(rows, batch));
    tasks.run(threads, [&] {
      for (Index task; tasks.take(task);) {
        for (Index row = task * batch; row < smaller(rows, (task + 1) * batch); ++row) {
          Summary parts[kParts];
          for (int part = 0; part < kParts; ++part) {
            parts[part] = summarise<T>(row, part);
          }
          finish_row(row, parts);
        }
      }
    });
  }

 private:
  Index token(Index row) const { return tokens_ ? tokens_[row] : row; }

  template <class LogitOf>
  void finish(Index row, Summary summary, LogitOf logit_of) const {
    const Index id = targets_[token(row)];
    id == Targets::kIgnored ? results_.ignore(token(row))
                            : results_.finish(targets_, token(row), summary, logit_of(id));
  }

  template <class T>
  Summary summarise(Index row, int part) const {
    const Index first = targets_.edge(part), length = targets_.edge(part + 1) - first;
    const Matrix source = logits_.with_rows(row, 1).with_columns(first, length);
    Summary summary;
    if (targets_[token(row)] == Targets::kIgnored) {
      return summary;
    }
    if (source.columns.adjacent(source.dtype)) {
      results_.add(targets_, summary, true, reinterpret_cast<const T*>(source.row(0)), length);
      return summary;
    }
    float leaf[kLogitLeaf];
    for (Index start = 0; start < length; start += kLogitLeaf) {
      const Index size = smaller(kLogitLeaf, length - start);
      pack(source.with_columns(start, size), leaf, 0);
      results_.add(targets_, summary, start == 0, leaf, size);
    }
    return summary;
  }

  // A leaf in each lane. Its sums are the fold of a RowSum, less the lanes that stay at zero.
  SummaryOf<Vec> summarise_lanes(const float* columns, Index count) const {
    Vec peak = kLowest;
    for (Index index = 0; index < count; ++index) {
      peak = greater(load(columns + index * Vec::kSize), peak);
    }
    Vec totals[RowSum::kLanes], moments[RowSum::kLanes];
    totals[0] = moments[0] = 0.0f;
    for (Index index = 0; index < count; ++index) {
      const Vec t =
          Targets::exponent<Vec>(load(columns + index * Vec::kSize), peak, targets_.factor);
      totals[index] = portable::exp2_within_range(t);
      moments[index] = totals[index] * t;
    }
    for (Index half = RowSum::kLanes / 2; half > 0; count = smaller(count, half), half /= 2) {
      for (Index index = half; index < count; ++index) {
        totals[index - half] = totals[index - half] + totals[index];
        moments[index - half] = moments[index - half] + moments[index];
      }
    }
    return {peak + 0.0f, totals[0], moments[0]};
  }

  const Matrix& logits_;
  const Index* tokens_;
  const Targets& targets_;
  const LogpResults& results_;
};

}  // namespace

void find_logp(const Matrix& logits, const Index* tokens, const Targets& targets,
               const LogpResults& results) {
  const Finder finder(logits, tokens, targets, results);
  if (targets.vocabulary <= kShortRow) {
    return finder.run_short_rows();
  }
  with_float_type(logits.dtype, [&]<class T>() { finder.run_long_rows<T>(); });
}

KITCHEN_KERNEL(logp) {
  Scratch scratch;
  const Targets targets(call.tensors[1], call.tensors[0].width(), call.scalars, scratch);
  find_logp(Matrix::of(call.tensors[0], scratch), nullptr, targets, LogpResults(call.tensors + 2));
}

KITCHEN_KERNEL(logp_backward) {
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
