// Tensor descriptors, shared by every native backend. They need no standard header, because
// run-time compilers for devices have none.
#pragma once

#ifndef KITCHEN_INLINE
#define KITCHEN_INLINE inline __attribute__((always_inline))
#endif

namespace kitchen {

// Sizes, strides and offsets.
using Index = long long;

enum class DType : int {
  kAbsent,
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt32,
  kInt64,
  kBool,
  kInt8,
  kUInt8,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,
};

KITCHEN_INLINE constexpr Index item_size(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kInt8:
    case DType::kUInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kFloat8E8M0:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
      return 8;
    default:
      return 0;
  }
}

// A tensor without its data. Strides count elements. A tensor with fewer axes is padded in front
// with axes of size 1, and every axis of size 1 has stride 0, so that broadcasting needs no code.
template <int Rank>
struct TensorMeta {
  Index shape[Rank];
  Index strides[Rank];
  DType dtype;

  KITCHEN_INLINE bool present() const { return dtype != DType::kAbsent; }

  // The size and the stride of the last axis.
  KITCHEN_INLINE Index width() const { return shape[Rank - 1]; }
  KITCHEN_INLINE Index step() const { return strides[Rank - 1]; }

  KITCHEN_INLINE Index numel() const {
    Index count = present() ? 1 : 0;
    for (int axis = 0; axis < Rank; ++axis) {
      count *= shape[axis];
    }
    return count;
  }
};

// A tensor as a kernel takes it.
template <int Rank>
struct TensorArg : TensorMeta<Rank> {
  char* data;
};

}  // namespace kitchen
