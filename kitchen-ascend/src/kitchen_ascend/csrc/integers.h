// Arithmetic on a tile's bits as 32-bit integers, and the functions of floats that need it.
#pragma once

#include "vec.h"

namespace kitchen::npu {

// `first`, `first + step` and so on, in one row of at most `kSmall`.
KITCHEN_INLINE Vec integer_steps(Core& core, int count, int32_t step, int32_t first = 0) {
  Vec result(core, {1, round_up(count, kBlock)});
  ac::Muls(result.local<int32_t>(), core.counting(), step, result.count());
  finish_instruction();
  return first == 0 ? result : with_scalar<Op::kAdd>(result, first);
}

KITCHEN_INLINE Vec integer_plus(Vec a, int32_t b) { return with_scalar<Op::kAdd>(a, b); }
KITCHEN_INLINE Vec integer_times(Vec a, int32_t b) { return with_scalar<Op::kMultiply>(a, b); }
KITCHEN_INLINE Vec integer_sum(Vec a, Vec b) { return with_vector<Op::kAdd, int32_t>(a, b); }

KITCHEN_INLINE Vec integer_difference(Vec a, Vec b) {
  return with_vector<Op::kSubtract, int32_t>(a, b);
}

KITCHEN_INLINE Vec to_float(Vec integers) {
  return converted<float, int32_t>(moved(integers), ac::RoundMode::CAST_RINT);
}

KITCHEN_INLINE Vec shifted_left(Vec x, uint32_t places) {
  const Vec result = destination(x);
  ac::ShiftLeft(result.local<uint32_t>(), x.local<uint32_t>(), places, x.count());
  finish_instruction();
  x.release();
  return result;
}

// With a signed `T` the sign is kept.
template <class T = uint32_t>
KITCHEN_INLINE Vec shifted_right(Vec x, int places) {
  const Vec result = destination(x);
  ac::ShiftRight(result.local<T>(), x.local<T>(), static_cast<T>(places), x.count());
  finish_instruction();
  x.release();
  return result;
}

KITCHEN_INLINE Vec low_bits(Vec x, int count) {
  return shifted_right(shifted_left(moved(x), 32 - count), 32 - count);
}

KITCHEN_INLINE Mask has_bits(const Vec& x, int32_t bits) {
  const Mask result(*x.core, x.shape);
  ac::CompareScalar(result.local<uint8_t>(), x.local<int32_t>(), bits, ac::CMPMODE::EQ,
                    result.bits());
  finish_instruction();
  return result;
}

KITCHEN_INLINE Vec low_bits_as_exponent(Vec x) { return shifted_left(moved(x), 23); }

// As `portable::log`.
KITCHEN_INLINE Vec logarithm(const Vec& x) {
  const auto least = static_cast<int32_t>(portable::to_bits(portable::kHalfRootOfTwo));
  const Vec n = shifted_right<int32_t>(integer_plus(x, -least), 23);
  const Vec found = portable::log_reduced(to_float(n), integer_difference(x, shifted_left(n, 23)));
  return select(x > 0.0f, found, select(~(x == 0.0f), x, -kInfinity));
}

}  // namespace kitchen::npu
