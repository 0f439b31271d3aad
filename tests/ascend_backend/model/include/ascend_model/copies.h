// Copies into, out of and within the unified buffer. Every stride here is a gap between bursts:
// in bytes on the global side, and in 32-byte blocks on the local side.
#pragma once

#include "tensors.h"

namespace AscendC {

// The constructors have the vendor's narrow types, so that narrowing in braces is an error.
struct DataCopyParams {
  DataCopyParams() {}
  DataCopyParams(uint16_t bursts, uint16_t blocks, uint16_t source_gap, uint16_t target_gap)
      : blockCount(bursts), blockLen(blocks), srcStride(source_gap), dstStride(target_gap) {}

  uint16_t blockCount = 1;
  uint16_t blockLen = 0;
  uint16_t srcStride = 0;
  uint16_t dstStride = 0;
};

struct DataCopyExtParams {
  DataCopyExtParams() {}
  DataCopyExtParams(uint16_t bursts, uint32_t bytes, uint32_t source_gap, uint32_t target_gap,
                    uint32_t reserved)
      : blockCount(bursts),
        blockLen(bytes),
        srcStride(source_gap),
        dstStride(target_gap),
        rsv(reserved) {}

  uint16_t blockCount = 1;
  uint32_t blockLen = 0;
  uint32_t srcStride = 0;
  uint32_t dstStride = 0;
  uint32_t rsv = 0;
};

template <typename T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() {}
  DataCopyPadExtParams(bool filled, uint8_t left, uint8_t right, T value)
      : isPad(filled), leftPadding(left), rightPadding(right), paddingValue(value) {}

  bool isPad = false;
  uint8_t leftPadding = 0;
  uint8_t rightPadding = 0;
  T paddingValue{};
};

}  // namespace AscendC

namespace ascend_model {

struct Padding {
  int left;
  int right;
  const void* value;  // Null if the padding is left undefined.
};

void CopyIn(const Local& to, const Global& from, Type type, const AscendC::DataCopyExtParams& shape,
            const Padding& padding);
void CopyOut(const Global& to, const Local& from, Type type,
             const AscendC::DataCopyExtParams& shape);
void CopyWithin(const Local& to, const Local& from, const AscendC::DataCopyParams& shape);
void CopyWithin(const Local& to, const Local& from, Type type, int64_t count);

}  // namespace ascend_model

namespace AscendC {

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                 const DataCopyExtParams& dataCopyParams,
                 const DataCopyPadExtParams<T>& padParams) {
  const void* value = padParams.isPad ? &padParams.paddingValue : nullptr;
  ascend_model::CopyIn(PlaceOf(dst), PlaceOf(src), ascend_model::kTypeOf<T>, dataCopyParams,
                       {padParams.leftPadding, padParams.rightPadding, value});
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                 const DataCopyExtParams& dataCopyParams) {
  ascend_model::CopyOut(PlaceOf(dst), PlaceOf(src), ascend_model::kTypeOf<T>, dataCopyParams);
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src,
              const DataCopyParams& repeatParams) {
  ascend_model::CopyWithin(PlaceOf(dst), PlaceOf(src), repeatParams);
}

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t count) {
  ascend_model::CopyWithin(PlaceOf(dst), PlaceOf(src), ascend_model::kTypeOf<T>, count);
}

}  // namespace AscendC
