// The rows of a tensor, for a kernel that visits them in the order of a Space.
//
// In a transposed or channels-first tensor, a cache line holds one element of many rows. Fetching
// it again for each of them costs far more than the kernel, so such rows pass through a tile, in
// which they are turned together. Any other tensor is served as `Rows` does.
#pragma once

#include "kernels/rows.h"
#include "simd/integers.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Turns one register's worth of rows, of 16 bytes each, and keeps every bit.
template <class T>
KITCHEN_INLINE void turn_block(T* target, Index target_pitch, const T* source, Index source_pitch) {
  constexpr int kPerWord = sizeof(float) / sizeof(T);
  using Words = std::conditional_t<kPerWord == 1, float, BFloat16>;  // Loaded as they lie.
  simd::Register words[kPerWord][4];
  unrolled<kPerWord>([&](int parity) KITCHEN_LAMBDA {
    simd::transpose(words[parity], [=](int lane) KITCHEN_LAMBDA {
      return reinterpret_cast<const Words*>(source + (kPerWord * lane + parity) * source_pitch);
    });
  });
  unrolled<4>([&](int word) KITCHEN_LAMBDA {
    T* const row = target + kPerWord * word * target_pitch;
    if constexpr (kPerWord == 1) {
      simd::keep_as(row, words[0][word]);
    } else {
      const auto even = simd::Unsigned(words[0][word]), odd = simd::Unsigned(words[1][word]);
      simd::keep_as(row, (even & 0xffffu) | odd << 16);
      simd::keep_as(row + target_pitch, even >> 16 | (odd & 0xffff0000u));
    }
  });
}

// target[c][r] = source[r][c], for `rows` by `columns` elements.
template <class T>
void turn(T* target, Index target_pitch, const T* source, Index source_pitch, Index rows,
          Index columns) {
  constexpr Index kRows = sizeof(simd::Register) / sizeof(T);
  constexpr Index kColumns = 16 / sizeof(T);
  if (rows < kRows || columns < kColumns) {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) {
        target[column * target_pitch + row] = source[row * source_pitch + column];
      }
    }
    return;
  }
  // The last block of each side overlaps the one before.
  const auto block = [&](Index next_row, Index next_column) KITCHEN_LAMBDA {
    const Index row = smaller(next_row, rows - kRows);
    const Index column = smaller(next_column, columns - kColumns);
    turn_block(target + column * target_pitch + row, target_pitch,
               source + row * source_pitch + column, source_pitch);
  };
  // A whole line is read, or written, before the next: with a pitch of a power of two, few stay.
  constexpr Index kLine = 64 / sizeof(T);
  for (Index top = 0; top < rows; top += kLine) {
    for (Index column = 0; column < columns; column += kColumns) {
      for (Index row = top; row < smaller(top + kLine, rows); row += kRows) {
        block(row, column);
      }
    }
  }
}

// A row's place in a Space, and where the rows end that are visited after it without a gap.
struct Visit {
  Index index;
  Index end;
};

// Tensor `n` of a space. It is either read or written, and a row lasts until the next is asked for.
template <class T>
class RowStream {
 public:
  template <int N>
  RowStream(const Tensor& tensor, const Space<N>& space, int n)
      : rows_(tensor),
        tensor_(tensor),
        run_(is_tiled(space, n) ? space.shape[space.rank - 1] : 0),
        tile_(run_ ? smaller(run_, kTileRows) * pitch() : 0) {}

  KITCHEN_INLINE bool adjacent() const { return rows_.adjacent(); }
  KITCHEN_INLINE T* address(Index offset) const { return rows_.address(offset); }

  KITCHEN_INLINE const T* read(Index offset, Visit visit) {
    if (run_ == 0) [[likely]] {
      return rows_.read(offset);
    }
    if (opens_tile(offset, visit)) {
      turn(tile_.get(), pitch(), corner_, tensor_.step(), tensor_.width(), end_ - begin_);
    }
    return in_tile(visit);
  }

  // Returns where to write a row. It is in its place once the last of the visit is committed.
  KITCHEN_INLINE T* write(Index offset, Visit visit) {
    if (run_ == 0) [[likely]] {
      return rows_.write(offset);
    }
    opens_tile(offset, visit);
    return in_tile(visit);
  }

  KITCHEN_INLINE void commit(Index offset, Visit visit) {
    if (run_ == 0) [[likely]] {
      rows_.commit(offset);
    } else if (visit.index + 1 == end_) {
      turn(corner_, tensor_.step(), tile_.get(), pitch(), end_ - begin_, tensor_.width());
    }
  }

 private:
  static constexpr Index kTileRows = 64 / sizeof(T);
  static constexpr Index kWidest = 16384;  // A tile then has 1 MiB.

  template <int N>
  bool is_tiled(const Space<N>& space, int n) const {
    return !rows_.adjacent() && tensor_.width() <= kWidest && space.rank > 0 &&
           space.strides[space.rank - 1][n] == sizeof(T);
  }

  // An odd number of lines, so that the rows of the tile fall into different sets of the cache.
  Index pitch() const { return (divide_up(tensor_.width(), kTileRows) | 1) * kTileRows; }

  KITCHEN_INLINE T* in_tile(Visit visit) { return tile_.get() + (visit.index - begin_) * pitch(); }

  // Moves the tile to a row that is outside it.
  KITCHEN_INLINE bool opens_tile(Index offset, Visit visit) {
    if (begin_ <= visit.index && visit.index < end_) {
      return false;
    }
    corner_ = address(offset);
    begin_ = visit.index;
    const Index into_line = reinterpret_cast<std::uintptr_t>(corner_) % 64 / sizeof(T);
    end_ = smaller(visit.end, begin_ + smaller(kTileRows - into_line, run_ - begin_ % run_));
    return true;
  }

  Rows<T> rows_;
  const Tensor& tensor_;
  Index run_;  // So many rows start side by side in memory. Without a tile it is 0.
  Buffer<T> tile_;
  T* corner_ = nullptr;
  Index begin_ = 0, end_ = 0;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
