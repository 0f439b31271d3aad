// Runs a formula on every element of some tensors, whatever their strides.
#pragma once

#include "kernels/pieces.h"

namespace kitchen::cpu::KITCHEN_ISA {

// Calls `formula(at, cache, rows...)` for all elements. `tensors` holds `Inputs` inputs and then
// the outputs, of which an absent one has null rows. `layout` is the output whose memory order the
// loop follows. `cost` is the work for each element, where that of a copy is 1.
template <int Inputs, int N, class Formula>
void elementwise(const Tensor& layout, const Tensor* const (&tensors)[N], Index cost,
                 Formula formula) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    const Pieces<N + 1> pieces({&layout, tensors[I]...});
    const Index moved = (bytes(*tensors[I]) + ...);
    const auto bypasses = [&](const Tensor& tensor, Index step) {
      return !tensor.present() ||
             (step == item_size(tensor.dtype) && pieces.cache(tensor, moved) == Cache::kBypass);
    };
    const Cache cache{((I < Inputs || bypasses(*tensors[I], pieces.stride(I + 1))) && ...)};

    with_float_type(layout.dtype, [&]<class T>() {
      pieces.share(cost, [&](auto for_each) {
        Rows<T> rows[] = {pieces.template rows<T>(*tensors[I], I + 1)...};
        for_each([&](const auto& piece) KITCHEN_LAMBDA {
          const Index count = piece.count;
          const Index* const offsets = piece.offsets + 1;
          T* const pointers[] = {(I < Inputs ? const_cast<T*>(rows[I].read(offsets[I], count))
                                             : rows[I].write(offsets[I]))...};
          for_each_vector(count, [=, cache = cache](auto at)
                                     KITCHEN_LAMBDA { formula(at, cache, pointers[I]...); });
          ((I < Inputs ? void() : rows[I].commit(offsets[I], count)), ...);
        });
      });
    });
  }(std::make_integer_sequence<int, N>());
}

}  // namespace kitchen::cpu::KITCHEN_ISA
