// The three forms of attention as one problem, and the keys that a core takes at a time.
//
// A key has a place in its sequence. Those that are no padding also have a number, from 0, and the
// blocks of the sum follow the numbers. So a sum counts from the first valid key.
#pragma once

#include "outer_products.h"

namespace kitchen::npu {

// A tile has a row for each key and a column for each query. A block of the sum is two tiles.
constexpr int kKeys = kMostRows;
constexpr int kQueries = kRepeat;
// A task finishes this many channels of a result.
constexpr int kChannels = 128;

struct Sequence {
  Index batch, first_query, first_key;
  Index queries, keys;  // With the padding.
};

// One head of one response of one sequence.
struct Head {
  Index batch, response, head;

  // Tensors have the axes (batch, response, head, token, channel).
  KITCHEN_INLINE Matrix in(const Tensor& tensor, Index token) const {
    const Index* const strides = tensor.strides + kRank - 5;
    return Matrix::of(tensor)
        .after(batch * strides[0] + response * strides[1] + head * strides[2])
        .at(token, 0);
  }
};

// The number of keys before each place of a sequence.
struct Numbers {
  Matrix before;

  KITCHEN_INLINE Index operator[](Index place) const {
    if (place <= 0 || !before.present()) {
      return larger<Index>(0, place);
    }
    return static_cast<Index>(before.at(0, place).global<float>().GetValue(0));
  }
};

// Packed sequences have room for a tile more than they fill, so the host need not know the lengths.
struct FirstTiles {
  const Tensor& starts;
  int size;

  KITCHEN_INLINE Index operator[](Index batch) const {
    return integer_at(starts, batch) / size + batch;
  }
};

struct Problem {
  Tensor q, k, v, own_k, own_v, mask;
  Tensor query_starts, key_starts;  // Of packed sequences.
  Tensor kept, before;              // See `number_keys`.
  Index batches, responses, key_heads, group;
  Index queries, keys, shared_keys, window;
  float factor, cap, scale;
  bool causal, caps;

  KITCHEN_INLINE Numbers numbers(const Sequence& sequence) const {
    return {Matrix::of(before, sequence.batch).at(0, kQueries)};
  }

  // Finds the sequence that a tile of `size` tokens belongs to, and leaves its number within that.
  KITCHEN_INLINE Sequence sequence_of(Index& tile, const Tensor& starts, Index tokens,
                                      int size) const {
    if (!starts.present()) {
      Index batch = tile;
      tile = take_digit(batch, divide_up(tokens, size));
      return {batch, 0, 0, queries, keys};
    }
    const FirstTiles firsts{starts, size};
    const Index batch = first_to_reach(firsts, tile + 1, 1, batches) - 1;
    tile -= firsts[batch];
    const Index query = integer_at(query_starts, batch), key = integer_at(key_starts, batch);
    return {batch, query, key, integer_at(query_starts, batch + 1) - query,
            integer_at(key_starts, batch + 1) - key};
  }
};

// Rows by the place of their key. From `boundary` on they are a response's own.
struct KeyRows {
  Matrix shared, own;
  Index boundary;

  KITCHEN_INLINE static KeyRows of(const Matrix& rows) { return {rows, rows, 0}; }

  KITCHEN_INLINE Matrix at(Index place) const {
    return place < boundary ? shared.at(place, 0) : own.at(place - boundary, 0);
  }
};

// A tile of keys with consecutive numbers.
struct Keys {
  Index first_number;
  int count;
  int places[kKeys];

  // Takes `most` keys from `place` on, or those before `end`, and moves `place` past them.
  KITCHEN_INLINE Keys(Core& core, const Matrix& kept, Index number, Index& place, Index end,
                      Index most)
      : first_number(number), count(0) {
    while (count < smaller<Index>(most, kKeys) && place < end) {
      const Piece next{place, static_cast<int>(smaller<Index>(kRepeat, end - place))};
      uint64_t valid = ~uint64_t{0};
      if (kept.present()) {
        const Mask mask = load(core, kept.at(0, place), {1, kRepeat}, next.count) > 0.0f;
        valid = core.read(mask.local<uint64_t>());
      }
      for (; count < smaller<Index>(most, kKeys) && place < next.end(); ++place, valid >>= 1) {
        if (valid & 1) {
          places[count++] = static_cast<int>(place);
        }
      }
    }
  }

  // The keys from `first` on that lie side by side, so that one copy moves them.
  KITCHEN_INLINE int run_from(int first, Index boundary) const {
    int last = first;
    while (last + 1 < count && places[last + 1] == places[last] + 1 &&
           places[last + 1] != boundary) {
      ++last;
    }
    return last + 1 - first;
  }

  KITCHEN_INLINE Vec load_from(Core& core, const KeyRows& rows, Piece columns, int pitch) const {
    Vec tile;
    for (int first = 0, run = 0; first < count; first += run) {
      run = run_from(first, rows.boundary);
      const Vec part =
          load(core, rows.at(places[first]).at(0, columns.first), {run, pitch}, columns.count);
      if (run == count) {
        return part;
      }
      if (first == 0) {
        tile = Vec(core, {count, pitch});
      }
      copy_window(window(tile, first), window(part), run, pitch);
    }
    return tile;
  }

  // Stores a tile at the places of its keys, and zeros at the other places of a stretch.
  KITCHEN_INLINE void store_in(Core& core, const Matrix& rows, Piece stretch, const Vec& tile,
                               int columns) const {
    Index done = stretch.first;
    for (int first = 0, run = 0; first < count; first += run) {
      run = run_from(first, 0);
      store_zeros(core, rows.at(done, 0), places[first] - done, columns);
      const Shape shape{run, tile.shape.pitch};
      store(rows.at(places[first], 0), copy_of(core, window(tile, first), shape, shape.pitch),
            columns);
      done = places[first] + run;
    }
    store_zeros(core, rows.at(done, 0), stretch.end() - done, columns);
  }
};

struct Numbering {
  Tensor kept, before;
  Index batches;
};

// A row of `before` gets a tile's width of zeros, and then the number of keys before each place and
// before the end. These are floats, and exact, since there are fewer than 2^24.
KITCHEN_INLINE void number_keys(const Numbering& call) {
  constexpr int kHalf = kSmall / 2;
  Core core;
  for (const Index batch : own_tasks(call.batches)) {
    const Matrix kept = Matrix::of(call.kept, batch), before = Matrix::of(call.before, batch);
    store_zeros(core, before, 1, kQueries + 1);
    float earlier = 0.0f;
    for (const Piece piece : pieces(call.kept.width(), kHalf)) {
      const Vec own =
          select(load(core, kept.at(0, piece.first), {1, kHalf}, piece.count) > 0.0f, 1.0f, 0.0f);
      // Each step adds the counts from twice as far back, where there are zeros before the first.
      const Vec padded = filled(core, {2, kHalf}, 0.0f), back(core, {1, kHalf});
      Vec counts = own;
      for (int distance = 1; distance < piece.count; distance *= 2) {
        copy_window(window(padded, 1), window(counts), 1, kHalf);
        gather_rows(window(back), padded, 1, kHalf, 1, kHalf - distance);
        counts = moved(counts) + back;
      }
      store(before.at(0, kQueries + 1 + piece.first), counts + earlier, piece.count);
      earlier += total(own, piece.count);
    }
  }
}

}  // namespace kitchen::npu
