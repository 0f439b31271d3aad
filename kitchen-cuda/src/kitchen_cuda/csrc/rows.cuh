// The rows of strided tensors.
//
// A kernel is compiled for each float type T, and once more for `Any`. With a type, it takes rows
// of adjacent elements that start at multiples of 16 bytes, and a thread moves 8 at a time. With
// `Any` it takes every dtype and stride, and a thread moves one.
#pragma once

#include "indices.cuh"
#include "lanes.cuh"

namespace kitchen::gpu {

constexpr int kRank = 8;

// The host expands operands that broadcast, and merges the axes that it can.
using Tensor = TensorArg<kRank>;

struct Any {};

template <class T>
constexpr int kLanes = 8;
template <>
constexpr int kLanes<Any> = 1;

// `item_size` of each dtype, in four bits. Its `switch` would compile to a table of jumps.
constexpr unsigned long long kItemSizes = [] {
  unsigned long long sizes = 0;
  for (int dtype = 0; dtype < 16; ++dtype) {
    sizes += item_size(static_cast<DType>(dtype)) << 4 * dtype;
  }
  return sizes;
}();

KITCHEN_INLINE Index size_of(DType dtype) { return kItemSizes >> 4 * static_cast<int>(dtype) & 15; }

// Where a row starts, in elements. Rows are numbered over all axes but the last.
KITCHEN_INLINE Index row_offset(const Tensor& tensor, Index row) {
  if (row < tensor.shape[kRank - 2]) {  // As in any matrix.
    return row * tensor.strides[kRank - 2];
  }
  Index offset = 0;
#pragma unroll 1
  for (int axis = kRank - 2; row > 0 && axis >= 0; --axis) {
    offset += take_digit(row, tensor.shape[axis]) * tensor.strides[axis];
  }
  return offset;
}

// An element of an int32 or int64 tensor.
KITCHEN_INLINE Index integer_at(const Tensor& tensor, Index offset) {
  return tensor.dtype == DType::kInt32 ? reinterpret_cast<const int*>(tensor.data)[offset]
                                       : reinterpret_cast<const Index*>(tensor.data)[offset];
}

KITCHEN_INLINE Index integer(const Tensor& vector, Index index) {
  return integer_at(vector, index * vector.step());
}

// `row(at)` loads, and `row.store(at, x)` rounds and stores. The row of an absent tensor is false.
//
// A thread waits for a load where it first uses it, and the compiler moves no load across a branch.
// So to have several on their way, call `fetch` for all, and only then `value`.
template <class T>
struct Row {
  char* data;

  KITCHEN_INLINE static Row of(const Tensor& tensor, Index row) {
    return {tensor.present() ? tensor.data + row_offset(tensor, row) * Index{sizeof(T)} : nullptr};
  }

  KITCHEN_INLINE explicit operator bool() const { return data != nullptr; }
  KITCHEN_INLINE char* address(Index index) const { return data + index * Index{sizeof(T)}; }
  // The row that lies so many elements further on in memory.
  KITCHEN_INLINE Row moved(Index elements) const { return {address(elements)}; }

  template <int N>
  KITCHEN_INLINE Raw<N * sizeof(T)> fetch(At<N> at) const {
    return Raw<N * sizeof(T)>::load(address(at.index));
  }

  template <int Bytes>
  KITCHEN_INLINE static Lanes<Bytes / sizeof(T)> value(const Raw<Bytes>& fetched) {
    return widened<T, Bytes / sizeof(T)>(fetched);
  }

  template <int N>
  KITCHEN_INLINE Lanes<N> operator()(At<N> at) const {
    return value(fetch(at));
  }

  KITCHEN_INLINE float operator[](Index index) const { return (*this)(At<1>{index})[0]; }

  template <int N>
  KITCHEN_INLINE void store(At<N> at, typename At<N>::Value x) const {
    narrowed<T>(x).store(address(at.index));
  }

  // Keeps the bits, those of a NaN too. The source has the same dtype.
  template <int N>
  KITCHEN_INLINE void copy(At<N> at, Row source) const {
    source.fetch(at).store(address(at.index));
  }

  template <int N>
  KITCHEN_INLINE Lanes<N> rounded(Lanes<N> x) const {
    return widened<T, N>(narrowed<T>(x));
  }
};

// Typed kernels read their weights through this too, 8 at a time. The host then sees to it that
// those are adjacent and aligned.
template <>
struct Row<Any> {
  char* data;
  Index step;  // In bytes.
  DType dtype;

  KITCHEN_INLINE static Row at_offset(const Tensor& tensor, Index elements) {
    const Index size = size_of(tensor.dtype);
    return {tensor.data + elements * size, tensor.step() * size, tensor.dtype};
  }

  KITCHEN_INLINE static Row of(const Tensor& tensor, Index row) {
    return at_offset(tensor, tensor.present() ? row_offset(tensor, row) : 0);
  }

  KITCHEN_INLINE explicit operator bool() const { return data != nullptr; }
  KITCHEN_INLINE char* address(Index index) const { return data + index * step; }
  KITCHEN_INLINE Row moved(Index elements) const {
    return {data + elements * size_of(dtype), step, dtype};
  }

  template <int N>
  KITCHEN_INLINE Lanes<N> operator()(At<N> at) const {
    char* const first = address(at.index);
    return with_float_type(dtype, [&](auto type) { return Row<decltype(type)>{first}(At<N>{0}); });
  }

  KITCHEN_INLINE Lanes<1> fetch(At<1> at) const { return (*this)(at); }
  KITCHEN_INLINE static Lanes<1> value(Lanes<1> fetched) { return fetched; }

  KITCHEN_INLINE float operator[](Index index) const { return (*this)(At<1>{index})[0]; }

  template <int N>
  KITCHEN_INLINE void store(At<N> at, typename At<N>::Value x) const {
    char* const first = address(at.index);
    with_float_type(dtype, [&](auto type) { Row<decltype(type)>{first}.store(At<N>{0}, x); });
  }

  KITCHEN_INLINE void copy(At<1> at, Row source) const {
    if (dtype == DType::kFloat32) {
      Raw<4>::load(source.address(at.index)).store(address(at.index));
    } else {
      Raw<2>::load(source.address(at.index)).store(address(at.index));
    }
  }

  template <int N>
  KITCHEN_INLINE Lanes<N> rounded(Lanes<N> x) const {
    return with_float_type(dtype, [&](auto type) { return Row<decltype(type)>{}.rounded(x); });
  }
};

// A thread's elements of tensors that all have the shape `(rows..., width)`.
template <class T>
struct Piece {
  using Value = Lanes<kLanes<T>>;

  Index row = thread_in_grid();
  At<kLanes<T>> at;

  KITCHEN_INLINE explicit Piece(Index width) : at{take_digit(row, width / kLanes<T>) * kLanes<T>} {}

  // An absent tensor gives something that must not be used.
  KITCHEN_INLINE auto fetch(const Tensor& tensor) const {
    const auto source = Row<T>::of(tensor, row);
    return tensor.present() ? source.fetch(at) : decltype(source.fetch(at)){};
  }

  KITCHEN_INLINE void store(const Tensor& tensor, Value x) const {
    Row<T>::of(tensor, row).store(at, x);
  }
};

}  // namespace kitchen::gpu
