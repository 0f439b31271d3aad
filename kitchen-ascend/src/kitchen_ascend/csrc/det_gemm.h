// det_gemm. A leaf is a chain of 32 products in ascending k, rounded to bf16. A list of leaves
// splits after half of them, rounded down, and each node is rounded too.
#pragma once

#include "outer_products.h"

namespace kitchen::npu {

constexpr int kProductsInLeaf = 32;

// a is (..., rows, k), b is (..., k, columns), and each has the batch of `out`.
struct DetGemm {
  Tensor a, b, out;
  Index entries;
};

// The number of nodes that are complete with a leaf, which is the last of each.
KITCHEN_INLINE int nodes_ended_by(Index leaf, Index leaves) {
  int nodes = 0;
  while (leaves > 1) {
    const Index left = leaves / 2;
    if (leaf < left) {
      nodes = 0;
      leaves = left;
    } else {
      ++nodes;
      leaf -= left;
      leaves -= left;
    }
  }
  return nodes;
}

KITCHEN_INLINE void det_gemm(const DetGemm& call) {
  constexpr int kDeepest = 14;  // Each level waits in a register.
  Core core;
  const Index height = call.out.shape[kRank - 2], width = call.out.width(), depth = call.a.width();
  const Index down = divide_up(height, kMostRows), across = divide_up(width, kRepeat);
  for (Index task : own_tasks(call.entries * down * across)) {
    const Piece columns = piece_of(width, kRepeat, take_digit(task, across));
    const Piece rows = piece_of(height, kMostRows, take_digit(task, down));
    const Matrix a = Matrix::of(call.a, task * height + rows.first).transposed();
    const Matrix b = Matrix::of(call.b, task * depth).at(0, columns.first);
    const Shape shape{rows.count, kRepeat};
    Vec waiting[kDeepest];
    int levels = 0;
    for (const Piece leaf : pieces(depth, kProductsInLeaf)) {
      const Vec left = load(core, a.at(leaf.first, 0), {leaf.count, kLanes}, rows.count);
      const Vec right = load(core, b.at(leaf.first, 0), {leaf.count, kRepeat}, columns.count);
      Vec sum = filled(core, shape, 0.0f);
      add_products(sum, left, right, columns.count);
      sum = rounded_to<bfloat16_t>(moved(sum));
      const Index leaves = divide_up(depth, kProductsInLeaf);
      for (int node = nodes_ended_by(leaf.first / kProductsInLeaf, leaves); node > 0; --node) {
        sum = rounded_to<bfloat16_t>(moved(waiting[--levels]) + moved(sum));
      }
      waiting[levels++] = moved(sum);
    }
    store(Matrix::of(call.out, task * height + rows.first).at(0, columns.first),
          depth > 0 ? Vec(moved(waiting[0])) : filled(core, shape, 0.0f), columns.count);
  }
}

}  // namespace kitchen::npu
