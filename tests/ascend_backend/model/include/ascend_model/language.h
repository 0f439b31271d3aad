// What the compiler and the scalar unit give a kernel: qualifiers, element types, the block index.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define __aicore__
#define __global__
#define __gm__
#define __vector__
#define __cube__
#define GM_ADDR __gm__ uint8_t*

namespace ascend_model {
uint16_t HalfBits(float value);
uint16_t Bfloat16Bits(float value);
}  // namespace ascend_model

// The 16-bit floats can be made from a number, as a scalar operand needs, and nothing else.
class half {
 public:
  half() = default;
  half(float value) : bits_(ascend_model::HalfBits(value)) {}

 private:
  uint16_t bits_;
};

class bfloat16_t {
 public:
  bfloat16_t() = default;
  bfloat16_t(float value) : bits_(ascend_model::Bfloat16Bits(value)) {}

 private:
  uint16_t bits_;
};

namespace ascend_model {

template <typename T, typename... Choices>
constexpr bool kOneOf = (std::is_same_v<T, Choices> || ...);

// What the instructions that only move lanes about can take.
template <typename T>
constexpr bool kMovable = kOneOf<T, int16_t, uint16_t, half, bfloat16_t, int32_t, uint32_t, float>;

enum class Type : uint8_t {
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kHalf,
  kBfloat16,
  kInt32,
  kUint32,
  kFloat,
  kInt64,
  kUint64,
  kDouble,
};

template <typename T, typename First, typename... Others>
constexpr int IndexOf() {
  if constexpr (std::is_same_v<T, First>) {
    return 0;
  } else {
    static_assert(sizeof...(Others) > 0, "Atlas A2 has no such element type");
    return 1 + IndexOf<T, Others...>();
  }
}

template <typename T>
constexpr Type kTypeOf = Type(IndexOf<T, int8_t, uint8_t, int16_t, uint16_t, half, bfloat16_t,
                                      int32_t, uint32_t, float, int64_t, uint64_t, double>());

}  // namespace ascend_model

namespace AscendC {

int64_t GetBlockIdx();
int64_t GetBlockNum();
// Not [[noreturn]], since the vendor's is not.
void Trap();

template <int countValue>
int64_t ScalarGetSFFValue(uint64_t valueIn) {
  static_assert(countValue == 0 || countValue == 1, "a bit is 0 or 1");
  return __builtin_ffsll(countValue ? valueIn : ~valueIn) - 1;
}

template <int countValue>
int64_t ScalarGetCountOfValue(uint64_t valueIn) {
  static_assert(countValue == 0 || countValue == 1, "a bit is 0 or 1");
  return __builtin_popcountll(countValue ? valueIn : ~valueIn);
}

}  // namespace AscendC
