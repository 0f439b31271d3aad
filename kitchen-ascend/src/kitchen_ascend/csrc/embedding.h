// Embeddings. The gradient of a row sums the tokens that have its id, as in sum_order.h.
#pragma once

#include "sum_order.h"
#include "transfers.h"

namespace kitchen::npu {

struct Embedding {
  Tensor ids, weight, out;
  Index tokens, rows;
};

KITCHEN_INLINE void embedding(const Embedding& call) {
  Core core;
  for (const Index token : own_tasks(call.tokens)) {
    const Index id = Matrix::of(call.ids, token).integer();
    require(0 <= id && id < call.rows);
    copy_bits(core, Matrix::of(call.out, token), Matrix::of(call.weight, id), 1, call.out.width());
  }
}

struct EmbeddingBackward {
  Tensor grad;
  Tensor ids, tokens;  // Sorted by id, and then by token.
  Tensor out;
  Index rows, rows_in_task, padding;

  KITCHEN_INLINE Index operator[](Index use) const { return integer_at(ids, use); }
};

KITCHEN_INLINE void sum_uses(Core& core, const EmbeddingBackward& call, Index row, Index first,
                             Index uses) {
  for (const Piece columns : pieces(call.out.width(), kTile)) {
    const Shape shape{1, round_up(columns.count, kLanes)};
    Tree<Vec> tree;
    for (int part = 0; part < kParts; ++part) {
      Vec sum = filled(core, shape, 0.0f);
      for (const Piece leaf : leaves_of(uses, part)) {
        Vec of_leaf;
        for (Index use = leaf.first; use < leaf.end(); ++use) {
          const Matrix grad = Matrix::of(call.grad, integer_at(call.tokens, first + use));
          of_leaf = moved(of_leaf) + load(core, grad.at(0, columns.first), shape, columns.count);
        }
        sum = moved(sum) + moved(of_leaf);
      }
      tree.take(moved(sum));
    }
    store(Matrix::of(call.out, row).at(0, columns.first), tree.root(), columns.count);
  }
}

// A task is a stretch of rows. Most have no token, and are cleared together.
KITCHEN_INLINE void embedding_backward(const EmbeddingBackward& call) {
  Core core;
  const Index count = call.ids.width();
  const int size = static_cast<int>(call.rows_in_task);
  require(count == 0 || (call[0] >= 0 && call[count - 1] < call.rows));
  for (const Index task : own_tasks(divide_up(call.rows, size))) {
    const Piece rows = piece_of(call.rows, size, task);
    Index use = first_to_reach(call, rows.first, 0, count);
    for (Index row = rows.first; row < rows.end();) {
      const Index next = smaller(rows.end(), use < count ? call[use] : call.rows);
      if (next > row) {
        store_zeros(core, Matrix::of(call.out, row), next - row, call.out.width());
        row = next;
      } else {
        const Index end = first_to_reach(call, row + 1, use, count);
        sum_uses(core, call, row, use, row == call.padding ? 0 : end - use);
        use = end;
        ++row;
      }
    }
  }
}

}  // namespace kitchen::npu
