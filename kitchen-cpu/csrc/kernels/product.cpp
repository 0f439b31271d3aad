// linear, gemm and det_gemm: their tensors as the matrices of multiply.h.
#include "kernels/kernels.h"
#include "kernels/multiply.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

constexpr int kRowAxis = kLastAxis - 1;

void multiply_batch(const Tensor& a, const Tensor& b, const Tensor& c, const Tensor& out,
                    float alpha, float beta, const SumOrder& order, Scratch& scratch) {
  // If all entries share b, they are just more rows, and b is packed once for many.
  const bool shares =
      Axes::where(b, [&](int axis) { return b.strides[axis] != 0; }, kRowAxis).count == 0;
  const auto entries = [&](const Tensor& tensor) {
    return shares ? Side{} : Side::flattened(tensor, out, kRowAxis, scratch);
  };
  const auto matrix = [&](const Tensor& tensor, Index columns) {
    const Side rows = shares ? Side::flattened(tensor, out, kLastAxis, scratch)
                             : Side::of(tensor, kRowAxis, out.shape[kRowAxis]);
    return Matrix{tensor.present() ? tensor.data : nullptr, tensor.dtype, rows,
                  Side::of(tensor, kLastAxis, columns)};
  };
  const Matrix right{b.data, b.dtype, Side::of(b, kRowAxis), Side::of(b, kLastAxis)};
  multiply(
      {matrix(a, a.width()), right, matrix(c, out.width()), matrix(out, out.width()), alpha, beta},
      order, {entries(a), entries(b), entries(c), entries(out)});
}

}  // namespace

// x @ weight.T + bias
KITCHEN_KERNEL(linear) {
  const auto& [x, weight, bias, out] = first<4>(call.tensors);
  Scratch scratch;
  const Matrix result = Matrix::of(out, scratch);
  multiply({Matrix::of(x, scratch), Matrix::of(weight, scratch).transposed(),
            Matrix::repeated(bias, result.rows.size, out.width()), result},
           SumOrder::in_parts(x.width(), static_cast<int>(call.scalars[0]), scratch));
}

// grad.T @ x, over all leading axes
KITCHEN_KERNEL(linear_weight_backward) {
  const auto& [grad, x, out] = first<3>(call.tensors);
  Scratch scratch;
  const Matrix rows = Matrix::of(x, scratch);
  multiply({Matrix::of(grad, scratch).transposed(), rows, {}, Matrix::of(out, scratch)},
           SumOrder::in_parts(rows.rows.size, kParts, scratch));
}

// alpha * a @ b + beta * c
KITCHEN_KERNEL(gemm) {
  const auto& [a, b, c, out] = first<4>(call.tensors);
  const auto& [alpha, beta] = first<2>(call.scalars);
  Scratch scratch;
  multiply_batch(a, b, beta == 0 ? kAbsent : c, out, static_cast<float>(alpha),
                 static_cast<float>(beta), SumOrder::in_parts(a.width(), kParts, scratch), scratch);
}

KITCHEN_KERNEL(det_gemm) {
  const auto& [a, b, out] = first<3>(call.tensors);
  Scratch scratch;
  multiply_batch(a, b, kAbsent, out, 1.0f, 1.0f, SumOrder::halving(a.width(), scratch), scratch);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
