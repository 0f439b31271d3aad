// z[m, n] = x[m, k] y on a cube core, 32 of k at a time. y is [k, n] if `kTransposed`, else [n, k].
#pragma once

#include "bench.h"

template <typename T, typename Out, bool kTransposed>
__aicore__ inline void CubeProduct(const Arguments& given) {
  constexpr uint16_t kDepth = 32;
  constexpr uint16_t kLine = 32 / sizeof(T);
  constexpr uint16_t kFractal = 16 * kLine;
  const uint16_t m = given.m;
  const uint16_t n = given.n;
  const uint16_t k = given.k;
  const uint16_t bands = (m + 15) / 16;
  const uint16_t panels = (n + 15) / 16;
  const uint16_t rows = bands * 16;
  const uint16_t columns = panels * 16;

  TPipe pipe;
  TQue<TPosition::A1, 1> left_staged;
  TQue<TPosition::B1, 1> right_staged;
  TQue<TPosition::A2, 1> left_loaded;
  TQue<TPosition::B2, 1> right_loaded;
  TQue<TPosition::CO1, 1> products;
  pipe.InitBuffer(left_staged, 2, rows * kDepth * sizeof(T));
  pipe.InitBuffer(right_staged, 2, columns * kDepth * sizeof(T));
  pipe.InitBuffer(left_loaded, 2, rows * kDepth * sizeof(T));
  pipe.InitBuffer(right_loaded, 2, columns * kDepth * sizeof(T));
  pipe.InitBuffer(products, 1, rows * columns * sizeof(float));
  SetHF32Mode(false);

  LocalTensor<float> sum = products.AllocTensor<float>();
  for (uint16_t start = 0; start < k; start += kDepth) {
    const uint16_t depth = k - start < kDepth ? k - start : kDepth;
    const uint8_t lines = (depth + kLine - 1) / kLine;
    LocalTensor<T> left = left_staged.AllocTensor<T>();
    LocalTensor<T> right = right_staged.AllocTensor<T>();
    DataCopy(left, InGlobal<T>(given.x)[start], Nd2NzParams{1, m, depth, 0, k, rows, 1, 0});
    if (kTransposed) {
      DataCopy(right, InGlobal<T>(given.y)[start * n],
               Nd2NzParams{1, depth, n, 0, n, kDepth, 1, 0});
    } else {
      DataCopy(right, InGlobal<T>(given.y)[start], Nd2NzParams{1, n, depth, 0, k, columns, 1, 0});
    }
    left_staged.EnQue(left);
    right_staged.EnQue(right);

    left = left_staged.DeQue<T>();
    right = right_staged.DeQue<T>();
    LocalTensor<T> a = left_loaded.AllocTensor<T>();
    LocalTensor<T> b = right_loaded.AllocTensor<T>();
    for (uint16_t band = 0; band < bands; ++band) {
      LoadData(a[band * lines * kFractal], left,
               LoadData2DParams{band, lines, bands, 0, 0, false, 0});
    }
    for (uint16_t line = 0; line < lines; ++line) {
      LoadData2DParams load;
      load.startIndex = kTransposed ? line : line * panels;
      load.repeatTimes = panels;
      load.srcStride = kTransposed ? kDepth / 16 : 1;
      load.ifTranspose = kTransposed;
      LoadData(b[line * panels * kFractal], right, load);
    }
    left_staged.FreeTensor(left);
    right_staged.FreeTensor(right);
    left_loaded.EnQue(a);
    right_loaded.EnQue(b);

    a = left_loaded.DeQue<T>();
    b = right_loaded.DeQue<T>();
    // One row would make a GEMV, which does not read fractals.
    const uint16_t height = m == 1 && !given.bug ? 16 : m;
    Mmad(sum, a, b, MmadParams{height, n, depth, 0, false, start == 0});
    PipeBarrier<PIPE_M>();
    left_loaded.FreeTensor(a);
    right_loaded.FreeTensor(b);
  }
  products.EnQue(sum);
  sum = products.DeQue<float>();
  FixpipeParamsV220 out{n, m, rows, n, false};
  out.quantPre = sizeof(Out) == 2 ? QuantMode_t::F322BF16 : QuantMode_t::NoQuant;
  Fixpipe(InGlobal<Out>(given.z), sum, out);
  products.FreeTensor(sum);
}
