// Copies the bits of new keys and values to their slots in a paged cache.
#pragma once

#include "rows.cuh"

namespace kitchen::gpu {

struct StoreKv {
  Tensor k, v;              // (token, head, channel)
  Tensor k_cache, v_cache;  // (page, place, head, channel)
  Tensor slots;
};

// A thread moves `Bytes` of a key and as many of a value. `Bytes` is one element, unless they are
// adjacent.
template <int Bytes>
KITCHEN_INLINE void store_kv(const StoreKv& call) {
  const Index size = size_of(call.k.dtype), elements = size == 2 ? Bytes / 2 : Bytes / 4;
  Index token = thread_in_grid();
  const Index channel =
      take_digit(token, larger(call.k.width(), call.v.width()) / elements) * elements;
  const Index head = take_digit(token, call.k.shape[kRank - 2]);
  if (token >= call.slots.width()) {
    return;
  }
  const auto address = [&](const Tensor& tensor, Index page, Index place) {
    const Index* const strides = tensor.strides + kRank - 4;
    return tensor.data + size * (page * strides[0] + place * strides[1] + head * strides[2] +
                                 channel * strides[3]);
  };
  const auto fetch = [&](const Tensor& tensor) {
    return channel < tensor.width() ? Raw<Bytes>::load(address(tensor, 0, token)) : Raw<Bytes>{};
  };
  const Raw<Bytes> key = fetch(call.k), value = fetch(call.v);
  Index page = integer(call.slots, token);
  if (page < 0) {
    return;
  }
  const Index place = take_digit(page, call.k_cache.shape[kRank - 3]);
  if (page >= call.k_cache.shape[kRank - 4]) {
    return fail("`slots` must lie within the cache, or be negative");
  }
  if (channel < call.k.width()) {
    key.store(address(call.k_cache, page, place));
  }
  if (channel < call.v.width()) {
    value.store(address(call.v_cache, page, place));
  }
}

}  // namespace kitchen::gpu
