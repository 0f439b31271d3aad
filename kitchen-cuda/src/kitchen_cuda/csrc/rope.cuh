// RoPE, alone or after an RMS norm whose result is rounded. For a pair (a, b) and its matrix M:
//
//   a' = fma(M01, b, M00 * a)
//   b' = fma(M11, b, M10 * a) if interleaved, and fma(M10, a, M11 * b) if split in halves.
//
// A row of the table can be four times as large as a row of x. So a team holds its matrices in
// registers, and rotates several rows that share them, here called heads.
#pragma once

#include "norm_row.cuh"

namespace kitchen::gpu {

constexpr int kHeadsInTeam = 4;

// q or k. The tensors hold the first head, and without `sin`, `table` holds entry (0, 0).
struct Rotated {
  Tensor x, out, table, sin, scale;
  Index rows, heads, head_stride, out_head_stride;
};

struct Rope {
  Rotated q, k;
  Index q_blocks;  // The other blocks take k.
  Index offset;
  Index row_step, column_step;  // From one entry of a matrix to the next, in elements.
  float eps;
  bool transposed;
};

template <int N>
struct Pairs {
  Lanes<N> a, b;

  // From neighbouring channels to the two halves of each pair, and back.
  KITCHEN_INLINE float flat(int i) const { return i < N ? a[i % N] : b[i % N]; }
  KITCHEN_INLINE Pairs unzipped() const {
    return {Lanes<N>::of([&](int i) { return flat(2 * i); }),
            Lanes<N>::of([&](int i) { return flat(2 * i + 1); })};
  }
  KITCHEN_INLINE Pairs zipped() const {
    const auto channel = [&](int i) { return i % 2 ? b[i / 2] : a[i / 2]; };
    return {Lanes<N>::of(channel), Lanes<N>::of([&](int i) { return channel(N + i); })};
  }
};

template <int N>
struct Matrices {
  Lanes<N> m00, m01, m10, m11;

  KITCHEN_INLINE Matrices(const Rope& call, Row<Any> table, Row<Any> sin, At<N> at) {
    if (sin) {
      m00 = m11 = table(at);
      m10 = sin(at);
      m01 = Lanes<N>::of([&](int i) { return -m10[i]; });
    } else if constexpr (N == 1) {
      m00 = table(at);
      m01 = table.moved(call.column_step)(at);
      m10 = table.moved(call.row_step)(at);
      m11 = table.moved(call.row_step + call.column_step)(at);
    } else {  // The matrices lie one after another.
      const Lanes<4 * N> entries = table(At<4 * N>{at.index});
      const auto entry = [&](int place) {
        return Lanes<N>::of([&](int i) { return entries[4 * i + place]; });
      };
      m00 = entry(0), m01 = entry(1), m10 = entry(2), m11 = entry(3);
    }
    if (call.transposed) {
      const Lanes<N> upper = m01;
      m01 = m10, m10 = upper;
    }
  }

  // Takes and returns the channels as they lie.
  template <bool Interleaved>
  KITCHEN_INLINE Pairs<N> rotate(Pairs<N> channels) const {
    if constexpr (Interleaved) {
      const auto [a, b] = channels.unzipped();
      return Pairs<N>{fused(m01, b, m00 * a), fused(m11, b, m10 * a)}.zipped();
    } else {
      const auto [a, b] = channels;
      return {fused(m01, b, m00 * a), fused(m10, a, m11 * b)};
    }
  }
};

template <class T, class Out, bool Interleaved>
KITCHEN_INLINE void rope(const Rope& call) {
  constexpr int N = kLanes<T>;
  using Team = WithinWarp<N>;
  const bool takes_q = blockIdx.x < call.q_blocks;
  const Rotated& side = takes_q ? call.q : call.k;
  Index number = Team::number() - (takes_q ? 0 : call.q_blocks * (blockDim.x / Team::kThreads));
  const Index head = kHeadsInTeam * take_digit(number, (side.heads - 1) / kHeadsInTeam + 1);
  const Index row = smaller(number, side.rows - 1);
  const int heads = row == number ? smaller<Index>(kHeadsInTeam, side.heads - head) : 0;
  const Index width = side.x.width(), pairs = side.table.width();
  const auto first_x = Row<T>::of(side.x, row).moved(head * side.head_stride);
  const auto first_out = Row<Out>::of(side.out, row).moved(head * side.out_head_stride);
  const auto x = [&](int h) { return first_x.moved(h * side.head_stride); };
  const auto out = [&](int h) { return first_out.moved(h * side.out_head_stride); };
  const auto each_head = [&](auto body) {
#pragma unroll
    for (int h = 0; h < kHeadsInTeam; ++h) {
      if (h < heads) {
        body(h);
      }
    }
  };

  const auto scale = Row<Any>::of(side.scale, 0);
  float rstd[kHeadsInTeam] = {};
  if (scale) {  // The sums also keep a thread from overwriting what another has yet to read.
#pragma unroll
    for (int h = 0; h < kHeadsInTeam; ++h) {
      rstd[h] = statistics<Team>(x(h), h < heads ? width : 0, call.eps, false).rstd;
    }
  }
  const auto normed = [&](int h, Lanes<N> value, At<N> at) {
    return first_x.rounded(value * rstd[h] * (scale(at) + 0.0f));
  };

  const auto table = Row<Any>::of(side.table, row), sin = Row<Any>::of(side.sin, row);
  Team::each(heads ? pairs : 0, [&](At<N> at) {
    const At<N> first{call.offset + (Interleaved ? 2 : 1) * at.index};
    const At<N> second{first.index + (Interleaved ? N : pairs)};
    decltype(first_x.fetch(at)) fetched[kHeadsInTeam][2];
    each_head([&](int h) {
      fetched[h][0] = x(h).fetch(first);
      fetched[h][1] = x(h).fetch(second);
    });
    const Matrices<N> matrices(call, table, sin, at);
    each_head([&](int h) {
      Pairs<N> channels{first_x.value(fetched[h][0]), first_x.value(fetched[h][1])};
      if (scale) {
        channels = {normed(h, channels.a, first), normed(h, channels.b, second)};
      }
      channels = matrices.template rotate<Interleaved>(channels);
      out(h).store(first, channels.a);
      out(h).store(second, channels.b);
    });
  });

  const bool in_place = first_x.data == first_out.data;
  Team::each(scale || !in_place ? width - 2 * pairs : 0, [&](At<N> at) {
    at.index += at.index < call.offset ? 0 : 2 * pairs;
    each_head([&](int h) {
      if (scale) {
        out(h).store(at, normed(h, x(h)(at), at));
      } else if (side.out.dtype != side.x.dtype) {
        out(h).store(at, x(h)(at));
      } else if constexpr (sizeof(T) == sizeof(Out)) {
        out(h).copy(at, x(h));
      }
    });
  });
}

}  // namespace kitchen::gpu
