// Places in global memory.
#pragma once

#include "prelude.h"

namespace kitchen::npu {

// Rows and columns from some element of a tensor on. The strides count elements.
struct Matrix {
  uint64_t address;
  Index row_stride, step;
  DType dtype;

  // From a row on, where rows are counted through all leading axes. The rows that follow it are
  // those along the last of these axes.
  KITCHEN_INLINE static Matrix of(const Tensor& tensor, Index row = 0) {
    Index offset = 0;
    for (int axis = kRank - 2; axis >= 0 && row > 0 && tensor.present(); --axis) {
      offset += take_digit(row, tensor.shape[axis]) * tensor.strides[axis];
    }
    const Matrix whole{reinterpret_cast<uint64_t>(tensor.data), tensor.strides[kRank - 2],
                       tensor.step(), tensor.dtype};
    return whole.after(offset);
  }

  KITCHEN_INLINE bool present() const { return dtype != DType::kAbsent; }
  KITCHEN_INLINE int item() const { return static_cast<int>(item_size(dtype)); }

  KITCHEN_INLINE Matrix after(Index elements) const {
    return {address + elements * item(), row_stride, step, dtype};
  }
  KITCHEN_INLINE Matrix at(Index row, Index column) const {
    return after(row * row_stride + column * step);
  }
  KITCHEN_INLINE Matrix transposed() const { return {address, step, row_stride, dtype}; }

  template <class T>
  KITCHEN_INLINE ac::GlobalTensor<T> global() const {
    ac::GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
    return tensor;
  }

  // Its first element, read by the scalar unit.
  KITCHEN_INLINE Index integer() const {
    return dtype == DType::kInt32 ? global<int32_t>().GetValue(0) : global<int64_t>().GetValue(0);
  }
};

KITCHEN_INLINE Index integer_at(const Tensor& list, Index index) {
  return Matrix::of(list).at(0, index).integer();
}

// The first index from `low` to `high` at which a list that never falls reaches `value`.
template <class List>
KITCHEN_INLINE Index first_to_reach(const List& list, Index value, Index low, Index high) {
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (list[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace kitchen::npu
