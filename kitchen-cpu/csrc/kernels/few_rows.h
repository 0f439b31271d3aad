// What the kernels for products of 1 to 4 rows share.
#pragma once

#include "kernels/multiply.h"

namespace kitchen::cpu::KITCHEN_ISA::few_rows {

constexpr int kMostRows = 4;

// One thread's piece of the result, with its operands.
struct Piece {
  const SumOrder& order;
  Matrix b;
  const float* left;  // The elements of a, in the order in which the kernel takes them.
  float* sums;        // The stack: levels of `Rows` rows. The result is left in the first.
  Index pitch;
};

using Kernel = void(const Piece&);

// Returns `choose.operator()<Rows, T>()`.
template <class Choose>
Kernel* kernel_for(Index rows, DType dtype, Choose choose) {
  Kernel* kernel = nullptr;
  with_float_type(dtype, [&]<class T>() {
    unrolled<kMostRows>([&](auto index) {
      if (index + 1 == rows) {
        kernel = choose.template operator()<index + 1, T>();
      }
    });
  });
  return kernel;
}

// The kernel of multiply_by_parts.cpp, or null if it cannot serve. Its `left` holds the first
// element of each part of each row, then the second, and so on.
Kernel* by_parts(Index rows, const Matrix& b, const SumOrder& order);

}  // namespace kitchen::cpu::KITCHEN_ISA::few_rows
