// Runs of eight neighbouring elements, whose dtype and layout are known only at run time. A whole
// run that is adjacent and aligned moves by the widest instructions, and any other piecemeal.
#pragma once

#include "rows.cuh"

namespace kitchen::gpu {

constexpr int kRun = 8;

KITCHEN_INLINE bool is_aligned(const char* address, int bytes = 16) {
  return reinterpret_cast<unsigned long long>(address) % bytes == 0;
}

// Eight elements of a row on their way from memory. Converting them is left for later, so that the
// thread need not wait for them.
struct Fetched {
  Raw<32> raw;

  // Of the elements from `first`, those from `begin` to `end` exist. The others are zeros.
  KITCHEN_INLINE static Fetched from(Row<Any> row, Index first, int begin, int end) {
    const bool wide = row.dtype == DType::kFloat32;
    Fetched result{};
    if (end <= 0) {
      return result;
    }
    const char* const address = row.address(first);
    if (begin <= 0 && end >= 8 && row.step == (wide ? 4 : 2) && is_aligned(address)) {
      const Raw<16> low = Raw<16>::load(address);
      unrolled<4>([&](int i) { result.raw.word[i] = low.word[i]; });
      if (wide) {
        const Raw<16> high = Raw<16>::load(address + 16);
        unrolled<4>([&](int i) { result.raw.word[4 + i] = high.word[i]; });
      }
      return result;
    }
    unrolled<8>([&](int i) {
      if (i >= begin && i < end && wide) {
        result.raw.word[i] = Raw<4>::load(address + i * row.step).word[0];
      } else if (i >= begin && i < end) {
        result.raw.word[i / 2] |= Raw<2>::load(address + i * row.step).word[0] << i % 2 * 16;
      }
    });
    return result;
  }

  KITCHEN_INLINE Lanes<8> as(DType dtype) const {
    return with_float_type(dtype, [&](auto type) { return widened<decltype(type), 8>(raw); });
  }
};

// Stores those of N elements that lie within a row. `first` is a multiple of N.
template <int N>
KITCHEN_INLINE void store_within(Row<Any> row, Index first, Index width, Lanes<N> x) {
  const Index size = item_size(row.dtype);
  if (first + N <= width && row.step == size && is_aligned(row.data)) {
    return row.store(At<N>{first}, x);
  }
#pragma unroll 1
  for (int i = 0; i < N && first + i < width; ++i) {
    row.store(At<1>{first + i}, x[0]);
    x = Lanes<N>::of([&](int lane) { return x[(lane + 1) % N]; });  // Registers have no index.
  }
}

// A run of codes of 8 or 4 bits. The first is in the lowest bits.
template <int Bits>
struct Codes {
  static constexpr int kBytes = kRun * Bits / 8;
  static constexpr unsigned kMask = (1u << Bits) - 1;

  Raw<kBytes> raw;

  // The low bits of `formula(0)`, `formula(1)` and so on.
  template <class Formula>
  KITCHEN_INLINE static Codes of(Formula formula) {
    Codes result{};
    unrolled<kRun>(
        [&](int i) { result.raw.word[i * Bits / 32] |= (formula(i) & kMask) << i * Bits % 32; });
    return result;
  }

  KITCHEN_INLINE unsigned char operator[](int i) const {
    return static_cast<unsigned char>(raw.word[i * Bits / 32] >> i * Bits % 32 & kMask);
  }

  // In two's complement.
  KITCHEN_INLINE Lanes<kRun> integers() const {
    return Lanes<kRun>::of([&](int i) {
      const unsigned on_top = unsigned{(*this)[i]} << (32 - Bits);
      return static_cast<float>(static_cast<int>(on_top) >> (32 - Bits));
    });
  }
};

// The elements from `first` of a row that has `width`. Those past its end load as zeros, and are
// not stored.
struct Run {
  Index first, width;

  KITCHEN_INLINE int count() const {
    return static_cast<int>(larger<Index>(0, smaller<Index>(kRun, width - first)));
  }

  KITCHEN_INLINE Fetched fetch(Row<Any> row) const { return Fetched::from(row, first, 0, count()); }
  KITCHEN_INLINE Lanes<kRun> load(Row<Any> row) const { return fetch(row).as(row.dtype); }
  KITCHEN_INLINE void store(Row<Any> row, Lanes<kRun> x) const {
    store_within(row, first, width, x);
  }

  template <int Bits>
  KITCHEN_INLINE Codes<Bits> codes(Row<Any> row) const {
    constexpr int kBytes = Codes<Bits>::kBytes;
    Codes<Bits> result{};
    if (count() > 0) {
      const char* const address = row.address(first / kRun * kBytes);
      if (count() == kRun && row.step == 1 && is_aligned(address, kBytes)) {
        return {Raw<kBytes>::load(address)};
      }
      unrolled<kBytes>([&](int i) {
        if (i * 8 < count() * Bits) {
          result.raw.word[i / 4] |= (address[i * row.step] & 0xffu) << i % 4 * 8;
        }
      });
    }
    return result;
  }

  template <int Bits>
  KITCHEN_INLINE void store(Row<Any> row, Codes<Bits> x) const {
    constexpr int kBytes = Codes<Bits>::kBytes;
    if (count() > 0) {
      char* const address = row.address(first / kRun * kBytes);
      if (count() == kRun && row.step == 1 && is_aligned(address, kBytes)) {
        return x.raw.store(address);
      }
      unrolled<kBytes>([&](int i) {
        if (i * 8 < count() * Bits) {
          address[i * row.step] = static_cast<char>(x.raw.word[i / 4] >> i % 4 * 8);
        }
      });
    }
  }
};

// A run by its number among all those of `rows` rows. Past the last row it is empty.
struct NumberedRun : Run {
  Index row;

  KITCHEN_INLINE NumberedRun(Index number, Index rows, Index row_width) : row(number) {
    first = take_digit(row, larger<Index>(0, row_width - 1) / kRun + 1) * kRun;
    width = row < rows ? row_width : 0;
  }

  KITCHEN_INLINE Row<Any> in(const Tensor& tensor) const {
    return Row<Any>::of(tensor, width > 0 ? row : 0);
  }
};

// Calls `body(run, fetch(run))` for every `threads`-th run of a row, from the run `own` up to the
// element `end`. The next run is on its way meanwhile.
template <class Fetch, class Body>
KITCHEN_INLINE void each_run(int own, int threads, Index width, Index end, Fetch fetch, Body body) {
  auto next = fetch(Run{own * kRun, width});
#pragma unroll 1
  for (Index first = own * kRun; first < end; first += threads * kRun) {
    const auto fetched = next;
    next = fetch(Run{first + threads * kRun, width});
    body(Run{first, width}, fetched);
  }
}

}  // namespace kitchen::gpu
