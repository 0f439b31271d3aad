// The parts of a matrix product, on the cube unit. `join_parts` of sums.h finishes it.
//
// K is cut into parts as in sum_order.h, and a part into steps of 256 bytes from its start. Each
// step is one instruction that adds to the fp32 accumulator. So the order depends on K alone, and
// not on the rows, the columns, the layout or the number of cores.
#pragma once

#include "matrix.h"
#include "sum_order.h"

namespace kitchen::npu {

// A side of a tile of the result. Two of each operand's tiles fill its 64 KiB, and two of the
// result's the accumulator's 128 KiB, so that every stage is double-buffered.
constexpr int kSide = 128;
constexpr int kStepBytes = 256;
// The cube unit works on fractals, of 16 lines with 32 bytes each.
constexpr int kLines = 16;
constexpr int kLineBytes = 32;

// a is (..., rows, k) and b is (..., columns, k), of one dtype. Their elements are adjacent along
// k, or in 16 bits along the other axis.
struct Product {
  Tensor a, b;
  Tensor sums;  // (part, entry, row, column)
  Index entries, parts;
};

// One operand's way from global memory through L1 to the cube unit. `Bits` has its elements' size.
template <class Bits, ac::TPosition Near, ac::TPosition Nearest>
class Feed {
  static constexpr int kAcross = kLineBytes / sizeof(Bits), kFractal = kLines * kAcross;
  static constexpr Index kLongestStride = 65535;

  ac::TQue<Near, 1> near_;
  ac::TQue<Nearest, 1> nearest_;

  // Lays `lines` out as fractals, one column of them after another.
  KITCHEN_INLINE ac::LocalTensor<Bits> fetch(const Matrix& from, int lines, int length) {
    const ac::LocalTensor<Bits> buffer = near_.template AllocTensor<Bits>();
    const bool at_once = length <= from.row_stride && from.row_stride <= kLongestStride;
    ac::Nd2NzParams layout;
    layout.ndNum = 1;
    layout.nValue = at_once ? lines : 1;
    layout.dValue = length;
    layout.srcNdMatrixStride = 0;
    layout.srcDValue = at_once ? from.row_stride : length;
    layout.dstNzC0Stride = round_up(lines, kLines);
    layout.dstNzNStride = 1;
    layout.dstNzMatrixStride = 1;
    for (int line = 0; line < (at_once ? 1 : lines); ++line) {
      ac::DataCopy(buffer[line * kAcross], from.at(line, 0).template global<Bits>(), layout);
    }
    near_.EnQue(buffer);
    return near_.template DeQue<Bits>();
  }

 public:
  KITCHEN_INLINE explicit Feed(ac::TPipe& pipe) {
    pipe.InitBuffer(near_, 4, kSide * kStepBytes);
    pipe.InitBuffer(nearest_, 2, kSide * kStepBytes);
  }

  // The unit wants a's fractals with k innermost, and b's with k outermost.
  KITCHEN_INLINE ac::LocalTensor<Bits> take(const Matrix& from, int count, int depth,
                                            bool along_k) {
    const int lines = along_k ? count : depth, length = along_k ? depth : count;
    ac::LocalTensor<Bits> fetched = fetch(along_k ? from : from.transposed(), lines, length);
    const ac::LocalTensor<Bits> buffer = nearest_.template AllocTensor<Bits>();
    const int down = divide_up(lines, kLines), across = divide_up(length, kAcross);
    const bool reorders = along_k == (Nearest == ac::TPosition::A2);
    ac::LoadData2DParams walk;
    walk.repeatTimes = reorders ? across : down * across;
    walk.srcStride = reorders ? down : 1;
    walk.ifTranspose = !along_k;
    for (int row = 0; row < (reorders ? down : 1); ++row) {
      ac::LoadData(buffer[row * across * kFractal], fetched[row * kFractal], walk);
    }
    near_.FreeTensor(fetched);
    nearest_.EnQue(buffer);
    return nearest_.template DeQue<Bits>();
  }

  KITCHEN_INLINE void release(ac::LocalTensor<Bits>& buffer) { nearest_.FreeTensor(buffer); }
};

KITCHEN_INLINE bool is_along_k(const Tensor& operand) {
  return operand.step() == 1 || operand.width() == 1;
}

template <class T, class Bits>
KITCHEN_INLINE void multiply_parts_of(const Product& call) {
  ac::TPipe pipe;
  Feed<Bits, ac::TPosition::A1, ac::TPosition::A2> left(pipe);
  Feed<Bits, ac::TPosition::B1, ac::TPosition::B2> right(pipe);
  ac::TQue<ac::TPosition::CO1, 1> results;
  pipe.InitBuffer(results, 2, kSide * kSide * sizeof(float));
  const Index height = call.a.shape[kRank - 2], width = call.b.shape[kRank - 2];
  const Index down = divide_up(height, kSide), across = divide_up(width, kSide);
  for (Index task : own_tasks(call.parts * call.entries * down * across)) {
    const Piece columns = piece_of(width, kSide, take_digit(task, across));
    const Piece rows = piece_of(height, kSide, take_digit(task, down));
    const Index entry = task % call.entries, part = task / call.entries;
    const Pieces steps = leaves_of(call.a.width(), part, call.parts, kStepBytes / sizeof(T));
    if (steps.first == steps.limit) {
      continue;
    }
    const Matrix a = Matrix::of(call.a, entry * height + rows.first);
    const Matrix b = Matrix::of(call.b, entry * width + columns.first);
    ac::LocalTensor<float> sums = results.AllocTensor<float>();
    // One row alone would be read in another layout. The second is never stored.
    ac::MmadParams extent;
    extent.m = larger(rows.count, 2);
    extent.n = columns.count;
    for (const Piece step : steps) {
      auto of_a = left.take(a.at(0, step.first), rows.count, step.count, is_along_k(call.a));
      auto of_b = right.take(b.at(0, step.first), columns.count, step.count, is_along_k(call.b));
      extent.k = step.count;
      extent.cmatrixInitVal = step.first == steps.first;
      ac::Mmad(sums, of_a.template ReinterpretCast<T>(), of_b.template ReinterpretCast<T>(),
               extent);
      ac::PipeBarrier<PIPE_M>();
      left.release(of_a);
      right.release(of_b);
    }
    results.EnQue(sums);
    sums = results.DeQue<float>();
    const Matrix out = Matrix::of(call.sums, task * height + rows.first).at(0, columns.first);
    ac::FixpipeParamsV220 layout;
    layout.nSize = columns.count;
    layout.mSize = rows.count;
    layout.srcStride = round_up(rows.count, kLines);
    layout.dstStride = larger<Index>(out.row_stride, columns.count);
    layout.ndNum = 1;
    ac::Fixpipe(out.global<float>(), sums, layout);
    results.FreeTensor(sums);
  }
}

// Only fp16 can be transposed on its way in, so bf16 travels as that.
KITCHEN_INLINE void multiply_parts(const Product& call) {
  if (call.a.dtype == DType::kFloat16) {
    multiply_parts_of<half, half>(call);
  } else if (call.a.dtype == DType::kBFloat16) {
    multiply_parts_of<bfloat16_t, half>(call);
  } else {
    multiply_parts_of<float, float>(call);
  }
}

}  // namespace kitchen::npu
