// Matrices of any dtype and layout, and their copies into the dense fp32 blocks that products use.
#pragma once

#include "kernels/rows.h"
#include "runtime/memory.h"

namespace kitchen::cpu::KITCHEN_ISA {

// One side of a matrix. Its entries lie a stride apart, or where a table says. Both count bytes.
struct Side {
  Index size = 1;
  Index stride = 0;
  const Index* table = nullptr;

  KITCHEN_INLINE Index operator[](Index index) const {
    return table ? table[index] : index * stride;
  }

  KITCHEN_INLINE bool adjacent(DType dtype) const { return !table && stride == item_size(dtype); }

  static Side listed(Index size, const Index* table) { return {size, 0, table}; }

  // One axis of `tensor`, which may be broadcast to `size`.
  static Side of(const Tensor& tensor, int axis, Index size) {
    return {size, tensor.present() ? tensor.strides[axis] * item_size(tensor.dtype) : 0};
  }
  static Side of(const Tensor& tensor, int axis) { return of(tensor, axis, tensor.shape[axis]); }

  // The first `axes` axes of `tensor`, broadcast to those of `full`, as one in row-major order.
  static Side flattened(const Tensor& tensor, const Tensor& full, int axes, Scratch& scratch);
};

struct Matrix {
  char* data = nullptr;
  DType dtype = DType::kAbsent;
  Side rows, columns;

  static Matrix of(const float* data, Index rows, Index columns, Index pitch) {
    constexpr Index kBytes = sizeof(float);
    char* const bytes = reinterpret_cast<char*>(const_cast<float*>(data));
    return {bytes, DType::kFloat32, {rows, pitch * kBytes}, {columns, kBytes}};
  }

  // The rows of a tensor, whatever the number of its leading axes.
  static Matrix of(const Tensor& tensor, Scratch& scratch) {
    return {tensor.data, tensor.dtype, Side::flattened(tensor, tensor, kLastAxis, scratch),
            Side::of(tensor, kLastAxis)};
  }

  // A vector, repeated for any number of rows.
  static Matrix repeated(const Tensor& vector, Index rows, Index columns) {
    return {vector.present() ? vector.data : nullptr,
            vector.dtype,
            {rows, 0},
            Side::of(vector, kLastAxis, columns)};
  }

  KITCHEN_INLINE bool present() const { return dtype != DType::kAbsent; }
  KITCHEN_INLINE char* row(Index index) const { return data + rows[index]; }
  KITCHEN_INLINE Matrix transposed() const { return {data, dtype, columns, rows}; }

  KITCHEN_INLINE Matrix moved(Index bytes) const {
    return {data ? data + bytes : nullptr, dtype, rows, columns};
  }

  KITCHEN_INLINE Matrix with_rows(Index first, Index count) const {
    Matrix part = rows.table ? *this : moved(first * rows.stride);
    part.rows = {count, rows.stride, rows.table ? rows.table + first : nullptr};
    return part;
  }

  KITCHEN_INLINE Matrix with_columns(Index first, Index count) const {
    return transposed().with_rows(first, count).transposed();
  }
};

// The distance between rows of `width` floats. The extra cache line spreads them over all sets.
constexpr Index pitch_for(Index width) {
  return (width + Vec::kSize - 1) / Vec::kSize * Vec::kSize + 16;
}

// Copies a matrix as fp32, with each row filled up to whole vectors by values that mean nothing.
// Rows lie `pitch` apart, and the vectors of a row `panel_pitch`. A bool is an additive mask: true
// gives 0 and false minus infinity.
void pack(const Matrix& source, float* target, Index pitch, Index panel_pitch = Vec::kSize);

// Copies a matrix into panels one vector wide, which lie `panel_size(rows)` apart.
constexpr Index panel_size(Index rows) { return rows * Vec::kSize + 16; }

inline void pack_panels(const Matrix& source, float* target, Index rows) {
  pack(source, target, Vec::kSize, panel_size(rows));
}

// Stores `values[i] * factor + 0` as row `index` of a matrix whose columns have no table.
void store_row(const Matrix& target, Index index, const float* values, float factor = 1.0f);

void clear_row(const Matrix& target, Index index);

// Asks for the cache lines of a matrix a few at a time, so that they arrive while others are used.
class Prefetcher {
 public:
  Prefetcher() = default;

  // It has asked for all lines after `steps` steps.
  Prefetcher(const Matrix& matrix, Index steps) {
    const bool along = matrix.columns.adjacent(matrix.dtype);
    if (along || matrix.rows.adjacent(matrix.dtype)) {
      matrix_ = along ? matrix : matrix.transposed();
      bytes_ = matrix_.columns.size * matrix_.columns.stride;
      runs_ = bytes_ ? matrix_.rows.size : 0;
      const bool aligned = (reinterpret_cast<std::uintptr_t>(matrix_.data) | bytes_) % kLine == 0;
      const Index lines = divide_up(bytes_, kLine) + !aligned;
      rate_ = divide_up(runs_ * lines, larger(steps, 1));
    }
  }

  KITCHEN_INLINE void step() {
    if (rate_ > 0) {
      fetch();
    }
  }

 private:
  static constexpr Index kLine = 64;

  KITCHEN_INLINE void fetch() {
    std::uintptr_t next = next_, end = end_;
    for (Index left = rate_; left > 0; --left, next += kLine) {
      if (next >= end) {
        if (run_ == runs_) {
          rate_ = 0;
          return;
        }
        next = reinterpret_cast<std::uintptr_t>(matrix_.row(run_++));
        end = next + bytes_;
        next -= next % kLine;
      }
      simd::prefetch(reinterpret_cast<const void*>(next));
    }
    next_ = next;
    end_ = end;
  }

  Matrix matrix_;
  Index bytes_ = 0, runs_ = 0, run_ = 0, rate_ = 0;
  std::uintptr_t next_ = 0, end_ = 0;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
