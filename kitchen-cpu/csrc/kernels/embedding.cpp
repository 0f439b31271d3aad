// Embeddings. The gradient of a row sums the tokens that have its id, as in column_sums.h.
//
// The spec has checked the ids. They are checked again as they are read, because another thread
// could have changed them since, and they become addresses here.
#include "kernels/column_sums.h"
#include "kernels/kernels.h"
#include "kernels/matrix.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

Index checked_id(const Tensor& ids, Index offset, Index rows) {
  const Index id = read_integer(ids, offset);
  if (id < 0 || id >= rows) {
    throw std::out_of_range("`ids` must name rows of `weight`");
  }
  return id;
}

}  // namespace

KITCHEN_KERNEL(embedding) {
  const Tensor &ids = call.tensors[0], &weight = call.tensors[1], &out = call.tensors[2];
  Scratch scratch;
  const Side tokens = Side::flattened(ids, ids, kRank, scratch);
  const Side rows = Side::of(weight, kLastAxis - 1);
  const Index row_bytes = out.width() * item_size(out.dtype);
  with_float_type(weight.dtype, [&]<class T>() {
    parallel_for(tokens.size, out.width(), [&](Index begin, Index end) {
      Rows<T> source(weight);
      for (Index token = begin; token < end; ++token) {
        const T* const row = source.read(rows[checked_id(ids, tokens[token], rows.size)]);
        std::memcpy(out.data + token * row_bytes, row, row_bytes);
      }
    });
  });
}

KITCHEN_KERNEL(embedding_backward) {
  const Tensor &grad = call.tensors[0], &ids = call.tensors[1], &out = call.tensors[2];
  Scratch scratch;
  const Matrix grads = Matrix::of(grad, scratch);
  const Matrix result = Matrix::of(out, scratch);
  const Side tokens = Side::flattened(ids, ids, kRank, scratch);
  const Index rows = result.rows.size;
  const Index width = out.width();
  const double given = call.scalars[0];
  const Index padding = given == given ? (static_cast<Index>(given) + rows) % rows : -1;

  // A counting sort. The tokens of row r end up from `starts[r]` to `starts[r + 1]`, in order.
  Index* const token_ids = scratch.take<Index>(tokens.size);
  Index* const sorted = scratch.take<Index>(tokens.size);
  Index* const starts = scratch.take<Index>(rows + 1);
  std::memset(starts, 0, (rows + 1) * sizeof(Index));
  for (Index token = 0; token < tokens.size; ++token) {
    ++starts[token_ids[token] = checked_id(ids, tokens[token], rows)];
  }
  for (Index row = 0; row < rows; ++row) {
    starts[row + 1] += starts[row];
  }
  for (Index token = tokens.size - 1; token >= 0; --token) {
    sorted[--starts[token_ids[token]]] = token;
  }

  with_float_type(grad.dtype, [&]<class T>() {
    parallel_for(rows, width * (tokens.size / rows + 1), [&](Index begin, Index end) {
      Rows<T> source(grad);
      Tree tree(width, kParts);
      for (Index row = begin; row < end; ++row) {
        if (starts[row] == starts[row + 1] || row == padding) {
          clear_row(result, row);
          continue;
        }
        const Leaves leaves(starts[row + 1] - starts[row]);
        for (Index index = 0; index < leaves.count(); ++index) {
          const Leaf leaf = leaves[index];
          float* const sums = tree.next();
          clear(sums, width);
          for (Index place = leaf.begin; place < leaf.end; ++place) {
            const T* const values = source.read(grads.rows[sorted[starts[row] + place]]);
            for_each_vector(width, [=](auto at) KITCHEN_LAMBDA {
              at.keep(sums, at.load(sums) + at.load(values));
            });
          }
          tree.join(leaf.part);
        }
        store_row(result, row, tree.finish());
      }
    });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
