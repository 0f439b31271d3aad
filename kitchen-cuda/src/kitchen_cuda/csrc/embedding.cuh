// Embeddings. The gradient of a row sums the tokens that have its id, as in sum_order.cuh.
#pragma once

#include "rows.cuh"
#include "sum_order.cuh"

namespace kitchen::gpu {

KITCHEN_INLINE bool check_id(Index id, Index rows) {
  if (id < 0 || id >= rows) {
    fail("`ids` must name rows of `weight`");
    return false;
  }
  return true;
}

struct Embedding {
  Tensor ids, weight, out;
  Index tokens, rows;
};

template <class T>
KITCHEN_INLINE void embedding(const Embedding& call) {
  const Piece<T> piece(call.out.width());
  if (piece.row >= call.tokens) {
    return;
  }
  const Index id = integer_at(call.ids, row_offset(call.ids, piece.row));
  if (check_id(id, call.rows)) {
    Row<T>::of(call.out, piece.row).copy(piece.at, Row<T>::of(call.weight, id));
  }
}

struct EmbeddingBackward {
  Tensor grad;
  Tensor ids, tokens;  // Sorted by id, and then by token.
  Tensor starts;       // Where the tokens of each row start among those, and where the last end.
  Tensor out;
  Index rows, padding;
};

KITCHEN_INLINE void embedding_starts(const EmbeddingBackward& call) {
  const Index row = thread_in_grid(), count = call.ids.width();
  if (row == 0 && count > 0) {
    check_id(integer(call.ids, 0), call.rows);
    check_id(integer(call.ids, count - 1), call.rows);
  }
  if (row <= call.rows) {
    reinterpret_cast<Index*>(call.starts.data)[row] =
        count_while(count, [&](Index i) { return integer(call.ids, i) < row; });
  }
}

// Most rows have no token, and are cleared. A few have thousands, so their loads must overlap.
template <class T>
KITCHEN_INLINE void embedding_backward(const EmbeddingBackward& call) {
  using Value = typename Piece<T>::Value;
  constexpr int kAhead = 4;
  const Piece<T> piece(call.out.width());
  if (piece.row >= call.rows) {
    return;
  }
  const Index* const start = reinterpret_cast<const Index*>(call.starts.data) + piece.row;
  const Index* const tokens = reinterpret_cast<const Index*>(call.tokens.data) + start[0];
  const Index uses = piece.row == call.padding ? 0 : start[1] - start[0];
  const auto sum_leaf = [&](Index, Range leaf) {
    Value sum = 0.0f;
    for (Index use = leaf.begin; use < leaf.end; use += kAhead) {
      Index rows[kAhead];
      decltype(piece.fetch(call.grad)) fetched[kAhead];
      unrolled<kAhead>([&](int i) { rows[i] = tokens[smaller(use + i, leaf.end - 1)]; });
      unrolled<kAhead>([&](int i) { fetched[i] = Row<T>::of(call.grad, rows[i]).fetch(piece.at); });
      unrolled<kAhead>([&](int i) {
        if (use + i < leaf.end) {
          sum = sum + Row<T>::value(fetched[i]);
        }
      });
    }
    return sum;
  };
  piece.store(call.out, uses > 0 ? sum_in_order<Value>(uses, sum_leaf) : 0.0f);
}

}  // namespace kitchen::gpu
