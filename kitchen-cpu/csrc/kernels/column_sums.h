// Sums over rows, for the gradients of weights and of anything else that was broadcast.
//
// The portable order: the n rows, in logical order, are cut into 8 parts at floor(s * n / 8). Each
// part is cut into leaves of 256 rows. A leaf adds its rows in ascending order, starting from zero.
// Leaves add left to right into their part, and the parts join in a balanced tree. A zero is +0.
#pragma once

#include "kernels/rows.h"

namespace kitchen::cpu::KITCHEN_ISA {

constexpr int kParts = 8;
constexpr Index kLeafLength = 256;

// The leading axes of a tensor, split by whether an operand was broadcast along them. Rows are
// numbered with the kept axes outermost, so each group of `rows` rows has one result.
struct Reduction {
  Axes axes;
  Index groups;
  Index rows;

  Reduction(const Tensor& full, const Tensor& operand) {
    const Axes kept = Axes::where(full, [&](int axis) { return operand.shape[axis] != 1; });
    const Axes summed = Axes::where(full, [&](int axis) { return operand.shape[axis] == 1; });
    axes = kept.then(summed);
    groups = kept.size(full);
    rows = summed.size(full);
  }
};

struct Leaf {
  int part;
  Index begin, end;
};

class Leaves {
 public:
  explicit Leaves(Index length) : length_(length) {
    for (int part = 0; part < kParts; ++part) {
      first_[part + 1] = first_[part] + divide_up(edge(part + 1) - edge(part), kLeafLength);
    }
  }

  Index count() const { return first_[kParts]; }

  Leaf operator[](Index index) const {
    int part = 0;
    while (index >= first_[part + 1]) {
      ++part;
    }
    const Index begin = edge(part) + (index - first_[part]) * kLeafLength;
    return {part, begin, smaller(begin + kLeafLength, edge(part + 1))};
  }

 private:
  Index edge(int part) const { return part * length_ / kParts; }

  Index length_;
  Index first_[kParts + 1] = {};
};

inline void clear(float* sums, Index width) { std::memset(sums, 0, width * sizeof(float)); }

inline void add_to(float* sums, const float* more, Index width) {
  for_each_vector(width,
                  [=](auto at) KITCHEN_LAMBDA { at.keep(sums, at.load(sums) + at.load(more)); });
}

// Joins leaves, which must come in order. Empty parts are skipped: that can change only the sign
// of a zero.
class Tree {
 public:
  Tree(Index width, Index leaves)
      : width_(width),
        pitch_(divide_up(width, 16) * 16),
        store_(pitch_ * (smaller(leaves, kParts) + 1)) {}

  // Returns where to put the next leaf. `join` then adds it.
  float* next() { return store_.get() + used_ * pitch_; }

  void join(int part) {
    if (parts_[part]) {
      add_to(parts_[part], next(), width_);
    } else {
      parts_[part] = next();
      ++used_;
    }
  }

  // Returns the sum, and starts afresh.
  float* finish() {
    for (int step = 1; step < kParts; step *= 2) {
      for (int part = 0; part < kParts; part += 2 * step) {
        float* const right = std::exchange(parts_[part + step], nullptr);
        if (parts_[part] && right) {
          add_to(parts_[part], right, width_);
        } else if (right) {
          parts_[part] = right;
        }
      }
    }
    if (!parts_[0]) {
      clear(parts_[0] = next(), width_);
    }
    used_ = 0;
    return std::exchange(parts_[0], nullptr);
  }

 private:
  Index width_;
  Index pitch_;
  Buffer<float> store_;
  float* parts_[kParts] = {};
  Index used_ = 0;
};

// Sums `width` columns over each group of rows. Each thread calls `make_worker()` once, and then
// `worker(begin, end, sums)` to add those rows to `sums`. `finish(group, sums)` stores a result.
template <class MakeWorker, class Finish>
void sum_columns(const Reduction& reduction, Index width, const MakeWorker& make_worker,
                 const Finish& finish) {
  const Leaves leaves(reduction.rows);
  const auto sum_leaf = [&](auto& worker, Index group, Leaf leaf, float* sums) {
    clear(sums, width);
    worker(group * reduction.rows + leaf.begin, group * reduction.rows + leaf.end, sums);
  };

  // With few groups, threads share the leaves of one, a wave at a time to bound the scratch.
  const bool shares_leaves = reduction.groups < leaves.count() && reduction.rows * width >= 32768;
  const Index wave = shares_leaves ? larger(kParts, 4 * thread_count()) : 0;
  if (reduction.groups >= wave) {
    parallel_for(reduction.groups, (reduction.rows + 1) * width, [&](Index begin, Index end) {
      auto worker = make_worker();
      Tree tree(width, leaves.count());
      for (Index group = begin; group < end; ++group) {
        for (Index index = 0; index < leaves.count(); ++index) {
          sum_leaf(worker, group, leaves[index], tree.next());
          tree.join(leaves[index].part);
        }
        finish(group, tree.finish());
      }
    });
    return;
  }

  const Index pitch = divide_up(width, 16) * 16;
  Buffer<float> buffer(smaller(wave, leaves.count()) * pitch);
  float* const sums = buffer.get();
  Tree tree(width, leaves.count());
  for (Index group = 0; group < reduction.groups; ++group) {
    for (Index first = 0; first < leaves.count(); first += wave) {
      const Index count = smaller(wave, leaves.count() - first);
      parallel_for(count, reduction.rows / leaves.count() * width, [&](Index begin, Index end) {
        auto worker = make_worker();
        for (Index slot = begin; slot < end; ++slot) {
          sum_leaf(worker, group, leaves[first + slot], sums + slot * pitch);
        }
      });
      for (Index slot = 0; slot < count; ++slot) {
        std::memcpy(tree.next(), sums + slot * pitch, width * sizeof(float));
        tree.join(leaves[first + slot].part);
      }
    }
    finish(group, tree.finish());
  }
}

// Stores `factor` times the column sums of one group in a contiguous gradient. If the operand was
// broadcast along the last axis too, the columns are first added as a RowSum.
inline void store_sums(const Tensor& gradient, Index group, const float* sums, Index width,
                       float factor = 1.0f) {
  with_float_type(gradient.dtype, [&]<class T>() {
    T* const row = reinterpret_cast<T*>(gradient.data) + group * gradient.width();
    if (gradient.width() == width) {
      for_each_vector(
          width, [=](auto at) KITCHEN_LAMBDA { at.store(row, (at.load(sums) + 0.0f) * factor); });
    } else {
      RowSum sum;
      sum_each_vector(width, [&](auto at) KITCHEN_LAMBDA { sum.add(at, at.load(sums)); });
      *row = narrow<T>((sum.total() + 0.0f) * factor);
    }
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
