// Views of local and global memory, and the scalar unit's access to them.
#pragma once

#include "language.h"

namespace ascend_model {

// A place in a buffer that InitBuffer made. Buffers are numbered from 1, and no number is reused.
struct Local {
  int64_t buffer = 0;
  int64_t offset = 0;
  int64_t end = 0;
};

struct Global {
  uint8_t* address = nullptr;
  // What is left of the size given to SetGlobalBuffer. Without one, only ASan knows the bounds.
  int64_t bytes_left = INT64_MAX;
};

void ReadScalar(const Local& from, void* value, int size);
void WriteScalar(const Local& to, const void* value, int size);
void ReadScalar(const Global& from, void* value, int size);

}  // namespace ascend_model

namespace AscendC {

enum class TPosition : uint8_t { GM, A1, A2, B1, B2, CO1, CO2, VECIN, VECOUT, VECCALC };

template <typename T>
class LocalTensor {
 public:
  LocalTensor() = default;
  explicit LocalTensor(const ascend_model::Local& place) : place_(place) {}

  LocalTensor operator[](uint32_t offset) const {
    LocalTensor moved = *this;
    moved.place_.offset += int64_t{offset} * int64_t{sizeof(T)};
    return moved;
  }

  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return LocalTensor<U>(place_);
  }

  T GetValue(uint32_t index) const {
    T value;
    ascend_model::ReadScalar((*this)[index].place_, &value, sizeof(T));
    return value;
  }

  template <typename U>
  void SetValue(uint32_t index, U value) const {
    const T converted = static_cast<T>(value);
    ascend_model::WriteScalar((*this)[index].place_, &converted, sizeof(T));
  }

  friend const ascend_model::Local& PlaceOf(const LocalTensor& tensor) { return tensor.place_; }

 private:
  ascend_model::Local place_;
};

template <typename T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(__gm__ T* buffer) { place_ = {reinterpret_cast<uint8_t*>(buffer)}; }

  void SetGlobalBuffer(__gm__ T* buffer, uint64_t bufferSize) {
    place_ = {reinterpret_cast<uint8_t*>(buffer), static_cast<int64_t>(bufferSize * sizeof(T))};
  }

  GlobalTensor operator[](uint64_t offset) const {
    const uint64_t bytes = offset * sizeof(T);
    GlobalTensor moved = *this;
    if (place_.address != nullptr) {
      moved.place_.address = reinterpret_cast<uint8_t*>(uintptr_t(place_.address) + bytes);
    }
    if (place_.bytes_left != INT64_MAX) {
      const bool inside = place_.bytes_left >= 0 && bytes <= uint64_t(place_.bytes_left);
      moved.place_.bytes_left = inside ? place_.bytes_left - int64_t(bytes) : 0;
    }
    return moved;
  }

  T GetValue(uint64_t offset) const {
    T value;
    ascend_model::ReadScalar((*this)[offset].place_, &value, sizeof(T));
    return value;
  }

  friend const ascend_model::Global& PlaceOf(const GlobalTensor& tensor) { return tensor.place_; }

 private:
  ascend_model::Global place_;
};

}  // namespace AscendC
