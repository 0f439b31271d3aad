// The matrix product behind linear, gemm, det_gemm and linear_logp.
#pragma once

#include "kernels/matrix.h"
#include "kernels/sum_order.h"

namespace kitchen::cpu::KITCHEN_ISA {

// out = fma(a @ b + 0, alpha, beta * c), or (a @ b + 0) * alpha without c. The columns of `out` are
// adjacent. An order that continues a sum finds it in `out`.
struct Product {
  Matrix a, b, c, out;
  float alpha = 1.0f;
  float beta = 1.0f;

  // Makes some of the result from their sums. `spare` has room for as many floats, in vectors.
  void finish(const SumOrder& order, Index row, Index first, Index count, const float* sums,
              float* spare) const;
};

// Where each product of a batch lies.
struct Batch {
  Side a, b, c, out;

  Product entry(const Product& first, Index index) const {
    return {first.a.moved(a[index]),
            first.b.moved(b[index]),
            first.c.moved(c[index]),
            first.out.moved(out[index]),
            first.alpha,
            first.beta};
  }
};

void multiply(const Product& product, const SumOrder& order, const Batch& batch = {});

// With so few rows, memory is the limit, and b is used straight from where it lies.
bool has_few_rows(const Product& product, const SumOrder& order);
void multiply_few_rows(const Product& product, const SumOrder& order, const Batch& batch);

}  // namespace kitchen::cpu::KITCHEN_ISA
