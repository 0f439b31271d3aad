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

  KITCHEN_INLINE static Fetched adjacent(const char* address, bool wide) {
    Fetched result{};
    const Raw<16> low = Raw<16>::load(address);
    unrolled<4>([&](int i) { result.raw.word[i] = low.word[i]; });
    if (wide) {
      const Raw<16> high = Raw<16>::load(address + 16);
      unrolled<4>([&](int i) { result.raw.word[4 + i] = high.word[i]; });
    }
    return result;
  }

  // Of the elements from `first`, those from `begin` to `end` exist. The others are zeros.
  KITCHEN_INLINE static Fetched from(Row<Any> row, Index first, int begin, int end) {
    const bool wide = row.dtype == DType::kFloat32;
    Fetched result{};
    if (end <= 0) {
      return result;
    }
    const char* const address = row.address(first);
    if (begin <= 0 && end >= 8 && row.step == (wide ? 4 : 2) && is_aligned(address)) {
      return adjacent(address, wide);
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
  const Index size = size_of(row.dtype);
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

// The elements from `first`, a multiple of 8, of a row that has `width`. Those past its end load as
// zeros, and are not stored.
//
// The loops over single elements stay rolled. Otherwise a caller's loop would keep an address for
// each of the eight, and spill.
struct Run {
  Index first, width;

  KITCHEN_INLINE int count() const {
    return first < width ? static_cast<int>(smaller<Index>(kRun, width - first)) : 0;
  }

  KITCHEN_INLINE Run within(Index end) const { return {first, smaller(width, end)}; }

  KITCHEN_INLINE Fetched fetch(Row<Any> row) const {
    const bool is_fp32 = row.dtype == DType::kFloat32;
    if (is_whole(row, is_fp32 ? 4 : 2, 16)) {
      return Fetched::adjacent(row.address(first), is_fp32);
    }
    Fetched result{};
    unsigned* const words = result.raw.word;
#pragma unroll 1
    for (int i = count() - 1; i >= 0; --i) {  // Each element moves the later ones up.
      const char* const address = row.address(first + i);
      const unsigned bits = is_fp32 ? Raw<4>::load(address).word[0] : Raw<2>::load(address).word[0];
      unrolled<kRun - 1>([&](int step) {
        const int word = kRun - 1 - step;
        words[word] = is_fp32 ? words[word - 1] : words[word] << 16 | words[word - 1] >> 16;
      });
      words[0] = is_fp32 ? bits : words[0] << 16 | bits;
    }
    return result;
  }

  KITCHEN_INLINE Lanes<kRun> load(Row<Any> row) const { return fetch(row).as(row.dtype); }
  KITCHEN_INLINE void store(Row<Any> row, Lanes<kRun> x) const {
    store_within(row, first, width, x);
  }

  template <int Bits>
  KITCHEN_INLINE Codes<Bits> codes(Row<Any> row) const {
    if (is_whole(row, 1, Codes<Bits>::kBytes)) {
      return {Raw<Codes<Bits>::kBytes>::load(row.data + first_byte<Bits>())};
    }
    unsigned long long bytes = 0;
#pragma unroll 1
    for (int i = count() * Bits / 8 - 1; i >= 0; --i) {
      bytes = bytes << 8 | (*row.address(first_byte<Bits>() + i) & 0xffu);
    }
    Codes<Bits> result;
    unrolled<Bits / 4>([&](int i) { result.raw.word[i] = static_cast<unsigned>(bytes >> 32 * i); });
    return result;
  }

  template <int Bits>
  KITCHEN_INLINE void store(Row<Any> row, Codes<Bits> x) const {
    if (is_whole(row, 1, Codes<Bits>::kBytes)) {
      return x.raw.store(row.data + first_byte<Bits>());
    }
    unsigned long long bytes = 0;
    unrolled<Bits / 4>(
        [&](int i) { bytes |= static_cast<unsigned long long>(x.raw.word[i]) << 32 * i; });
#pragma unroll 1
    for (int i = 0; i < count() * Bits / 8; ++i, bytes >>= 8) {
      *row.address(first_byte<Bits>() + i) = static_cast<char>(bytes);
    }
  }

 private:
  template <int Bits>
  KITCHEN_INLINE Index first_byte() const {
    return Bits == 8 ? first : first >> 1;
  }

  KITCHEN_INLINE bool is_whole(Row<Any> row, int step, int alignment) const {
    return first + kRun <= width && row.step == step && is_aligned(row.data, alignment);
  }
};

// Calls `body(run, fetch(run))` for so many runs of a row, `threads` runs apart. The next one is on
// its way meanwhile.
template <class Fetch, class Body>
KITCHEN_INLINE void each_run(Run run, int threads, Index count, Fetch fetch, Body body) {
  auto next = fetch(run);
#pragma unroll 1
  for (; count > 0; --count) {
    const auto fetched = next;
    const Run own = run;
    run = {run.first + threads * kRun, count > 1 ? run.width : 0};
    next = fetch(run);
    body(own, fetched);
  }
}

// How rows are cut into stretches, in which a team of neighbouring threads takes runs in turn. To
// find a row costs about as much as to quantize a run, so a thread takes several.
struct Stretches {
  Index rows, width;
  Index in_row;
  Index team_bits;  // A team has 2^team_bits threads.
  Index steps;      // The runs of a thread.
};

// A thread's part in a stretch. Past the last row its runs are empty, but as many.
class Stretch {
 public:
  KITCHEN_INLINE explicit Stretch(const Stretches& all)
      : row(thread_in_grid() >> all.team_bits), team_(1 << all.team_bits), steps_(all.steps) {
    const Index number = take_digit(row, all.in_row);
    first_ = {(number * steps_ * team_ + (threadIdx.x & (team_ - 1))) * kRun,
              row < all.rows ? all.width : 0};
    row = row < all.rows ? row : 0;
  }

  KITCHEN_INLINE Row<Any> in(const Tensor& tensor) const { return Row<Any>::of(tensor, row); }

  template <class Fetch, class Body>
  KITCHEN_INLINE void each(Fetch fetch, Body body) const {
    each_run(first_, team_, steps_, fetch, body);
  }

  // Calls `body(run, its elements of x)`.
  template <class Body>
  KITCHEN_INLINE void each_of(Row<Any> x, Body body) const {
    each([&](Run run) { return run.fetch(x); },
         [&](Run run, Fetched fetched) { body(run, fetched.as(x.dtype)); });
  }

  Index row;

 private:
  int team_;
  Index steps_;
  Run first_;
};

}  // namespace kitchen::gpu
