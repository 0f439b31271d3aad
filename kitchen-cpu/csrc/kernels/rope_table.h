// A RoPE table, unpacked one position at a time into the layout that the rotation reads.
//
// For a pair (a, b) and its matrix M, the rotation is
//
//   a' = fma(M01, b, M00 * a)
//   b' = fma(M11, b, M10 * a) if interleaved, and fma(M10, a, M11 * b) if split in halves.
#pragma once

#include "kernels/rows.h"

namespace kitchen::cpu::KITCHEN_ISA {

// The tensor without its last `count` axes.
inline Tensor without_last_axes(const Tensor& tensor, int count) {
  Tensor result = tensor;
  for (int axis = 0; axis < kRank; ++axis) {
    result.shape[axis] = axis < count ? 1 : tensor.shape[axis - count];
    result.strides[axis] = axis < count ? 0 : tensor.strides[axis - count];
  }
  return result;
}

// Either matrices, or cosines and sines. `first` and `second` have the pairs as their last axis,
// so their leading axes line up with those of the rotated tensor.
struct Table {
  Tensor first;
  Tensor second;
  bool interleaved;
  bool transposed;
  Index row_step = 0;  // From one entry of a matrix to the next, in elements.
  Index column_step = 0;

  static Table of_matrices(const Tensor& matrices, bool interleaved, bool transposed) {
    return {without_last_axes(matrices, 2),
            {},
            interleaved,
            transposed,
            matrices.strides[kLastAxis - 1],
            matrices.strides[kLastAxis]};
  }

  Index pairs() const { return first.width(); }

  // An unpacked position is four planes of this many floats: M00, M01, M10 and M11. If the pairs
  // are interleaved, it is two planes of twice that: (M00, M10) and (M01, M11) for each pair.
  Index pitch() const { return divide_up(pairs(), Vec::kSize) * Vec::kSize; }
  Index unpacked_size() const { return 4 * pitch(); }

  // `scratch` has the size of an unpacked position.
  void unpack(float* target, Index first_offset, Index second_offset, float* scratch) const {
    const Index count = pairs();
    const Index plane = pitch();
    float* const planes = interleaved ? scratch : target;
    float* const m00 = planes;
    float* m01 = planes + (transposed ? 2 : 1) * plane;
    float* m10 = planes + (transposed ? 1 : 2) * plane;
    float* const m11 = planes + 3 * plane;
    const char* const source = first.data + first_offset;

    if (second.present()) {
      widen_row(m00, source, first.dtype, first.step(), count);
      widen_row(m10, second.data + second_offset, second.dtype, second.step(), count);
      for_each_vector(count, [=](auto at) KITCHEN_LAMBDA {
        at.keep(m01, -at.load(m10));
        at.keep(m11, at.load(m00));
      });
    } else {
      const bool packed = first.step() == 4 && row_step * column_step == 2;
      const Index done = packed ? count / Vec::kSize * Vec::kSize : 0;
      float* const entry_1 = column_step == 1 ? m01 : m10;
      float* const entry_2 = column_step == 1 ? m10 : m01;
      with_float_type(first.dtype, [&]<class T>() KITCHEN_LAMBDA {
        const T* entries = reinterpret_cast<const T*>(source);
        for (Index pair = 0; pair < done; pair += Vec::kSize) {
          const auto load = [=](int n) KITCHEN_LAMBDA {
            return Whole{4 * pair + n * Vec::kSize}.load(entries);
          };
          const TwoVecs low = unzip(load(0), load(1));
          const TwoVecs high = unzip(load(2), load(3));
          const TwoVecs even = unzip(low.first, high.first);
          const TwoVecs odd = unzip(low.second, high.second);
          const Whole at{pair};
          at.keep(m00, even.first);
          at.keep(entry_1, odd.first);
          at.keep(entry_2, even.second);
          at.keep(m11, odd.second);
        }
        for (Index pair = done; pair < count; ++pair) {
          const T* matrix = entries + pair * first.step();
          m00[pair] = widen(matrix[0]);
          m01[pair] = widen(matrix[column_step]);
          m10[pair] = widen(matrix[row_step]);
          m11[pair] = widen(matrix[row_step + column_step]);
        }
      });
    }

    for (Index column = 0; interleaved && column < 2; ++column) {
      const float* upper = planes + column * plane;
      float* const zipped = target + 2 * column * plane;
      for_each_vector(count, [=](auto at) KITCHEN_LAMBDA {
        const TwoVecs both = zip(at.load(upper), at.load(upper + 2 * plane));
        Whole{2 * at.index}.keep(zipped, both.first);
        Whole{2 * at.index + Vec::kSize}.keep(zipped, both.second);
      });
    }
  }
};

// Rotates `pairs` pairs into `out`. `input(at, start)` gives the elements of the row from `start`
// on, and that row may be `out`. `position` is unpacked with that `pitch`.
template <bool Interleaved, class T, class Input>
KITCHEN_INLINE void rotate(T* out, Input input, const float* position, Index pairs, Index pitch,
                           Cache cache = Cache::kKeep) {
  if constexpr (Interleaved) {
    for_each_vector(2 * pairs, [=](auto at) KITCHEN_LAMBDA {
      const Vec both = input(at, 0);
      at.store(out,
               fused(at.load(position + 2 * pitch), repeat_odd(both),
                     at.load(position) * repeat_even(both)),
               cache);
    });
  } else {
    for_each_vector(pairs, [=](auto at) KITCHEN_LAMBDA {
      const Vec a = input(at, 0);
      const Vec b = input(at, pairs);
      at.store(out, fused(at.load(position + pitch), b, at.load(position) * a), cache);
      at.store(out + pairs,
               fused(at.load(position + 2 * pitch), a, at.load(position + 3 * pitch) * b), cache);
    });
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
