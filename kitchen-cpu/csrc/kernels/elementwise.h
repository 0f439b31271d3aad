// Runs a formula on every element of some tensors, whatever their strides.
#pragma once

#include "kernels/rows.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Calls `formula(at, cache, rows...)` for all elements. `tensors` holds `Inputs` inputs and then
// the outputs, of which an absent one has null rows. `layout` is the output whose memory order the
// loop follows. `cost` is the work for each element, where that of a copy is 1.
template <int Inputs, int N, class Formula>
void elementwise(const Tensor& layout, const Tensor* const (&tensors)[N], Index cost,
                 Formula formula) {
  // Long rows are cut, to share them among threads and to bound the scratch of strided ones.
  constexpr Index kPiece = 8192;

  [&]<int... I>(std::integer_sequence<int, I...>) {
    Space<N + 1> space(Axes::all(layout, kRank).in_order_of(layout), {&layout, tensors[I]...});
    const auto inner = space.take_innermost();
    const Index width = inner.size;
    const Index pieces = divide_up(width, kPiece);
    const Index piece_width = smaller(width, kPiece);
    const Index steps[] = {inner.strides[I + 1]...};
    const auto policy = [&](const Tensor& tensor, Index step) {
      const Index moved = (bytes(*tensors[I]) + ...);
      return !tensor.present() ||
             (step == item_size(tensor.dtype) &&
              cache_policy(tensor, moved, space.size == 1 ? 0 : width) == Cache::kBypass);
    };
    const Cache cache{((I < Inputs || policy(*tensors[I], steps[I])) && ...)};

    with_float_type(layout.dtype, [&]<class T>() {
      parallel_for(space.size * pieces, piece_width * cost, [&](Index begin, Index end) {
        Rows<T> rows[] = {Rows<T>(*tensors[I], steps[I] / Index{sizeof(T)}, piece_width)...};
        Cursor<N + 1> row(space, begin / pieces);
        Index start = begin % pieces * kPiece;
        for (Index item = begin; item < end; ++item) {
          const Index count = smaller(kPiece, width - start);
          const Index offsets[] = {(row[I + 1] + start * steps[I])...};
          T* const pointers[] = {(I < Inputs ? const_cast<T*>(rows[I].read(offsets[I], count))
                                             : rows[I].write(offsets[I]))...};
          for_each_vector(count, [=, cache = cache](auto at)
                                     KITCHEN_LAMBDA { formula(at, cache, pointers[I]...); });
          ((I < Inputs ? void() : rows[I].commit(offsets[I], count)), ...);
          start += kPiece;
          if (start >= width) {
            start = 0;
            row.advance();
          }
        }
      });
    });
  }(std::make_integer_sequence<int, N>());
}

}  // namespace kitchen::cpu::KITCHEN_ISA
