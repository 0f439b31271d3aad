// What the model's own tests run their few instructions in.
#pragma once

#include "kernel_operator.h"

using namespace AscendC;

struct Arguments {
  GM_ADDR x;
  GM_ADDR y;
  GM_ADDR z;
  int64_t bug;  // Whether to make the mistake that the kernel has in store.
  int64_t m;
  int64_t n;
  int64_t k;
};

constexpr uint32_t kBytes = 8192;

template <typename T>
__aicore__ inline GlobalTensor<T> InGlobal(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

template <typename T>
__aicore__ inline LocalTensor<T> As(const LocalTensor<float>& tensor) {
  return tensor.ReinterpretCast<T>();
}

template <HardEvent event>
__aicore__ inline void SetAndWait() {
  const event_t id = static_cast<event_t>(GetTPipePtr()->FetchEventID(event));
  SetFlag<event>(id);
  WaitFlag<event>(id);
}

// Copies x and y in when it is made, and z out when it goes.
struct VectorBench {
  __aicore__ explicit VectorBench(const Arguments& given) : result(InGlobal<float>(given.z)) {
    pipe.InitBuffer(inputs, 2, kBytes);
    pipe.InitBuffer(outputs, 1, kBytes);
    x = Load(given.x);
    y = Load(given.y);
    z = outputs.AllocTensor<float>();
  }

  __aicore__ ~VectorBench() {
    inputs.FreeTensor(x);
    inputs.FreeTensor(y);
    outputs.EnQue(z);
    z = outputs.DeQue<float>();
    DataCopyPad(result, z, {1, kBytes, 0, 0, 0});
    outputs.FreeTensor(z);
  }

  __aicore__ LocalTensor<float> Load(GM_ADDR address) {
    const LocalTensor<float> tensor = inputs.AllocTensor<float>();
    DataCopyPad(tensor, InGlobal<float>(address), {1, kBytes, 0, 0, 0}, {});
    inputs.EnQue(tensor);
    return inputs.DeQue<float>();
  }

  TPipe pipe;
  TQue<TPosition::VECIN, 1> inputs;
  TQue<TPosition::VECOUT, 1> outputs;
  GlobalTensor<float> result;
  LocalTensor<float> x;
  LocalTensor<float> y;
  LocalTensor<float> z;
};

template <TPosition position, typename T = float>
__aicore__ inline LocalTensor<T> Scratch(TPipe& pipe, uint32_t bytes) {
  TBuf<position> buffer;
  pipe.InitBuffer(buffer, bytes);
  return buffer.template Get<T>();
}

// A buffer in each memory of a cube core, with no queues to order their use.
struct CubeBench {
  TPipe pipe;
  LocalTensor<half> staged = Scratch<TPosition::A1, half>(pipe, kBytes);
  LocalTensor<half> a = Scratch<TPosition::A2, half>(pipe, kBytes);
  LocalTensor<half> b = Scratch<TPosition::B2, half>(pipe, kBytes);
  LocalTensor<float> c = Scratch<TPosition::CO1>(pipe, 2 * kBytes);
};
