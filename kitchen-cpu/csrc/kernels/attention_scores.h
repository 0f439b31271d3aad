// The scores of some queries against one block of keys. Forward and backward share this code.
#pragma once

#include "kernels/attention_problem.h"
#include "kernels/tile.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Between the channels of a block of keys that is stored channel by channel.
constexpr Index kKeyPitch = pitch_for(kKeyBlock);

// From `q . k` to a score to base 2. A bias is minus infinity for a hidden key, and otherwise the
// additive mask or 0.
struct Scoring {
  explicit Scoring(const Problem& problem)
      : caps(problem.softcap != 0),
        adds(problem.mask.present() && problem.mask.rows.dtype != DType::kBool),
        factor(static_cast<float>(caps ? problem.scale / problem.softcap
                                       : problem.scale * portable::kLog2E)),
        cap(static_cast<float>(problem.softcap * portable::kLog2E)) {}

  KITCHEN_INLINE static Vec unless_hidden(Vec bias, Vec value, Vec otherwise) {
    return if_at_most(bias, -kInfinity, otherwise, value);
  }

  KITCHEN_INLINE Vec masked(Vec score, Vec bias) const {
    constexpr auto kToBase2 = static_cast<float>(portable::kLog2E);
    return unless_hidden(bias, adds ? greater(kLowest, fused(bias, kToBase2, score)) : score,
                         -kInfinity);
  }

  // Finishes `count` vectors of products that were multiplied by `factor`. `bias` may be null.
  KITCHEN_INLINE void finish(float* scores, const float* bias, Index count) const {
    for (Index at = 0; (caps || bias) && at < count * Vec::kSize; at += Vec::kSize) {
      const Vec score = caps ? portable::tanh(load(scores + at)) * cap : load(scores + at);
      keep(scores + at, bias ? masked(score, load(bias + at)) : score);
    }
  }

  bool caps, adds;
  float factor, cap;
};

// Queries that are worked on together, in ascending order. So their ranges ascend too.
class Queries {
 public:
  Queries(const Problem& problem, Index capacity, Scratch& scratch)
      : heads(scratch.take<Index>(capacity)),
        tokens(scratch.take<Index>(capacity)),
        problem_(problem),
        ranges_(scratch.take<Range>(capacity)),
        mask_rows_(scratch.take<Index>(capacity)),
        offsets_(scratch.take<Index>(capacity)) {}

  void start(Index batch, Index response) {
    sequence = problem_.sequences + batch;
    origin_ = {batch, response, 0};
    count = 0;
  }

  void add(Index head, Index query) {
    heads[count] = head;
    tokens[count] = sequence->first_query + query;
    ranges_[count] = problem_.visible(*sequence, query);
    mask_rows_[count] = offset(problem_.mask, count);
    ++count;
  }

  Index offset(const View& view, Index row) const {
    return view.offset({origin_.batch, origin_.response, heads[row]}, tokens[row]);
  }

  // Their rows of a tensor. The matrix holds until the next call.
  Matrix rows_of(const View& view) {
    for (Index row = 0; row < count; ++row) {
      offsets_[row] = offset(view, row);
    }
    return view.listed(count, offsets_);
  }

  Range all() const { return {0, count}; }
  Range panel(Index first) const { return {first, smaller(count, first + Vec::kSize)}; }

  Range blocks() const {
    return {ranges_[0].begin / kKeyBlock, divide_up(ranges_[count - 1].end, kKeyBlock)};
  }

  // The keys of a block that any of some rows may see, counted from the start of the block.
  Range seen(Range rows, Index block) const {
    return {within(ranges_[rows.begin].begin, block), within(ranges_[rows.end - 1].end, block)};
  }

  // Does each of the rows see each of the keys, with no bias?
  bool see_all(Range rows, Index block, Range keys) const {
    return !problem_.mask.present() && within(ranges_[rows.end - 1].begin, block) <= keys.begin &&
           within(ranges_[rows.begin].end, block) >= keys.end;
  }

  // Makes the bias of one panel, with a vector at `bias + key * pitch` for each of the keys.
  // Returns whether any is visible.
  bool bias_by_key(Range rows, Index block, Range keys, float* bias, Index pitch) const {
    float firsts[Vec::kSize] = {}, ends[Vec::kSize] = {};
    for (Index lane = 0; lane < rows.size(); ++lane) {
      firsts[lane] = static_cast<float>(within(ranges_[rows.begin + lane].begin, block));
      ends[lane] = static_cast<float>(within(ranges_[rows.begin + lane].end, block));
    }
    Index columns[kKeyBlock];
    const bool has_mask = problem_.mask.present();
    if (has_mask) {
      pack(mask(rows, block, keys, columns).transposed(), bias + keys.begin * pitch, pitch);
    }
    Vec visible = 0.0f;
    for (Index key = keys.begin; key < keys.end; ++key) {
      const Vec number = static_cast<float>(key);
      Vec value = has_mask ? load(bias + key * pitch) : 0.0f;
      value = if_at_most(load(firsts), number, value, -kInfinity);
      value = if_at_most(load(ends), number, -kInfinity, value);
      keep(bias + key * pitch, value);
      visible = Scoring::unless_hidden(value, 1.0f, visible);
    }
    RowMax any;
    any.add(Whole{0}, visible);
    return any.result() > 0;
  }

  // Makes the bias of all rows, each kKeyBlock long. `keys` starts at a whole vector.
  void bias_by_row(Index block, Range keys, float* bias) const {
    Index columns[kKeyBlock];
    if (problem_.mask.present()) {
      pack(mask(all(), block, keys, columns), bias + keys.begin, kKeyBlock);
    }
    for (Index row = 0; row < count; ++row, bias += kKeyBlock) {
      const Range visible = seen({row, row + 1}, block);
      for (Index key = 0; key < kKeyBlock; ++key) {
        const bool hidden = key < visible.begin || key >= visible.end;
        bias[key] = hidden ? -kInfinity : problem_.mask.present() ? bias[key] : 0.0f;
      }
    }
  }

  const Sequence* sequence = nullptr;
  Index count = 0;
  Index *heads, *tokens;

 private:
  static Index within(Index key, Index block) {
    return larger(0, smaller(kKeyBlock, key - block * kKeyBlock));
  }

  Matrix mask(Range rows, Index block, Range keys, Index* columns) const {
    Matrix matrix = problem_.mask.listed(rows.size(), mask_rows_ + rows.begin);
    const Index first = block * kKeyBlock + keys.begin;
    if (!sequence->places) {
      return matrix.with_columns(first, keys.size());
    }
    for (Index key = 0; key < keys.size(); ++key) {
      columns[key] = matrix.columns[sequence->places[first + key]];
    }
    matrix.columns = Side::listed(keys.size(), columns);
    return matrix;
  }

  const Problem& problem_;
  Head origin_{};
  Range* ranges_;
  Index *mask_rows_, *offsets_;
};

// Some keys of a block, by their numbers in the sequence.
inline Range in_sequence(Index block, Range keys) {
  return {block * kKeyBlock + keys.begin, block * kKeyBlock + keys.end};
}

// Are the first `width` floats of some rows finite? The rest of their last vector counts too.
inline bool all_finite(const float* values, Index rows, Index width, Index pitch) {
  Vec sum = 0.0f;
  for (Index row = 0; row < rows; ++row) {
    Vec zeros = 0.0f;
    for (Index at = row * pitch; at < row * pitch + width; at += Vec::kSize) {
      zeros = zeros + (load(values + at) - load(values + at));
    }
    sum = sum + zeros;
  }
  return simd::fold(simd::add(sum.low, sum.high)) == 0.0f;
}

// The bias of the weights in a product, laid out like them. At most one of the two is given.
struct Hidden {
  const float* in_a = nullptr;
  const float* in_b = nullptr;
};

// Calls `finish(row, sum)` for `rows` chains from `start(row)`, and perhaps for some padding.
//
// A hidden key has a weight of 0, which changes no sum unless it meets NaN or infinity. Only then
// need the caller give `hidden`, with which such terms are selected away.
template <Index RowStride, class Start, class Finish, class Meanwhile = Idle>
[[gnu::noinline]] void multiply_rows(Index rows, Operands operands, Hidden hidden, Start start,
                                     Finish finish, Meanwhile meanwhile = {}) {
  if (hidden.in_a || hidden.in_b) [[unlikely]] {
    for (Index row = 0; row < rows; ++row) {
      Vec sum = start(row);
      for (Index k = 0; k < operands.length; ++k) {
        const Index a = row * RowStride + k * operands.a_step, b = k * operands.b_step;
        const Vec bias = hidden.in_a ? hidden.in_a[a] : load(hidden.in_b + b);
        sum = Scoring::unless_hidden(bias, fused(operands.a[a], load(operands.b + b), sum), sum);
      }
      finish(row, sum);
    }
    return;
  }
  for_each_tile(rows, [&](auto tile, Index first) KITCHEN_LAMBDA {
    tile.each([&](Index row, Vec& sum) KITCHEN_LAMBDA { sum = start(first + row); });
    tile.template add_products<RowStride>({operands.a + first * RowStride, operands.a_step,
                                           operands.b, operands.b_step, operands.length},
                                          meanwhile);
    tile.each([&](Index row, Vec& sum) KITCHEN_LAMBDA { finish(first + row, sum); });
  });
}

inline constexpr auto kFromZero = [](Index) KITCHEN_LAMBDA { return Vec(0.0f); };

// Stores `factor` times each chain from zero, as a vector at `target + row * pitch`.
template <Index RowStride, class Meanwhile = Idle>
void multiply_into(Index rows, Operands operands, Hidden hidden, float factor, float* target,
                   Index pitch, Meanwhile meanwhile = {}) {
  multiply_rows<RowStride>(
      rows, operands, hidden, kFromZero,
      [=](Index row, Vec sum) KITCHEN_LAMBDA { keep(target + row * pitch, sum * factor); },
      meanwhile);
}

// Stores rows of a result from a panel, which holds a vector of rows for each channel. `spare` has
// room for a vector of rows.
inline void store_panel(const float* panel, const Matrix& target, float factor, float* spare) {
  const Index pitch = pitch_for(target.columns.size);
  pack(Matrix::of(panel, target.columns.size, target.rows.size, Vec::kSize).transposed(), spare,
       pitch);
  for (Index row = 0; row < target.rows.size; ++row) {
    store_row(target, row, spare + row * pitch, factor);
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
