// The two products of attention on tiles of 64 x 64, and the queries that a block takes. Channels
// pass through shared memory a piece at a time, so any head size fits.
#pragma once

#include "attention_problem.cuh"
#include "tile.cuh"

namespace kitchen::gpu {

// A block makes this many tiles of channels. Wider heads take several blocks, and each of those
// makes the scores again.
constexpr int kChannelTiles = 2;
constexpr int kChannelsInBlock = kChannelTiles * kTileSide;

// Four threads load each of the 64 rows of an operand. One that is absent gives zeros.
KITCHEN_INLINE int loaded_row() { return threadIdx.x / 4; }

class Tiles {
 public:
  static constexpr int kPiece = 32;

  struct Memory {
    union {
      Panel<kPiece, kTileSide> pieces[2];
      Panel<kTileSide, kTileSide> values;
    };
    Panel<kTileSide, kTileSide> weights;
  };

  // Threads past the first `rows` only help to load, as most do in decoding.
  KITCHEN_INLINE Tiles(Memory& memory, int rows) : memory_(memory), has_rows_(tile_row() < rows) {}

  // The dot products of 64 rows with 64 others. Each thread gives those that it loads.
  template <class Sums = Tile<>>
  KITCHEN_INLINE Sums dots(Row<Any> left, Row<Any> right, Index depth) {
    Sums sums{};
    // There is always a piece, because `set_weights` relies on its barriers.
    for (Index first = 0; first == 0 || first < depth; first += kPiece) {
      const Fetched a = fetch(left, first, depth), b = fetch(right, first, depth);
      __syncthreads();
      memory_.pieces[0].put_down(loaded_channel(), loaded_row(), a.as(left.dtype));
      memory_.pieces[1].put_down(loaded_channel(), loaded_row(), b.as(right.dtype));
      __syncthreads();
      if (has_rows_) {
        sums.add_products(memory_.pieces[0], memory_.pieces[1]);
      }
    }
    return sums;
  }

  // After `dots`, keeps a tile as the weights of `add_weighted`, whose chains run along its
  // columns.
  KITCHEN_INLINE void set_weights(Tile<> tile) {
    unrolled<4>([&](int column) {
      memory_.weights.put_across(tile_column() + column, tile_row(),
                                 Lanes<4>::of([&](int row) { return tile[row][column]; }));
    });
  }

  // Goes on with the chains of `weights @ values`, for 64 channels from `first`.
  KITCHEN_INLINE void add_weighted(Tile<>& sums, Row<Any> values, Index first, Index width) {
    const Fetched low = fetch(values, first, width), high = fetch(values, first + kPiece, width);
    __syncthreads();
    memory_.values.put_across(loaded_row(), loaded_channel(), low.as(values.dtype));
    memory_.values.put_across(loaded_row(), loaded_channel() + kPiece, high.as(values.dtype));
    __syncthreads();
    if (has_rows_) {
      sums.add_products<true>(memory_.weights, memory_.values);
    }
  }

 private:
  KITCHEN_INLINE static int loaded_channel() { return threadIdx.x % 4 * 8; }

  KITCHEN_INLINE static Fetched fetch(Row<Any> row, Index first, Index width) {
    first += loaded_channel();
    return Fetched::from(row, first, 0,
                         row ? static_cast<int>(smaller<Index>(8, width - first)) : 0);
  }

  Memory& memory_;
  bool has_rows_;
};

// Calls `body(tile, first channel)` for each tile of channels that a block makes.
template <class Body>
KITCHEN_INLINE void each_channel_tile(Index first, Index width, Body body) {
  unrolled<kChannelTiles>([&](int tile) {
    if (first + tile * kTileSide < width) {
      body(tile, first + tile * kTileSide);
    }
  });
}

KITCHEN_INLINE Index take_channels(Index& task, Index width) {
  return take_digit(task, larger<Index>(0, width - 1) / kChannelsInBlock + 1) * kChannelsInBlock;
}

// A block's 64 rows: the queries of all heads that share their keys, in ascending order.
class Queries {
 public:
  KITCHEN_INLINE Queries(const Problem& problem, Index width) : problem_(problem) {
    Index task = gridDim.x - 1 - blockIdx.x;  // The last queries see most keys, so they go first.
    first_channel = take_channels(task, width);
    key_head_.head = take_digit(task, problem.key_heads);
    key_head_.response = take_digit(task, problem.responses);
    sequence_ = problem.sequence_of(task, problem.query_starts, problem.queries, problem.group);
    key_head_.batch = sequence_.batch;
    first_ = static_cast<int>(task) * kTileSide;
    const int queries = sequence_.queries > problem.few ? sequence_.queries : 0;
    count = smaller(kTileSide, queries * group() - first_);
    unrolled<4>([&](int row) { spans_[row] = visible(tile_row() + row); });
  }

  // The numbers of the keys that any row sees, from the start of a block of keys.
  KITCHEN_INLINE Span keys() const {
    return {visible(0).begin / kKeyBlock * kKeyBlock, visible(count - 1).end};
  }

  KITCHEN_INLINE Row<Any> row(const Tensor& tensor, int index) const {
    return index < count ? row_of(tensor, head(index), sequence_.first_query + query(index))
                         : Row<Any>{};
  }

  KITCHEN_INLINE Head key_head() const { return key_head_; }

  // The row of the keys or values that this thread loads, in the block from the number `first`.
  KITCHEN_INLINE Row<Any> key_row(const Tensor& shared, const Tensor& own, int first,
                                  Span keys) const {
    const int number = first + loaded_row();
    return number < keys.end
               ? problem_.key_row(shared, own, sequence_, key_head_, sequence_.place(number))
               : Row<Any>{};
  }

  // Of an element of this thread's tile.
  KITCHEN_INLINE Score score(float product, int row, int column, int first) const {
    const int number = first + tile_column() + column, index = tile_row() + row;
    return problem_.masked(problem_.score(product, spans_[row].has(number)), [&] {
      return problem_.mask_element(head(index), query(index), sequence_.place(number));
    });
  }

  Index first_channel;
  int count;

 private:
  KITCHEN_INLINE int group() const { return static_cast<int>(problem_.group); }
  KITCHEN_INLINE int query(int index) const { return (first_ + index) / group(); }
  KITCHEN_INLINE Head head(int index) const {
    return {key_head_.batch, key_head_.response,
            key_head_.head * group() + (first_ + index) % group()};
  }
  KITCHEN_INLINE Span visible(int index) const {
    return index < count ? problem_.visible(sequence_, query(index)) : Span{};
  }

  const Problem& problem_;
  Sequence sequence_;
  Head key_head_;
  int first_;
  Span spans_[4];
};

}  // namespace kitchen::gpu
