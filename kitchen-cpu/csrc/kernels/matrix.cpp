#include "kernels/matrix.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

struct Keep {
  unsigned char byte;
};

using KITCHEN_ISA::widen;

KITCHEN_INLINE float widen(Keep keep) {
  return from_bits(((keep.byte != 0) - 1u) & to_bits(-kInfinity));
}

struct Target {
  float* data;
  Index pitch, panel_pitch;

  KITCHEN_INLINE float* at(Index row, Index column) const {
    return data + row * pitch + column / Vec::kSize * panel_pitch + column % Vec::kSize;
  }
};

template <class T>
void pack_elements(const Matrix source, const Target target) {
  for (Index first = 0; first < source.columns.size; first += Vec::kSize) {
    Index offsets[Vec::kSize];
    for (Index lane = 0; lane < Vec::kSize; ++lane) {
      offsets[lane] = source.columns[smaller(first + lane, source.columns.size - 1)];
    }
    for (Index row = 0; row < source.rows.size; ++row) {
      const char* const elements = source.row(row);
      float* const vector = target.at(row, first);
      for (Index lane = 0; lane < Vec::kSize; ++lane) {
        vector[lane] = widen(*reinterpret_cast<const T*>(elements + offsets[lane]));
      }
    }
  }
}

template <class T>
void pack_along(const Matrix source, const Target target) {
  for (Index row = 0; row < source.rows.size; ++row) {
    const T* const elements = reinterpret_cast<const T*>(source.row(row));
    float* vector = target.at(row, 0);
    for_each_vector(source.columns.size, [&](auto at) KITCHEN_LAMBDA {
      keep(vector, at.load(elements));
      vector += target.panel_pitch;
    });
  }
}

template <class T>
void pack_across(const Matrix source, const Target target) {
  constexpr Index kStep = kColumnsAcross<T>;
  const Index length = source.rows.size;
  const Index width = source.columns.size;
  for (Index first = 0; first < round_up(width, Vec::kSize); first += simd::kLanes) {
    const T* columns[simd::kLanes];
    for (Index lane = 0; lane < simd::kLanes; ++lane) {
      columns[lane] = reinterpret_cast<const T*>(source.data +
                                                 source.columns[smaller(first + lane, width - 1)]);
    }
    float* const lanes = target.at(0, first);
    for (Index next = 0; next < length; next += kStep) {
      const Index row = smaller(next, length - kStep);  // The last step overlaps the one before.
      float* place = lanes + row * target.pitch;
      for_each_column(columns, row, [&](int, simd::Register x) KITCHEN_LAMBDA {
        simd::keep(place, x);
        place += target.pitch;
      });
    }
  }
}

}  // namespace

Side Side::flattened(const Tensor& tensor, const Tensor& full, int axes, Scratch& scratch) {
  Tensor shaped = full;
  shaped.dtype = tensor.dtype;
  if (tensor.present()) {
    std::memcpy(shaped.strides, tensor.strides, sizeof shaped.strides);
  }
  const Space<1> space(Axes::all(shaped, axes), {&shaped});
  if (space.rank <= 1 || space.size == 0) {
    return {space.size, space.rank == 1 ? space.strides[0][0] : 0};
  }
  Index* const table = scratch.take<Index>(space.size);
  Cursor<1> cursor(space, 0);
  for (Index index = 0; index < space.size; ++index, cursor.advance()) {
    table[index] = cursor[0];
  }
  return listed(space.size, table);
}

void pack(const Matrix& source, float* data, Index pitch, Index panel_pitch) {
  const Target target{data, pitch, panel_pitch};
  if (source.dtype == DType::kBool) {
    return pack_elements<Keep>(source, target);
  }
  with_float_type(source.dtype, [&]<class T>() {
    if (source.columns.adjacent(source.dtype)) {
      pack_along<T>(source, target);
    } else if (source.rows.adjacent(source.dtype) && source.rows.size >= kColumnsAcross<T>) {
      pack_across<T>(source, target);
    } else {
      pack_elements<T>(source, target);
    }
  });
}

void store_row(const Matrix& target, Index index, const float* values, float factor) {
  with_float_type(target.dtype, [&]<class T>() {
    T* const row = reinterpret_cast<T*>(target.row(index));
    const Index step = target.columns.stride / Index{sizeof(T)};
    if (step == 1) {
      for_each_vector(target.columns.size, [=](auto at) KITCHEN_LAMBDA {
        at.store(row, at.load(values) * factor + 0.0f);
      });
      return;
    }
    for (Index column = 0; column < target.columns.size; ++column) {
      row[column * step] = narrow<T>(values[column] * factor + 0.0f);
    }
  });
}

void clear_row(const Matrix& target, Index index) {
  const Index size = item_size(target.dtype);
  const bool adjacent = target.columns.adjacent(target.dtype);
  const Index run = adjacent ? target.columns.size : 1;
  for (Index column = 0; column < target.columns.size; column += run) {
    std::memset(target.row(index) + target.columns[column], 0, run * size);
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
