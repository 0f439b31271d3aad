// The forms of attention as one problem: which keys each query sees, and their scores.
//
// A key has a place in its sequence. Those that are no padding also have a number, from 0, and the
// blocks of the sum follow the numbers. A query sees a range of numbers, less what `mask` hides.
#pragma once

#include "rows.cuh"

namespace kitchen::gpu {

constexpr int kKeyBlock = 64;

// One head of one response of one sequence.
struct Head {
  Index batch, response, head;
};

// Tensors have the axes (batch, response, head, token, channel).
KITCHEN_INLINE Row<Any> row_of(const Tensor& tensor, Head at, Index token) {
  const Index* const strides = tensor.strides + kRank - 5;
  return Row<Any>::at_offset(tensor, at.batch * strides[0] + at.response * strides[1] +
                                         at.head * strides[2] + token * strides[3]);
}

struct Span {
  int begin, end;

  KITCHEN_INLINE bool has(int number) const { return begin <= number && number < end; }
};

struct Sequence {
  Index batch, first_query, first_key;
  int queries, keys;  // With the padding.
  // If there is padding: the number of keys before each place, and the place of each number.
  const int *before, *places;

  KITCHEN_INLINE int number(int place) const { return before ? before[place] : place; }
  KITCHEN_INLINE int place(int number) const { return places ? places[number] : number; }
};

struct Score {
  float value;   // To base 2, and minus infinity if the key is hidden.
  float capped;  // The tanh of a soft cap, or 0.
  bool seen;
};

struct Problem {
  Tensor q, k, v, own_k, own_v, mask;
  Tensor query_starts, key_starts;  // Of packed sequences.
  Tensor numbering;                 // See `number_keys`.
  Tensor lengths;                   // Of the sequences in a cache.
  Tensor table;                     // Their pages, which k and v have in place of a batch.
  Index batches, responses, key_heads, group;
  Index queries, keys, shared_keys, window;
  Index page_size;
  Index few;  // The tiles leave a sequence with no more queries to attention_split.cuh.
  float factor, cap, scale;
  bool causal, caps;

  KITCHEN_INLINE Sequence sequence(Index batch) const {
    Sequence found{batch,   0,      0, static_cast<int>(queries), static_cast<int>(keys),
                   nullptr, nullptr};
    if (query_starts.present()) {
      found.first_query = integer(query_starts, batch);
      found.queries = static_cast<int>(integer(query_starts, batch + 1) - found.first_query);
    }
    if (key_starts.present()) {
      found.first_key = integer(key_starts, batch);
      found.keys = static_cast<int>(integer(key_starts, batch + 1) - found.first_key);
    } else if (lengths.present()) {
      found.keys = static_cast<int>(integer(lengths, batch));
    } else if (numbering.present()) {
      found.before = reinterpret_cast<const int*>(numbering.data) + batch * numbering.width();
      found.places = found.before + keys + 1;
    }
    return found;
  }

  // Finds the sequence that a tile of 64 rows belongs to, and leaves the tile's number within it.
  // Packed ones have room for a tile more than they fill, so the host need not know their lengths.
  KITCHEN_INLINE Sequence sequence_of(Index& tile, const Tensor& starts, Index tokens,
                                      Index rows_in_token) const {
    if (!starts.present()) {
      Index batch = tile;
      tile = take_digit(batch, (tokens * rows_in_token - 1) / kKeyBlock + 1);
      return sequence(batch);
    }
    const auto first_tile = [&](Index batch) {
      return integer(starts, batch) * rows_in_token / kKeyBlock + batch;
    };
    const Index batch =
        count_while(batches - 1, [&](Index i) { return first_tile(i + 1) <= tile; });
    tile -= first_tile(batch);
    return sequence(batch);
  }

  KITCHEN_INLINE Span visible(const Sequence& sequence, int query) const {
    const int last = sequence.keys + (causal ? query + 1 - sequence.queries : 0);
    const int end = last <= 0 ? 0 : sequence.number(last);
    return {larger(0, end - static_cast<int>(window)), end};
  }

  KITCHEN_INLINE Index page(Index batch, Index column) const {
    return integer_at(table, batch * table.strides[kRank - 2] + column * table.step());
  }

  // Returns a key's place within its page, and makes that page the batch.
  KITCHEN_INLINE int turn_to_page(Head& at, int place) const {
    if (!table.present()) {
      return place;
    }
    at.batch = page(at.batch, place / static_cast<int>(page_size));
    return place % static_cast<int>(page_size);
  }

  // A row of the keys or of the values.
  KITCHEN_INLINE Row<Any> key_row(const Tensor& shared, const Tensor& own, const Sequence& sequence,
                                  Head at, int place) const {
    place = turn_to_page(at, place);
    return place < shared_keys ? row_of(shared, at, sequence.first_key + place)
                               : row_of(own, at, place - shared_keys);
  }

  KITCHEN_INLINE Score score(float product, bool seen) const {
    Score result{product * factor, 0.0f, seen};
    if (caps) {
      result.capped = portable::tanh(result.value);
      result.value = result.capped * cap;
    }
    result.value = seen ? result.value : -kInfinity;
    return result;
  }

  // The mask is not read for a key that is hidden already.
  template <class MaskElement>
  KITCHEN_INLINE Score masked(Score result, MaskElement mask_element) const {
    if (mask.present() && result.seen) {
      const Row<Any> element = mask_element();
      if (mask.dtype == DType::kBool) {
        result.seen = *element.data != 0;
      } else {
        const float bias = element[0];
        result.seen = bias != -kInfinity;
        result.value =
            greater(kLowest, fused(bias, static_cast<float>(portable::kLog2E), result.value));
      }
      result.value = result.seen ? result.value : -kInfinity;
    }
    return result;
  }

  KITCHEN_INLINE Row<Any> mask_element(Head at, int query, int place) const {
    return row_of(mask, at, query).moved(place * mask.step());
  }
};

struct Numbering {
  Tensor kept, numbering;
};

constexpr int kNumberingThreads = 256;

// A block for each sequence. Its row of `numbering` gets the number of keys before each place and
// before the end, and then the place of each number.
KITCHEN_INLINE void number_keys(const Numbering& call) {
  __shared__ int counts[kNumberingThreads];
  const int keys = static_cast<int>(call.kept.width()), thread = threadIdx.x;
  const int share = (keys + kNumberingThreads - 1) / kNumberingThreads;
  const Span own{smaller(keys, thread * share), smaller(keys, (thread + 1) * share)};
  const auto kept = Row<Any>::of(call.kept, blockIdx.x);
  int count = 0;
  for (int place = own.begin; place < own.end; ++place) {
    count += *kept.address(place) != 0;
  }
  counts[thread] = count;
  __syncthreads();
  count = 0;
  for (int earlier = 0; earlier < thread; ++earlier) {
    count += counts[earlier];
  }
  int* const before = reinterpret_cast<int*>(Row<Any>::of(call.numbering, blockIdx.x).data);
  for (int place = own.begin; place < own.end; ++place) {
    before[place] = count;
    if (*kept.address(place) != 0) {
      before[keys + 1 + count++] = place;
    }
  }
  if (thread == kNumberingThreads - 1) {
    before[keys] = count;
  }
}

}  // namespace kitchen::gpu
