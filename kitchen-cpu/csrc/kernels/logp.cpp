// logp = (x[target] - max(x)) / temperature - log(sum(exp((x - max(x)) / temperature))), in the
// order of logp.h. The ops for a shard of the vocabulary stop before the last joins, and go on
// there.
#include "kernels/logp.h"

#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {

namespace {

// The summary in each lane of a vector.
class LaneSummaries {
 public:
  KITCHEN_INLINE explicit LaneSummaries(const SummaryOf<Vec>& lanes) {
    keep(peaks_, lanes.peak);
    keep(totals_, lanes.total);
    keep(moments_, lanes.moment);
  }

  Summary operator[](Index lane) const { return {peaks_[lane], totals_[lane], moments_[lane]}; }

 private:
  float peaks_[Vec::kSize], totals_[Vec::kSize], moments_[Vec::kSize];
};

// Up to here a part has no more logits than a RowSum has lanes.
constexpr Index kShortRow = kParts * RowSum::kLanes;

// The summaries of a shard, which are contiguous: peak, total, moment and the target's logit.
class ShardResults {
 public:
  static constexpr Index kNumbers = 4;

  explicit ShardResults(const Tensor& out) : out_(reinterpret_cast<float*>(out.data)) {}

  template <class T>
  void add(const Targets& targets, Summary& part, bool starts, const T* logits,
           Index length) const {
    targets.add<true>(part, starts, logits, length);
  }

  void finish(const Targets&, Index token, Summary summary, float chosen) const {
    float* out = out_ + kNumbers * token;
    for (const float value : {summary.peak, summary.total, summary.moment, chosen}) {
      *out++ = narrow<float>(value);
    }
  }

  void ignore(Index token) const {
    for (Index index = 0; index < kNumbers; ++index) {
      out_[kNumbers * token + index] = 0.0f;
    }
  }

 private:
  float* out_;
};

// Column 0 of the logits has the id `first_id`.
template <class Results>
class Finder {
 public:
  Finder(const Matrix& logits, Index first_id, const Index* tokens, const Targets& targets,
         const Results& results)
      : logits_(logits),
        first_id_(first_id),
        tokens_(tokens),
        targets_(targets),
        results_(results) {}

  // Lanes run across the rows, since so short a part would leave most of them idle. It needs the
  // whole vocabulary.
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
            const LaneSummaries joined(targets_.joined(parts));
            for (Index lane = 0; lane < count; ++lane) {
              finish(first + lane, joined[lane],
                     [&](Index id) { return columns[id * Vec::kSize + lane]; });
            }
          }
        });
  }

  template <class T>
  void run_long_rows() const {
    const Index rows = logits_.rows.size, width = logits_.columns.size;
    const Index threads = threads_for(2 * rows * width);
    const auto finish_row = [&](Index row, Summary* parts) {
      finish(row, targets_.joined(parts), [&](Index id) {
        const Index column = id - first_id_;
        if (column < 0 || column >= width) {
          return -kInfinity;
        }
        return widen(*reinterpret_cast<const T*>(logits_.row(row) + logits_.columns[column]));
      });
    };
    if (rows < 8 * threads && threads > 1) {  // Threads share the parts of so few rows.
      Scratch scratch;
      Summary* const parts = scratch.take<Summary>(rows * kParts);
      parallel_for(rows * kParts, width / 4, [&](Index begin, Index end) {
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
    const Index batch = divide_up(32768, width);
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

  // The column at which a part starts. Those that lie outside a shard are empty.
  Index edge(int part) const {
    return smaller(larger(targets_.edge(part) - first_id_, 0), logits_.columns.size);
  }

  template <class LogitOf>
  void finish(Index row, Summary summary, LogitOf logit_of) const {
    const Index id = targets_[token(row)];
    id == Targets::kIgnored ? results_.ignore(token(row))
                            : results_.finish(targets_, token(row), summary, logit_of(id));
  }

  template <class T>
  Summary summarise(Index row, int part) const {
    const Index first = edge(part), length = edge(part + 1) - first;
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
  Index first_id_;
  const Index* tokens_;
  const Targets& targets_;
  const Results& results_;
};

// Where a shard lies. These scalars follow those of Targets.
struct Place {
  Index first_id, vocabulary;

  static Place of(const Call& call) {
    return {static_cast<Index>(call.scalars[3]), static_cast<Index>(call.scalars[4])};
  }
};

void make_gradients(const Call& call, Index first_id, Index vocabulary) {
  const Tensor* const tensors = call.tensors;
  const Tensor &logits = tensors[2], &out = tensors[6];
  Scratch scratch;
  const Matrix rows = Matrix::of(logits, scratch);
  const Matrix result = Matrix::of(out, scratch);
  const Targets targets(tensors[3], vocabulary, call.scalars, scratch);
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
        gradients.make(token, first_id + first, length, values, target.write(place));
        target.commit(place, length);
      }
    });
  });
}

}  // namespace

void find_logp(const Matrix& logits, const Index* tokens, const Targets& targets,
               const LogpResults& results) {
  const Finder finder(logits, 0, tokens, targets, results);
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

KITCHEN_KERNEL(logp_backward) { make_gradients(call, 0, call.tensors[2].width()); }

KITCHEN_KERNEL(logp_shard) {
  const auto [first_id, vocabulary] = Place::of(call);
  Scratch scratch;
  const Targets targets(call.tensors[1], vocabulary, call.scalars, scratch);
  const Matrix logits = Matrix::of(call.tensors[0], scratch);
  const ShardResults results(call.tensors[2]);
  const Finder finder(logits, first_id, nullptr, targets, results);
  with_float_type(logits.dtype, [&]<class T>() { finder.run_long_rows<T>(); });
}

// The shards are cut into 8 parts too. To join an empty part changes no bit. Lanes run across the
// tokens.
KITCHEN_KERNEL(logp_join) {
  Scratch scratch;
  const Targets targets(call.tensors[1], Place::of(call).vocabulary, call.scalars, scratch);
  const Matrix summaries = Matrix::of(call.tensors[0], scratch);
  const Index shards = call.tensors[0].shape[kLastAxis - 1];
  const LogpResults results(call.tensors + 2);
  const auto join_vector = [&](Index first) {
    const Index count = smaller(Vec::kSize, targets.count - first);
    float numbers[4][Vec::kSize] = {};
    SummaryOf<Vec> parts[kParts];
    Vec chosen = -kInfinity;
    for (int part = 0; part < kParts; ++part) {
      for (Index shard = part * shards / kParts; shard < (part + 1) * shards / kParts; ++shard) {
        for (Index lane = 0; lane < count; ++lane) {
          const char* const row = summaries.row((first + lane) * shards + shard);
          unrolled<4>([&](int index) KITCHEN_LAMBDA {
            numbers[index][lane] = *reinterpret_cast<const float*>(row + summaries.columns[index]);
          });
        }
        parts[part] =
            targets.joined(parts[part], {load(numbers[0]), load(numbers[1]), load(numbers[2])});
        chosen = greater(chosen, load(numbers[3]));
      }
    }
    const LaneSummaries joined(targets.joined(parts));
    keep(numbers[3], chosen);
    for (Index lane = 0; lane < count; ++lane) {
      if (targets[first + lane] == Targets::kIgnored) {
        results.ignore(first + lane);
      } else {
        results.finish(targets, first + lane, joined[lane], numbers[3][lane]);
      }
    }
  };
  parallel_for(divide_up(targets.count, Vec::kSize), 8 * Vec::kSize * (shards + kParts),
               [&](Index begin, Index end) {
                 for (Index vector = begin; vector < end; ++vector) {
                   join_vector(vector * Vec::kSize);
                 }
               });
}

KITCHEN_KERNEL(logp_shard_gradient) {
  const auto [first_id, vocabulary] = Place::of(call);
  make_gradients(call, first_id, vocabulary);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
