// Walks strided tensors row by row, and presents each row to a kernel as contiguous memory.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <new>
#include <stdexcept>

#include "runtime/call.h"
#include "runtime/threads.h"
#include "simd/vec.h"

namespace kitchen::cpu::KITCHEN_ISA {

constexpr int kLastAxis = kRank - 1;

KITCHEN_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
KITCHEN_INLINE Index larger(Index a, Index b) { return a > b ? a : b; }
KITCHEN_INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
KITCHEN_INLINE Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

// Calls `body.operator()<T>()` with the storage type of a float dtype.
template <class Body>
KITCHEN_INLINE void with_float_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat16:
      return body.template operator()<Float16>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    default:
      throw std::invalid_argument("a tensor must be fp32, fp16 or bf16");
  }
}

inline Index read_integer(const Tensor& tensor, Index byte_offset) {
  const char* address = tensor.data + byte_offset;
  return tensor.dtype == DType::kInt32 ? *reinterpret_cast<const std::int32_t*>(address)
                                       : *reinterpret_cast<const std::int64_t*>(address);
}

inline float read_float(const Tensor& tensor, Index byte_offset = 0) {
  float value = 0.0f;
  with_float_type(tensor.dtype, [&]<class T>() {
    value = widen(*reinterpret_cast<const T*>(tensor.data + byte_offset));
  });
  return value;
}

inline Index element(const Tensor& vector, Index index) {
  return read_integer(vector, index * vector.step() * item_size(vector.dtype));
}

// Whether to write a dense output round the caches. That saves reading each line before it is
// overwritten, and costs nothing if the call moves so many bytes that the output would not stay.
// Every vector that is stored starts a multiple of `unit` elements into the output.
inline Cache cache_policy(const Tensor& out, Index bytes_moved, Index unit) {
  constexpr Index kLargestCache = Index{32} << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(out.data);
  const bool aligned = (address | unit * item_size(out.dtype)) % 64 == 0;
  return bytes_moved >= kLargestCache && aligned ? Cache::kBypass : Cache::kKeep;
}

inline Index bytes(const Tensor& tensor) {
  return tensor.present() ? tensor.numel() * item_size(tensor.dtype) : 0;
}

// Scratch memory for one thread, aligned to a cache line and allocated when first used.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) : count_(count) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { std::free(block_); }

  KITCHEN_INLINE T* get() { return data_ ? data_ : allocate(); }

 private:
  T* allocate() {
    block_ = std::malloc(count_ * sizeof(T) + 63);
    if (!block_) {
      throw std::bad_alloc();
    }
    return data_ = reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(block_) + 63) & ~63ull);
  }

  Index count_;
  void* block_ = nullptr;
  T* data_ = nullptr;
};

// Some axes of a tensor, from the outermost to the innermost. Axes of size 1 are left out.
struct Axes {
  int count = 0;
  int list[kRank];

  // Those of the first `limit` axes of a tensor that pass a test, in logical order.
  template <class Test>
  static Axes where(const Tensor& tensor, Test test, int limit = kLastAxis) {
    Axes axes;
    for (int axis = 0; axis < limit; ++axis) {
      if (tensor.shape[axis] != 1 && test(axis)) {
        axes.list[axes.count++] = axis;
      }
    }
    return axes;
  }

  static Axes all(const Tensor& tensor, int limit = kLastAxis) {
    return where(tensor, [](int) { return true; }, limit);
  }

  // The same axes in the order in which they lie in a tensor's memory.
  Axes in_order_of(const Tensor& tensor) const {
    Axes axes = *this;
    for (int next = 1; next < count; ++next) {
      int slot = next;
      for (; slot > 0 && tensor.strides[axes.list[slot - 1]] < tensor.strides[list[next]]; --slot) {
        axes.list[slot] = axes.list[slot - 1];
      }
      axes.list[slot] = list[next];
    }
    return axes;
  }

  Axes then(const Axes& inner) const {
    Axes axes = *this;
    for (int slot = 0; slot < inner.count; ++slot) {
      axes.list[axes.count++] = inner.list[slot];
    }
    return axes;
  }

  Index size(const Tensor& tensor) const {
    Index product = 1;
    for (int slot = 0; slot < count; ++slot) {
      product *= tensor.shape[list[slot]];
    }
    return product;
  }
};

// An index space over some axes of N tensors, of which the first has the full shape. Axes that all
// tensors can step through as one are merged.
template <int N>
struct Space {
  int rank = 0;
  Index size = 1;
  Index shape[kRank];
  Index strides[kRank][N];  // In bytes.

  Space(const Axes& axes, const Tensor* const (&tensors)[N]) {
    for (int slot = 0; slot < axes.count; ++slot) {
      const int axis = axes.list[slot];
      const Index length = tensors[0]->shape[axis];
      bool merges = rank > 0;
      for (int n = 0; n < N; ++n) {
        const Tensor& tensor = *tensors[n];
        strides[rank][n] = tensor.present() ? tensor.strides[axis] * item_size(tensor.dtype) : 0;
        merges = merges && strides[rank - 1][n] == strides[rank][n] * length;
      }
      if (merges) {
        shape[rank - 1] *= length;
        std::memcpy(strides[rank - 1], strides[rank], sizeof strides[rank]);
      } else {
        shape[rank++] = length;
      }
      size *= length;
    }
  }

  struct Axis {
    Index size = 1;
    Index strides[N] = {};
  };

  // Removes the innermost axis, for a caller that loops over it itself. The space is not empty.
  Axis take_innermost() {
    Axis axis;
    if (rank > 0) {
      axis.size = shape[--rank];
      std::memcpy(axis.strides, strides[rank], sizeof axis.strides);
      size /= axis.size;
    }
    return axis;
  }
};

// A place in a Space. `cursor[n]` is its offset in bytes into tensor n. Past the end it wraps.
template <int N>
class Cursor {
 public:
  KITCHEN_INLINE Cursor(const Space<N>& space, Index position) : space_(space) {
    for (int axis = space.rank - 1; axis >= 0 && position > 0; --axis) {
      index_[axis] = position % space.shape[axis];
      position /= space.shape[axis];
      move(axis, index_[axis]);
    }
  }

  KITCHEN_INLINE Index operator[](int n) const { return offsets_[n]; }

  KITCHEN_INLINE void advance() {
    for (int axis = space_.rank - 1; axis >= 0; --axis) {
      if (++index_[axis] < space_.shape[axis]) [[likely]] {
        return move(axis, 1);
      }
      move(axis, 1 - index_[axis]);
      index_[axis] = 0;
    }
  }

 private:
  KITCHEN_INLINE void move(int axis, Index steps) {
    for (int n = 0; n < N; ++n) {
      offsets_[n] += steps * space_.strides[axis][n];
    }
  }

  const Space<N>& space_;
  Index index_[kRank] = {};
  Index offsets_[N] = {};
};

// The rows of a tensor with storage type T. A row whose elements are not adjacent passes through
// one row of scratch. An absent tensor has null rows.
template <class T>
class Rows {
 public:
  Rows(const Tensor& tensor, Index step, Index width)
      : data_(tensor.present() ? tensor.data : nullptr),
        step_(data_ && width > 1 ? step : 1),
        width_(width),
        scratch_(width) {}
  explicit Rows(const Tensor& tensor)
      : Rows(tensor, tensor.present() ? tensor.step() : 1, tensor.present() ? tensor.width() : 0) {}

  KITCHEN_INLINE bool adjacent() const { return step_ == 1; }
  KITCHEN_INLINE T* address(Index offset) const { return reinterpret_cast<T*>(data_ + offset); }

  KITCHEN_INLINE const T* read(Index offset) { return read(offset, width_); }
  KITCHEN_INLINE const T* read(Index offset, Index count) {
    if (step_ == 1) [[likely]] {
      return address(offset);
    }
    copy(scratch_.get(), 1, address(offset), step_, count);
    return scratch_.get();
  }

  // Returns where to write a row. `commit` then puts it in its place.
  KITCHEN_INLINE T* write(Index offset) { return step_ == 1 ? address(offset) : scratch_.get(); }

  KITCHEN_INLINE void commit(Index offset) { commit(offset, width_); }
  KITCHEN_INLINE void commit(Index offset, Index count) {
    if (step_ != 1) [[unlikely]] {
      copy(address(offset), step_, scratch_.get(), 1, count);
    }
  }

 private:
  static void copy(T* target, Index target_step, const T* source, Index source_step, Index count) {
    for (Index i = 0; i < count; ++i) {
      target[i * target_step] = source[i * source_step];
    }
  }

  char* data_;
  Index step_;
  Index width_;
  Buffer<T> scratch_;
};

// Writes `count` elements of any float dtype and stride as fp32, each plus `addend`. The default
// addend changes no value, not even a zero.
inline void widen_row(float* target, const char* source, DType dtype, Index step, Index count,
                      float addend = -0.0f) {
  with_float_type(dtype, [&]<class T>() {
    const T* row = reinterpret_cast<const T*>(source);
    if (step == 1) {
      for_each_vector(count,
                      [=](auto at) KITCHEN_LAMBDA { at.store(target, at.load(row) + addend); });
    } else {
      for (Index i = 0; i < count; ++i) {
        target[i] = narrow<float>(widen(row[i * step]) + addend);
      }
    }
  });
}

// The rows of a weight of any float dtype, as fp32. One that is the same for consecutive rows of
// the input is converted once. An absent weight has the value `if_absent`.
class WeightRows {
 public:
  WeightRows(const Tensor& tensor, Index width, float addend, float if_absent)
      : tensor_(tensor), width_(width), addend_(addend), if_absent_(if_absent), row_(width) {}

  KITCHEN_INLINE const float* read(Index offset) {
    if (offset != current_) [[unlikely]] {
      convert(offset);
    }
    return row_.get();
  }

 private:
  void convert(Index offset) {
    float* row = row_.get();
    if (tensor_.present()) {
      widen_row(row, tensor_.data + offset, tensor_.dtype, tensor_.step(), width_, addend_);
    } else {
      const Vec value = if_absent_;
      for_each_vector(width_, [=](auto at) KITCHEN_LAMBDA { at.keep(row, value); });
    }
    current_ = offset;
  }

  const Tensor& tensor_;
  Index width_;
  float addend_;
  float if_absent_;
  Buffer<float> row_;
  Index current_ = -1;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
