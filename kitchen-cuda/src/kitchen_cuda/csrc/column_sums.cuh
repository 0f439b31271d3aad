// Sums over rows in the order of sum_order.cuh, for the gradients of weights and of anything else
// that was broadcast. Neighbouring threads take neighbouring columns.
#pragma once

#include "norm_row.cuh"
#include "sum_order.cuh"

namespace kitchen::gpu {

// The operands have one shape, and each `terms` of their rows make one row of `out`. A term is a,
// or a * b. With `statistics`, b is normalised first.
struct ColumnSum {
  Tensor a, b, statistics, out;
  // If there are too few columns to fill the device, each thread makes one leaf, into these.
  Tensor leaves;
  Index groups, terms;
  float factor;
};

// One column, down rows that lie evenly spaced.
template <class T>
struct Column {
  Row<T> first;
  Index stride;

  KITCHEN_INLINE Column(const Tensor& tensor, Index row, Index column)
      : first(Row<T>::of(tensor, row).moved(column * tensor.step())),
        stride(tensor.strides[kRank - 2]) {}

  KITCHEN_INLINE float operator[](int row) const { return first[row * stride]; }
};

struct NoFactor {};

template <class A, class B>
struct Terms {
  KITCHEN_INLINE static float add(const ColumnSum& call, Index row, int count, Index column,
                                  float sum) {
    const Column<A> a(call.a, row, column);
    const Column<B> b(call.b, row, column);
    const Column<float> kept(call.statistics, row, 0);
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      Statistics stats{0.0f, 0.0f, 1.0f};
      if (kept.first) {
        stats = *reinterpret_cast<const Statistics*>(kept.first.address(i * kept.stride));
      }
      sum = fused(a[i], stats.normed(b[i]), sum);
    }
    return sum;
  }
};

template <class A>
struct Terms<A, NoFactor> {
  KITCHEN_INLINE static float add(const ColumnSum& call, Index row, int count, Index column,
                                  float sum) {
    const Column<A> a(call.a, row, column);
#pragma unroll 16
    for (int i = 0; i < count; ++i) {
      sum = sum + a[i];
    }
    return sum;
  }
};

template <class A, class B>
KITCHEN_INLINE void column_sum(const ColumnSum& call) {
  const Leaves<kLeafLength> leaves(call.terms);
  const bool one_leaf = call.leaves.present();
  Index group = thread_in_grid();
  const Index column = take_digit(group, call.out.width());
  const Index slot = one_leaf ? take_digit(group, leaves.slots()) : 0;
  if (group >= call.groups) {
    return;
  }
  const auto sum_leaf = [&](Index, Range leaf) {
    const Index run = call.a.shape[kRank - 2], end = group * call.terms + leaf.end;
    float sum = 0.0f;
    for (Index row = group * call.terms + leaf.begin; row < end;) {
      const int count = static_cast<int>(smaller(end - row, run - row % run));
      sum = Terms<A, B>::add(call, row, count, column, sum);
      row += count;
    }
    return sum;
  };
  if (one_leaf) {
    reinterpret_cast<float*>(call.leaves.data)[thread_in_grid()] = sum_leaf(slot, leaves[slot]);
  } else {
    const float sum = sum_in_order<float>(call.terms, sum_leaf);
    Row<Any>::of(call.out, group).store(At<1>{column}, sum * call.factor);
  }
}

KITCHEN_INLINE void join_leaves(const ColumnSum& call) {
  const Index width = call.out.width();
  Index group = thread_in_grid();
  const Index column = take_digit(group, width);
  if (group >= call.groups) {
    return;
  }
  const Index first = group * Leaves<kLeafLength>(call.terms).slots() * width + column;
  const float* const leaves = reinterpret_cast<const float*>(call.leaves.data) + first;
  const float sum =
      sum_in_order<float>(call.terms, [&](Index slot, Range) { return leaves[slot * width]; });
  Row<Any>::of(call.out, group).store(At<1>{column}, sum * call.factor);
}

// For an operand that was broadcast along the last axis too: a row sum of the column sums.
struct RowSum {
  Tensor columns, out;
  Index rows;
  float factor;
};

KITCHEN_INLINE void row_sum(const RowSum& call) {
  const Index row = Warp::number();
  if (row >= call.rows) {
    return;
  }
  const auto x = Row<float>::of(call.columns, row);
  const Lanes<1> sum =
      Warp::sum<1>(call.columns.width(), [&](At<1> at, auto& sums) { sums[0] = sums[0] + x(at); });
  if (Warp::leads()) {
    Row<Any>::of(call.out, row).store(At<1>{0}, (sum + 0.0f) * call.factor);
  }
}

}  // namespace kitchen::gpu
