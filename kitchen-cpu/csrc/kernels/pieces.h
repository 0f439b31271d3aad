// Walks tensors of one shape together, whatever their strides, in runs along one axis.
#pragma once

#include "kernels/rows.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Long runs are cut into pieces, to share them among threads and to bound the scratch of strided
// ones. The first tensor has the full shape, and is not empty. Others may be broadcast or absent.
template <int N>
class Pieces {
 public:
  // The runs are the logical rows, in their order. Or else they follow the first tensor's memory,
  // and are as long as they can be.
  explicit Pieces(const Tensor* const (&tensors)[N], bool logical = false)
      : space_(logical ? Axes::all(*tensors[0])
                       : Axes::all(*tensors[0], kRank).in_order_of(*tensors[0]),
               tensors) {
    if (!logical) {
      inner_ = space_.take_innermost();
      return;
    }
    inner_.size = tensors[0]->width();
    for (int n = 0; n < N; ++n) {
      inner_.strides[n] = tensors[n]->step() * item_size(tensors[n]->dtype);
    }
  }

  Index width() const { return smaller(inner_.size, kLongest); }
  Index stride(int n) const { return inner_.strides[n]; }

  template <class T>
  Rows<T> rows(const Tensor& tensor, int n) const {
    return Rows<T>(tensor, stride(n) / Index{sizeof(T)}, width());
  }

  // For a dense output whose memory the runs follow.
  Cache cache(const Tensor& out, Index bytes_moved) const {
    return cache_policy(out, bytes_moved, space_.size == 1 ? 0 : inner_.size);
  }

  struct Piece {
    Index row, first, count;
    Index offsets[N];  // In bytes.
  };

  // Calls `work(for_each)` on each thread, where `for_each(body)` calls `body(piece)`. `cost` is
  // the work for each element, where that of a copy is 1.
  template <class Work>
  void share(Index cost, Work work) const {
    const Index across = divide_up(inner_.size, kLongest);
    parallel_for(space_.size * across, width() * cost, [&](Index begin, Index end) {
      work([&](auto body) KITCHEN_LAMBDA {
        const auto inner = inner_;
        Cursor<N> cursor(space_, begin / across);
        Piece piece{begin / across, begin % across * kLongest, 0, {}};
        for (Index item = begin; item < end; ++item) {
          piece.count = smaller(kLongest, inner.size - piece.first);
          unrolled<N>([&](int n) KITCHEN_LAMBDA {
            piece.offsets[n] = cursor[n] + piece.first * inner.strides[n];
          });
          body(piece);
          if ((piece.first += kLongest) >= inner.size) {
            piece.first = 0;
            ++piece.row;
            cursor.advance();
          }
        }
      });
    });
  }

 private:
  static constexpr Index kLongest = 8192;

  Space<N> space_;
  typename Space<N>::Axis inner_;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
