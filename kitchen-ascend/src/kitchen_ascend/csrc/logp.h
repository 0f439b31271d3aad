// logp = (x[target] - max(x)) / temperature - log(sum(exp((x - max(x)) / temperature)))
//
// The vocabulary is cut as in sum_order.h, into leaves of 1024. A leaf stays in registers and is
// summed about its own largest logit, so the logits are read once. docs/numerics.md has each step.
#pragma once

#include "sum_order.h"
#include "tiling.h"

namespace kitchen::npu {

constexpr int kLogitLeaf = 1024;
constexpr Index kIgnored = -1;

struct Targets {
  Tensor ids;
  Index vocabulary, ignore_index;
  float temperature, factor;

  // The exponent t of a logit, to base 2.
  KITCHEN_INLINE static Vec exponent(Vec logit, Vec peak, float factor) {
    return greater(-127.0f, (moved(logit) - moved(peak)) * factor);
  }
};

// The targets of a band of tokens.
struct Chosen {
  Index ids[kMostRows];
  Vec counted;  // A column of 1, with 0 for an ignored token.
  bool any_counts = false, all_count = true;

  KITCHEN_INLINE Chosen(Core& core, const Targets& targets, Piece rows)
      : counted(core, {rows.count, kBlock}) {
    const Matrix given = Matrix::of(targets.ids, rows.first);
    for (int row = 0; row < rows.count; ++row) {
      const Index id = given.at(row, 0).integer();
      const bool counts = id != targets.ignore_index;
      require(!counts || (0 <= id && id < targets.vocabulary));
      ids[row] = counts ? id : kIgnored;
      set_row(counted, row, counts ? 1.0f : 0.0f);
      any_counts = any_counts || counts;
      all_count = all_count && counts;
    }
  }

  // Clears the rows of ignored tokens, whatever they hold.
  KITCHEN_INLINE Vec or_zero(Vec x) const {
    if (all_count) {
      return x;
    }
    const Mask counts = spread(counted, x.shape.pitch) > 0.0f;
    return select(counts, moved(x), 0.0f);
  }
};

// Some logits, as columns: their peak, the sum of e = 2^t, and the sum of e * t if it is wanted.
struct Summary {
  Vec peak, total, moment;
  float factor = 0.0f;

  KITCHEN_INLINE Summary about(const Vec& new_peak) const {
    const Vec shift = Targets::exponent(peak, new_peak, factor);
    const Vec power = portable::exp2_within_range(shift), scaled = total * power;
    return {new_peak, scaled, moment.is_constant() ? moment : fused(shift, scaled, moment * power),
            factor};
  }
};

KITCHEN_INLINE Summary operator+(Summary first, Summary second) {
  const Vec peak = greater(first.peak, second.peak);
  first = first.about(peak);
  second = second.about(peak);
  return {peak, first.total + second.total,
          first.moment.is_constant() ? first.moment : first.moment + second.moment, first.factor};
}

struct Logp {
  Targets targets;
  Tensor logits, logp, entropy, statistics;
  Tiling tiling;
};

KITCHEN_INLINE Summary summarise(Core& core, const Logp& call, Piece rows, Piece leaf) {
  const Shape shape = call.tiling.shape(rows);
  Band<4> x(core, Matrix::of(call.logits, rows.first).at(0, leaf.first), shape, leaf.count);
  RowMax largest(core, rows.count);
  for (const Piece piece : x.tiles()) {
    largest.take(x[piece], piece.count);
  }
  const Vec peak = largest.result() + 0.0f, peaks = spread(peak, shape.pitch);
  RowSum total(core, rows.count), moment(core, rows.count);
  for (const Piece piece : x.tiles()) {
    const Vec t = Targets::exponent(x[piece], peaks, call.targets.factor);
    const Vec e = portable::exp2_within_range(t);
    total.take(e, piece.count);
    if (call.entropy.present()) {
      moment.take_products(e, t, piece.count);
    }
  }
  return {peak, total.result(), call.entropy.present() ? moment.result() : Vec(),
          call.targets.factor};
}

KITCHEN_INLINE Summary summarise_rows(Core& core, const Logp& call, Piece rows) {
  Tree<Summary> tree;
  for (int part = 0; part < kParts; ++part) {
    const Pieces leaves = leaves_of(call.tiling.width, part, kParts, kLogitLeaf);
    Summary summary = summarise(core, call, rows, *leaves);
    for (const Piece leaf : Pieces{leaves.first + kLogitLeaf, leaves.limit, kLogitLeaf}) {
      summary = moved(summary) + summarise(core, call, rows, leaf);
    }
    tree.take(moved(summary));
  }
  return tree.root();
}

KITCHEN_INLINE void logp(const Logp& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Piece rows = call.tiling.band(task);
    const Chosen chosen(core, call.targets, rows);
    Vec result = chosen.counted, entropy = result, peak = result, total = result;
    if (chosen.any_counts) {
      const Summary summary = summarise_rows(core, call, rows);
      const Matrix logits = Matrix::of(call.logits, rows.first);
      const Vec at_target(core, {rows.count, kBlock}), log_total = logarithm(summary.total);
      for (int row = 0; row < rows.count; ++row) {
        const Vec logit = load_column(core, logits.at(row, larger<Index>(0, chosen.ids[row])), 1);
        copy_window(window(at_target, row), window(logit), 1, kBlock);
      }
      peak = summary.peak;
      total = summary.total;
      result = (at_target - peak) / call.targets.temperature - log_total;
      if (call.entropy.present()) {
        entropy = fused(summary.moment / total, -portable::kLn2, log_total);
      }
    }
    store(Matrix::of(call.logp, rows.first), chosen.or_zero(result), 1);
    if (call.entropy.present()) {
      store(Matrix::of(call.entropy, rows.first), chosen.or_zero(entropy), 1);
    }
    if (call.statistics.present()) {
      const Matrix statistics = Matrix::of(call.statistics, rows.first);
      store(statistics, chosen.or_zero(peak), 1);
      store(statistics.at(0, 1), chosen.or_zero(total), 1);
    }
  }
}

struct LogpBackward {
  Targets targets;
  Tensor logits, grad, grad_entropy, entropy, statistics;
  Tensor out;  // It may be `logits`.
  Tiling tiling;
  Index first_id;  // That of column 0.
  Index span;      // The columns in a task, which share the constants of their rows.
};

KITCHEN_INLINE void logp_backward(const LogpBackward& call) {
  Core core;
  const float temperature = call.targets.temperature;
  const int span = static_cast<int>(call.span);
  const Index spans = divide_up(call.tiling.width, span);
  for (const Index task : own_tasks(call.tiling.bands() * spans)) {
    const Piece rows = call.tiling.band(task / spans);
    const Piece columns = piece_of(call.tiling.width, span, task % spans);
    const Shape shape = call.tiling.shape(rows);
    const Matrix logits = Matrix::of(call.logits, rows.first);
    const Matrix out = Matrix::of(call.out, rows.first);
    const Chosen chosen(core, call.targets, rows);
    if (!chosen.any_counts) {
      store_zeros(core, out.at(0, columns.first), rows.count, columns.count);
      continue;
    }
    const Matrix statistics = Matrix::of(call.statistics, rows.first);
    const Vec peak = spread(load_column(core, statistics, rows.count), shape.pitch);
    const Vec total = load_column(core, statistics.at(0, 1), rows.count);
    const Vec pull = load_column(core, Matrix::of(call.grad, rows.first), rows.count) / temperature;
    Vec base = -pull / total, slope;
    if (call.grad_entropy.present()) {
      const Vec grad = load_column(core, Matrix::of(call.grad_entropy, rows.first), rows.count);
      const Vec entropy = load_column(core, Matrix::of(call.entropy, rows.first), rows.count);
      const Vec g = -(grad / temperature) / total;
      base = fused(g, entropy - logarithm(total), moved(base));
      slope = spread(g * portable::kLn2, shape.pitch);
    }
    base = spread(base, shape.pitch);
    for (const Piece piece : Pieces{columns.first, columns.end(), shape.pitch}) {
      const Vec t = Targets::exponent(load(core, logits.at(0, piece.first), shape, piece.count),
                                      peak, call.targets.factor);
      const Vec y =
          portable::exp2_within_range(t) * (slope.is_constant() ? base : fused(t, slope, base));
      for (int row = 0; row < rows.count; ++row) {
        const Index column = chosen.ids[row] - call.first_id - piece.first;
        if (0 <= column && column < piece.count) {  // Elsewhere in the block, -0 adds nothing.
          const Mask is_target =
              column_numbers(core, {1, kBlock}) == static_cast<float>(column % kBlock);
          const Vec own = copy_of(core, window(pull, row), {1, kBlock}, kBlock);
          const auto block = window(y, row, static_cast<int>(column - column % kBlock)).start;
          issue<Op::kAdd>(block, block, select(is_target, own, -0.0f).local(), kBlock);
        }
      }
      store(out.at(0, piece.first), chosen.or_zero(y), piece.count);
    }
  }
}

struct CountedRows {
  Targets targets;
  Tensor x, out;
  Tiling tiling;
};

// x + 0, with zeros for the tokens that are ignored.
KITCHEN_INLINE void counted_rows(const CountedRows& call) {
  Core core;
  for (const Index task : own_tasks(call.tiling.tiles())) {
    const Tile tile(core, call.tiling, task);
    tile.store(call.out, Chosen(core, call.targets, tile.rows).or_zero(tile.load(call.x) + 0.0f));
  }
}

}  // namespace kitchen::npu
