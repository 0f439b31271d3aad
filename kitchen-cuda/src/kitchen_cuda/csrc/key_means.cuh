// The mean of the keys of a head that some query sees, which int8 attention takes from them. Each
// block of 64 keys is added in ascending order, and then the blocks from left to right.
#pragma once

#include "runs.cuh"

namespace kitchen::gpu {

constexpr int kKeysInPart = 64;

struct KeyMeans {
  Tensor k;              // (batch, head, key, channel)
  Tensor mask;           // (batch, head, sharer, query, key)
  Tensor used;           // A byte for each key, if there is a mask.
  Tensor parts, counts;  // Of each block, as fp32 and int32.
  Tensor means;
  Index heads;  // In the whole batch.

  KITCHEN_INLINE Index keys() const { return k.shape[kRank - 2]; }
  KITCHEN_INLINE Index blocks() const { return counts.width(); }
};

// A thread for each key. It looks from the last query, which in a causal mask sees all.
KITCHEN_INLINE void mark_used_keys(const KeyMeans& call) {
  constexpr int kAhead = 4;
  const Tensor& mask = call.mask;
  Index head = thread_in_grid();
  const Index key = take_digit(head, call.keys()), queries = mask.shape[kRank - 2];
  if (head >= call.heads) {
    return;
  }
  bool used = false;
  for (Index sharer = 0; sharer < mask.shape[kRank - 3] && !used; ++sharer) {
    const auto top = Row<Any>::of(mask, (head * mask.shape[kRank - 3] + sharer) * queries);
    const Row<Any> column{top.address(key), mask.strides[kRank - 2] * size_of(mask.dtype),
                          mask.dtype};
#pragma unroll 1
    for (Index last = queries - 1; last >= 0 && !used; last -= kAhead) {
      unrolled<kAhead>([&](int i) {
        const Index query = larger<Index>(0, last - i);
        used |=
            mask.dtype == DType::kBool ? *column.address(query) != 0 : column[query] != -kInfinity;
      });
    }
  }
  call.used.data[head * call.keys() + key] = used;
}

// A thread for each run of channels of each block. The parts are padded to whole runs.
KITCHEN_INLINE void sum_key_blocks(const KeyMeans& call) {
  constexpr int kAhead = 2;
  const Piece<float> piece(call.parts.width());
  if (piece.row >= call.heads * call.blocks()) {
    return;
  }
  const Run run{piece.at.index, call.k.width()};
  Index head = piece.row;
  const Index first = take_digit(head, call.blocks()) * kKeysInPart;
  const int keys = static_cast<int>(smaller<Index>(kKeysInPart, call.keys() - first));
  const auto top = Row<Any>::of(call.k, head * call.keys() + first);
  Lanes<kRun> sum = 0.0f;
  int count = 0;
#pragma unroll 1
  for (int key = 0; key < keys; key += kAhead) {
    Fetched fetched[kAhead] = {};  // A sum from +0 is never -0, so zeros change no bit.
    unrolled<kAhead>([&](int i) {
      if (key + i < keys &&
          (!call.used.present() || call.used.data[head * call.keys() + first + key + i])) {
        fetched[i] = run.fetch(top.moved((key + i) * call.k.strides[kRank - 2]));
        ++count;
      }
    });
    unrolled<kAhead>([&](int i) { sum = sum + fetched[i].as(top.dtype); });
  }
  piece.store(call.parts, sum);
  if (run.first == 0) {
    reinterpret_cast<int*>(call.counts.data)[piece.row] = count;
  }
}

// A thread for each channel of each head.
KITCHEN_INLINE void key_means(const KeyMeans& call) {
  const Piece<Any> piece(call.k.width());
  if (piece.row >= call.heads) {
    return;
  }
  const auto parts = Row<float>::of(call.parts, piece.row * call.blocks());
  const int* const counts = reinterpret_cast<int*>(call.counts.data) + piece.row * call.blocks();
  float sum = 0.0f;
  int count = 0;
#pragma unroll 8
  for (Index block = 0; block < call.blocks(); ++block) {
    sum = sum + parts[block * call.parts.width() + piece.at.index];
    count += counts[block];
  }
  piece.store(call.means, sum / static_cast<float>(count));
}

}  // namespace kitchen::gpu
