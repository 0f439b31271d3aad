// What logp and linear_logp share: the sums over the vocabulary, and the gradient of a logit.
//
// The vocabulary is cut into 8 parts, and each part into leaves of 1024. A leaf is summed about its
// own largest logit, so a row is read from memory once, and can come in pieces. Leaves join left to
// right, and parts in a balanced tree. docs/numerics.md has each operation.
#pragma once

#include "kernels/column_sums.h"
#include "kernels/matrix.h"

namespace kitchen::cpu::KITCHEN_ISA {

constexpr Index kLogitLeaf = 1024;

// Some logits, as their peak, the sum of e = 2^t, and the sum of e * t.
template <class V>
struct SummaryOf {
  V peak = kLowest;
  V total = 0.0f;
  V moment = 0.0f;
};

using Summary = SummaryOf<float>;

// The tokens of a call, and its options.
class Targets {
 public:
  static constexpr Index kIgnored = -1;

  // The spec has checked the targets. They are copied and checked again, because another thread
  // could change them, and they become addresses.
  Targets(const Tensor& targets, Index vocabulary, const double* scalars, Scratch& scratch)
      : vocabulary(vocabulary),
        temperature(static_cast<float>(scalars[0])),
        factor(static_cast<float>(portable::kLog2E / scalars[0])) {
    const Side places = Side::flattened(targets, targets, kRank, scratch);
    count = places.size;
    ids_ = scratch.take<Index>(count);
    for (Index token = 0; token < count; ++token) {
      const Index id = read_integer(targets, places[token]);
      const bool ignored = id >> 32 == scalars[1] && (id & 0xffffffff) == scalars[2];
      if (!ignored && (id < 0 || id >= vocabulary)) {
        throw std::out_of_range("`targets` must lie within the vocabulary");
      }
      ids_[token] = ignored ? kIgnored : id;
    }
  }

  Index operator[](Index token) const { return ids_[token]; }
  Index edge(int part) const { return part * vocabulary / kParts; }

  // The exponent t of a logit, to base 2.
  template <class V>
  KITCHEN_INLINE static V exponent(V logit, V peak, V factor) {
    return greater(V(-127.0f), (logit - peak) * factor);
  }

  template <class V>
  SummaryOf<V> joined(SummaryOf<V> left, SummaryOf<V> right) const {
    const V peak = greater(left.peak, right.peak);
    for (SummaryOf<V>* side : {&left, &right}) {
      const V shift = exponent<V>(side->peak, peak, factor);
      const V power = portable::exp2_within_range(shift);
      side->total = side->total * power;
      side->moment = fused(shift, side->total, side->moment * power);
    }
    return {peak, left.total + right.total, left.moment + right.moment};
  }

  // It overwrites the parts.
  template <class V>
  SummaryOf<V> joined(SummaryOf<V>* parts) const {
    for (int step = 1; step < kParts; step *= 2) {
      for (int part = 0; part < kParts; part += 2 * step) {
        parts[part] = joined(parts[part], parts[part + step]);
      }
    }
    return parts[0];
  }

  // Adds logits to a part. They start at the edge of a leaf.
  template <bool WithMoment, class T>
  [[gnu::noinline]] void add(Summary& part, bool starts, const T* logits, Index length) const {
    for (Index first = 0; first < length; first += kLogitLeaf) {
      const T* const leaf = logits + first;
      const Index size = smaller(kLogitLeaf, length - first);
      RowMax most;
      sum_each_vector(size, [&](auto at) KITCHEN_LAMBDA { most.add(at, at.load(leaf)); });
      const float peak = most.result();
      RowSum total, moment;
      sum_each_vector(size, [&, factor = factor](auto at) KITCHEN_LAMBDA {
        at.prefetch(leaf + kLogitLeaf);
        const Vec t = exponent<Vec>(at.load(leaf), peak, factor);
        const Vec power = portable::exp2_within_range(t);
        total.add(at, power);
        if constexpr (WithMoment) {
          moment.add_product(at, power, t);
        }
      });
      const Summary summary{peak, total.total(), moment.total()};
      part = starts && first == 0 ? summary : joined(part, summary);
    }
  }

  Index count;
  Index vocabulary;
  float temperature;
  float factor;

 private:
  Index* ids_;
};

// The results of a forward call, which are contiguous.
class LogpResults {
 public:
  explicit LogpResults(const Tensor* outputs)
      : logp_(floats(outputs[0])), entropy_(floats(outputs[1])), statistics_(floats(outputs[2])) {}

  template <class T>
  void add(const Targets& targets, Summary& part, bool starts, const T* logits,
           Index length) const {
    entropy_ ? targets.add<true>(part, starts, logits, length)
             : targets.add<false>(part, starts, logits, length);
  }

  void finish(const Targets& targets, Index token, Summary summary, float chosen) const {
    const auto [peak, total, moment] = summary;
    const float logarithm = portable::log(total);
    store(token, (chosen - peak) / targets.temperature - logarithm,
          fused(moment / total, -portable::kLn2, logarithm), peak, total);
  }

  void ignore(Index token) const { store(token, 0.0f, 0.0f, 0.0f, 0.0f); }

 private:
  static float* floats(const Tensor& tensor) {
    return tensor.present() ? reinterpret_cast<float*>(tensor.data) : nullptr;
  }

  void store(Index token, float logp, float entropy, float peak, float total) const {
    logp_[token] = narrow<float>(logp);
    if (entropy_) {
      entropy_[token] = narrow<float>(entropy);
    }
    if (statistics_) {
      statistics_[2 * token] = peak;
      statistics_[2 * token + 1] = narrow<float>(total);
    }
  }

  float *logp_, *entropy_, *statistics_;
};

// Finds the results from whole rows of logits. Row i belongs to `tokens[i]`, or without that to i.
void find_logp(const Matrix& logits, const Index* tokens, const Targets& targets,
               const LogpResults& results);

// The gradient of the logits, from the upstream gradients and what the forward pass kept.
class LogitGradients {
 public:
  LogitGradients(const Targets& targets, const Tensor& grad, const Tensor& grad_entropy,
                 const Tensor& entropy, const Tensor& statistics, Scratch& scratch)
      : targets_(targets),
        grad_(column(grad, grad, scratch)),
        grad_entropy_(column(grad_entropy, grad, scratch)),
        entropy_(column(entropy, grad, scratch)),
        statistics_(Matrix::of(statistics, scratch)) {}

  // Makes the gradients of `length` logits of a token, from the one with the id `first`. `out` may
  // be `logits`.
  template <class T>
  [[gnu::noinline]] void make(Index token, Index first, Index length, const T* logits,
                              T* out) const {
    const float peak = value(statistics_, token);
    const float total = value(statistics_.with_columns(1, 1), token);
    const float at_target = value(grad_, token) / targets_.temperature;
    const bool with_entropy = grad_entropy_.present();
    float base = -at_target / total;
    float slope = 0.0f;
    if (with_entropy) {
      const float pull = -(value(grad_entropy_, token) / targets_.temperature) / total;
      base = fused(pull, value(entropy_, token) - portable::log(total), base);
      slope = pull * portable::kLn2;
    }
    const auto gradient = [=, factor = targets_.factor]<class V>(V logit) KITCHEN_LAMBDA {
      const V t = Targets::exponent<V>(logit, peak, factor);
      return portable::exp2_within_range(t) *
             (with_entropy ? fused(t, V(slope), V(base)) : V(base));
    };
    const Index target = targets_[token] - first;
    const bool has_target = target >= 0 && target < length;
    const float chosen = has_target ? widen(logits[target]) : 0.0f;
    for_each_vector(length,
                    [=](auto at) KITCHEN_LAMBDA { at.store(out, gradient(at.load(logits))); });
    if (has_target) {
      out[target] = narrow<T>(gradient(chosen) + at_target);
    }
  }

 private:
  static Matrix column(const Tensor& tensor, const Tensor& full, Scratch& scratch) {
    return {tensor.present() ? tensor.data : nullptr,
            tensor.dtype,
            Side::flattened(tensor, full, kRank, scratch),
            {}};
  }

  static float value(const Matrix& matrix, Index token) {
    return *reinterpret_cast<const float*>(matrix.row(token));
  }

  const Targets& targets_;
  Matrix grad_, grad_entropy_, entropy_, statistics_;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
