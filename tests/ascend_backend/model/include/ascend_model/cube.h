// The cube core's path: global memory to L1, on to L0A and L0B, a product in L0C, and back out.
#pragma once

#include "tensors.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace AscendC {

// Source strides and dstNzMatrixStride count elements; the other two count 32-byte blocks.
struct Nd2NzParams {
  Nd2NzParams() {}
  Nd2NzParams(uint16_t matrices, uint16_t rows, uint16_t columns, uint16_t source_matrix,
              uint16_t source_row, uint16_t target_column, uint16_t target_row,
              uint16_t target_matrix)
      : ndNum(matrices),
        nValue(rows),
        dValue(columns),
        srcNdMatrixStride(source_matrix),
        srcDValue(source_row),
        dstNzC0Stride(target_column),
        dstNzNStride(target_row),
        dstNzMatrixStride(target_matrix) {}

  uint16_t ndNum = 0;
  uint16_t nValue = 0;
  uint16_t dValue = 0;
  uint16_t srcNdMatrixStride = 0;
  uint16_t srcDValue = 0;
  uint16_t dstNzC0Stride = 0;
  uint16_t dstNzNStride = 0;
  uint16_t dstNzMatrixStride = 0;
};

// All in fractals of 512 bytes. The source has a stride from start to start, the target a gap.
struct LoadData2DParams {
  LoadData2DParams() {}
  LoadData2DParams(uint16_t start, uint8_t fractals, uint16_t source_stride, uint8_t reserved_id,
                   uint16_t target_gap, bool transposed, uint8_t reserved_mode)
      : startIndex(start),
        repeatTimes(fractals),
        srcStride(source_stride),
        sid(reserved_id),
        dstGap(target_gap),
        ifTranspose(transposed),
        addrMode(reserved_mode) {}

  uint16_t startIndex = 0;
  uint8_t repeatTimes = 0;
  uint16_t srcStride = 0;
  uint8_t sid = 0;
  uint16_t dstGap = 0;
  bool ifTranspose = false;
  uint8_t addrMode = 0;
};

struct MmadParams {
  MmadParams() {}
  MmadParams(uint16_t rows, uint16_t columns, uint16_t depth, uint8_t unit_flag, bool from_bias,
             bool from_zero)
      : m(rows),
        n(columns),
        k(depth),
        unitFlag(unit_flag),
        cmatrixSource(from_bias),
        cmatrixInitVal(from_zero) {}

  uint16_t m = 0;
  uint16_t n = 0;
  uint16_t k = 0;
  uint8_t unitFlag = 0;
  bool cmatrixSource = false;
  bool cmatrixInitVal = true;
};

// srcStride counts rows of 16 floats, srcNdStride counts KiB, and the target's strides elements.
struct FixpipeParamsV220 {
  FixpipeParamsV220() {}
  FixpipeParamsV220(uint16_t columns, uint16_t rows, uint16_t source_stride, uint32_t target_stride,
                    bool rectified)
      : nSize(columns),
        mSize(rows),
        srcStride(source_stride),
        dstStride(target_stride),
        reluEn(rectified) {}

  uint16_t nSize = 0;
  uint16_t mSize = 0;
  uint16_t srcStride = 0;
  uint32_t dstStride = 0;
  bool reluEn = false;
  QuantMode_t quantPre = QuantMode_t::NoQuant;
  uint16_t ndNum = 1;
  uint16_t srcNdStride = 0;
  uint16_t dstNdStride = 0;
};

enum class CO2Layout : uint8_t { ROW_MAJOR = 1 };

struct FixpipeConfig {
  CO2Layout format;
};

inline constexpr FixpipeConfig CFG_ROW_MAJOR = {CO2Layout::ROW_MAJOR};

}  // namespace AscendC

namespace ascend_model {

void CopyToFractals(const Local& to, const Global& from, Type type,
                    const AscendC::Nd2NzParams& shape);
void LoadFractals(const Local& to, const Local& from, Type type,
                  const AscendC::LoadData2DParams& shape);
void Multiply(const Local& product, const Local& left, const Local& right, Type type,
              const AscendC::MmadParams& shape);
void CopyFromFractals(const Global& to, const Local& from, Type type,
                      const AscendC::FixpipeParamsV220& shape);

}  // namespace ascend_model

namespace AscendC {

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
              const Nd2NzParams& intriParams) {
  static_assert(sizeof(T) <= 4, "Atlas A2 makes no fractals of 64-bit types");
  ascend_model::CopyToFractals(PlaceOf(dst), PlaceOf(src), ascend_model::kTypeOf<T>, intriParams);
}

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const LoadData2DParams& loadDataParams) {
  static_assert(sizeof(T) <= 4, "Atlas A2 loads no fractals of 64-bit types");
  ascend_model::LoadFractals(PlaceOf(dst), PlaceOf(src), ascend_model::kTypeOf<T>, loadDataParams);
}

template <typename T, typename U, typename S>
void Mmad(const LocalTensor<T>& dst, const LocalTensor<U>& fm, const LocalTensor<S>& filter,
          const MmadParams& mmadParams) {
  using namespace ascend_model;
  static_assert(kOneOf<T, float> && kOneOf<U, half, bfloat16_t, float> && kOneOf<S, U>,
                "Mmad takes two matrices of half, bfloat16_t or float, and gives float");
  Multiply(PlaceOf(dst), PlaceOf(fm), PlaceOf(filter), kTypeOf<U>, mmadParams);
}

template <typename T, typename U, const FixpipeConfig& config = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src,
             const FixpipeParamsV220& intriParams) {
  using namespace ascend_model;
  static_assert(kOneOf<U, float> && kOneOf<T, half, bfloat16_t, float>,
                "Fixpipe takes float, and gives half, bfloat16_t or float");
  CopyFromFractals(PlaceOf(dst), PlaceOf(src), kTypeOf<T>, intriParams);
}

// Only `false` is modelled: products of whole fp32 numbers.
void SetHF32Mode(bool hf32Mode);

}  // namespace AscendC
