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
  Tensor out;
  Index rows, padding;
};

// A warp for each row. Most rows have no token, and are cleared.
template <class T>
KITCHEN_INLINE void embedding_backward(const EmbeddingBackward& call) {
  constexpr int N = kLanes<T>;
  const Index row = thread_in_grid() / kWarp, count = call.ids.width();
  if (row >= call.rows) {
    return;
  }
  if (row == 0 && count > 0) {
    check_id(integer(call.ids, 0), call.rows);
    check_id(integer(call.ids, count - 1), call.rows);
  }
  const Index first = count_while(count, [&](Index i) { return integer(call.ids, i) < row; });
  const auto matches = [&](Index i) { return integer(call.ids, first + i) == row; };
  const bool used = row != call.padding && first < count && matches(0);
  const Index uses = used ? count_while(count - first, matches) : 0;
  const auto out = Row<T>::of(call.out, row);
  for (At<N> at{threadIdx.x % kWarp * N}; at.index < call.out.width(); at.index += kWarp * N) {
    const auto sum_leaf = [&](Index, Range leaf) {
      Lanes<N> sum = 0.0f;
      for (Index use = leaf.begin; use < leaf.end; ++use) {
        sum = sum + Row<T>::of(call.grad, integer(call.tokens, first + use))(at);
      }
      return sum;
    };
    out.store(at, used ? sum_in_order<Lanes<N>>(uses, sum_leaf) : 0.0f);
  }
}

}  // namespace kitchen::gpu
