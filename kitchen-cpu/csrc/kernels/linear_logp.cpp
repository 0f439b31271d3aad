// logp(linear(hidden, weight, bias)), with the bits of the two ops and a few MiB of logits at a
// time.
//
// Ignored tokens are left out before any product. Chunks of the vocabulary end at the edges of the
// leaves of logp.h, which are also edges in the sum for the gradient of `hidden`.
#include "kernels/kernels.h"
#include "kernels/logp.h"
#include "kernels/multiply.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// The tokens that are not ignored, and their logits.
class Projection {
 public:
  Projection(const Tensor& hidden_states, const Tensor& weights, const Tensor& bias,
             const Targets& targets, Scratch& scratch)
      : tokens(scratch.take<Index>(targets.count)),
        places(scratch.take<Index>(targets.count + 1)),
        hidden(Matrix::of(hidden_states, scratch)),
        weight(Matrix::of(weights, scratch)),
        bias_(Matrix::repeated(bias, targets.count, targets.vocabulary)),
        order_(SumOrder::in_parts(weights.width(), kParts, scratch)) {
    for (Index token = 0; token < targets.count; ++token) {
      places[token] = count;
      if (targets[token] != Targets::kIgnored) {
        tokens[count++] = token;
      }
    }
    places[targets.count] = count;
    hidden = without_ignored(hidden, scratch);
  }

  Matrix without_ignored(Matrix matrix, Scratch& scratch) const {
    if (count < matrix.rows.size) {
      Index* const table = scratch.take<Index>(count);
      for (Index row = 0; row < count; ++row) {
        table[row] = matrix.rows[tokens[row]];
      }
      matrix.rows = Side::listed(count, table);
    }
    return matrix;
  }

  // So small a vocabulary is not cut into its parts.
  bool is_one_chunk() const { return weight.rows.size <= kLogitLeaf; }

  // How many logits of each of so many rows to hold: 8 MiB in all, or a block for each thread.
  Index chunk_width(Index rows) const {
    const Index wanted = larger(Index{2} << 20, 256 * 1024 * thread_count()) / larger(rows, 1);
    const Index part = divide_up(weight.rows.size, is_one_chunk() ? 1 : kParts);
    return smaller(part, round_up(larger(wanted, 1), kLogitLeaf));
  }

  // Fills `logits` for the rows from `top` and the ids from `first`.
  void project(Index top, Index first, const Matrix& logits) const {
    const Index width = logits.columns.size;
    multiply({hidden.with_rows(top, logits.rows.size), weight.with_rows(first, width).transposed(),
              bias_.with_columns(first, width), logits},
             order_);
  }

  Index count = 0;
  Index* tokens;  // The token of each row.
  Index* places;  // The number of rows before each token.
  Matrix hidden, weight;

 private:
  Matrix bias_;
  SumOrder order_;
};

// The gradient of `hidden`, whose sum over the vocabulary comes a chunk at a time.
class HiddenGradient {
 public:
  // An absent target has no rows, so nothing is done for it.
  HiddenGradient(const Matrix& target, Scratch& scratch)
      : target_(target),
        rows_(target.present() ? target.rows.size : 0),
        width_(target.columns.size),
        levels_(scratch.take(kLevels * rows_ * width_)) {}

  void add(const Matrix& grad_logits, const Matrix& weight, bool starts_part) {
    Scratch scratch;
    const Index length = weight.rows.size;
    height_ += starts_part;
    multiply({grad_logits, weight, {}, Matrix::of(level(height_ - 1), rows_, width_, width_)},
             starts_part ? SumOrder::in_parts(length, 1, scratch)
                         : SumOrder::continued(length, scratch));
  }

  void end_part(int part) {
    for (; part % 2; part /= 2, --height_) {
      parallel_for(rows_, width_, [&](Index begin, Index end) {
        add_to(level(height_ - 2) + begin * width_, level(height_ - 1) + begin * width_,
               (end - begin) * width_);
      });
    }
  }

  void store() const {
    parallel_for(rows_, width_, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        store_row(target_, row, level(0) + row * width_);
      }
    });
  }

 private:
  static constexpr int kLevels = 4;  // What a tree of 8 parts needs.

  float* level(int index) const { return levels_ + index * rows_ * width_; }

  const Matrix& target_;
  Index rows_, width_;
  float* levels_;
  int height_ = 0;
};

}  // namespace

KITCHEN_KERNEL(linear_logp) {
  const Tensor* const tensors = call.tensors;
  Scratch scratch;
  const Targets targets(tensors[2], tensors[1].shape[kLastAxis - 1], call.scalars, scratch);
  const Projection head(tensors[0], tensors[1], tensors[3], targets, scratch);
  const LogpResults results(tensors + 4);
  for (Index token = 0; token < targets.count; ++token) {
    results.ignore(token);
  }

  const Index most_rows = divide_up(head.count, larger(1, divide_up(head.count, 1024)));
  const Index most_width = head.chunk_width(most_rows);
  const Index pitch = pitch_for(most_width);
  Summary* const parts = scratch.take<Summary>(most_rows * kParts);
  float* const chosen = scratch.take(most_rows);
  float* const logits = scratch.take(most_rows * pitch);
  for (Index top = 0; top < head.count; top += most_rows) {
    const Index rows = smaller(most_rows, head.count - top);
    if (head.is_one_chunk()) {
      const Matrix chunk = Matrix::of(logits, rows, most_width, pitch);
      head.project(top, 0, chunk);
      find_logp(chunk, head.tokens + top, targets, results);
      continue;
    }
    for (int part = 0; part < kParts; ++part) {
      for (Index first = targets.edge(part); first < targets.edge(part + 1); first += most_width) {
        const Index width = smaller(most_width, targets.edge(part + 1) - first);
        head.project(top, first, Matrix::of(logits, rows, width, pitch));
        parallel_for(rows, 2 * width, [&](Index begin, Index end) {
          for (Index row = begin; row < end; ++row) {
            const float* const values = logits + row * pitch;
            results.add(targets, parts[row * kParts + part], first == targets.edge(part), values,
                        width);
            const Index target = targets[head.tokens[top + row]] - first;
            if (target >= 0 && target < width) {
              chosen[row] = values[target];
            }
          }
        });
      }
    }
    for (Index row = 0; row < rows; ++row) {
      results.finish(targets, head.tokens[top + row], targets.joined(parts + row * kParts),
                     chosen[row]);
    }
  }
}

// A chunk holds all tokens, so that the gradient of its weights is finished at once.
KITCHEN_KERNEL(linear_logp_backward) {
  const Tensor* const tensors = call.tensors;
  const Tensor &grad_hidden = tensors[8], &grad_weight = tensors[9], &grad_bias = tensors[10];
  Scratch scratch;
  const Targets targets(tensors[4], tensors[3].shape[kLastAxis - 1], call.scalars, scratch);
  const Projection head(tensors[2], tensors[3], tensors[5], targets, scratch);
  const LogitGradients gradients(targets, tensors[0], tensors[1], tensors[6], tensors[7], scratch);
  const SumOrder over_tokens = SumOrder::in_parts(targets.count, kParts, scratch, head.places);

  const Index rows = head.count;
  const Index most_width = head.chunk_width(rows);
  const Index pitch = pitch_for(most_width);
  float* const logits = scratch.take(rows * pitch);
  const Matrix of_weight = grad_weight.present() ? Matrix::of(grad_weight, scratch) : Matrix{};
  const Matrix of_bias = Matrix::repeated(grad_bias, 1, targets.vocabulary);
  float one = 1.0f;
  const Matrix ones = Matrix::of(&one, rows, 1, 0).transposed();

  // Returns the gradient of a chunk's logits, after making those of its weights.
  const auto run_chunk = [&](Index first, Index width) {
    const Matrix chunk = Matrix::of(logits, rows, width, pitch);
    head.project(0, first, chunk);
    parallel_for(rows, 2 * width + 64, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        gradients.make(head.tokens[row], first, width, logits + row * pitch, logits + row * pitch);
      }
    });
    if (of_weight.present()) {
      multiply({chunk.transposed(), head.hidden, {}, of_weight.with_rows(first, width)},
               over_tokens);
    }
    if (of_bias.present()) {
      multiply({ones, chunk, {}, of_bias.with_columns(first, width)}, over_tokens);
    }
    return chunk;
  };

  Matrix of_hidden;
  if (grad_hidden.present()) {
    of_hidden = Matrix::of(grad_hidden, scratch);
    for (Index token = 0; token < targets.count; ++token) {
      if (targets[token] == Targets::kIgnored) {
        clear_row(of_hidden, token);
      }
    }
    of_hidden = head.without_ignored(of_hidden, scratch);
  }
  if (head.is_one_chunk()) {
    const Matrix chunk = run_chunk(0, most_width);
    if (of_hidden.present()) {
      multiply({chunk, head.weight, {}, of_hidden},
               SumOrder::in_parts(most_width, kParts, scratch));
    }
    return;
  }
  HiddenGradient sums(of_hidden, scratch);
  for (int part = 0; part < kParts; ++part) {
    const Index start = targets.edge(part), limit = targets.edge(part + 1);
    for (Index first = start; first < limit; first += most_width) {
      const Index width = smaller(most_width, limit - first);
      sums.add(run_chunk(first, width), head.weight.with_rows(first, width), first == start);
    }
    sums.end_part(part);
  }
  sums.store();
}

}  // namespace kitchen::cpu::KITCHEN_ISA
