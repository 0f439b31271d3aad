// A tile of fp32 values, on which each operator is one vector instruction. It has the primitives
// that kitchen/portable_math.h needs, so the formulas there serve this chip unchanged.
//
// Operands come by value. An instruction overwrites one that nobody else holds, and frees the
// others, so an expression needs few registers. Elements that pad a row hold anything.
#pragma once

#include "core.h"
#include "kitchen/portable_math.h"

namespace kitchen::npu {

using portable::kInfinity;
using portable::kLowest;

// A register, or a constant that has none yet. An operator needs at least one register.
struct Vec : Register {
  float constant = 0.0f;

  KITCHEN_INLINE Vec(float value = 0.0f) : constant(value) {}
  KITCHEN_INLINE Vec(Core& owner, Shape layout) : Register(owner, layout, layout.count()) {}

  KITCHEN_INLINE bool is_constant() const { return !core; }
  KITCHEN_INLINE int count() const { return shape.count(); }
};

KITCHEN_INLINE Vec filled(Core& core, Shape shape, float value) {
  const Vec result(core, shape);
  ac::Duplicate(result.local(), value, result.count());
  finish_instruction();
  return result;
}

KITCHEN_INLINE void give_register(Vec& x, const Register& like) {
  if (x.is_constant()) {
    x = filled(*like.core, like.shape, x.constant);
  }
}

// Where an instruction on these operands puts its result.
KITCHEN_INLINE Vec destination(const Vec& a) {
  return a.is_only_user() ? a : Vec(*a.core, a.shape);
}

KITCHEN_INLINE Vec destination(const Vec& a, const Vec& b) {
  return b.is_only_user() ? b : destination(a);
}

// The same values, in a register that may be overwritten.
KITCHEN_INLINE Vec writable(Vec x) {
  if (x.is_only_user()) {
    return x;
  }
  const Vec result(*x.core, x.shape);
  ac::DataCopy(result.local(), x.local(), x.count());
  finish_instruction();
  x.release();
  return result;
}

enum class Op { kAdd, kSubtract, kMultiply, kDivide, kMax, kMin };

template <Op op, class T, class... Extent>
KITCHEN_INLINE void issue(const ac::LocalTensor<T>& out, const ac::LocalTensor<T>& a,
                          const ac::LocalTensor<T>& b, const Extent&... extent) {
  if constexpr (op == Op::kAdd) {
    ac::Add(out, a, b, extent...);
  } else if constexpr (op == Op::kSubtract) {
    ac::Sub(out, a, b, extent...);
  } else if constexpr (op == Op::kMultiply) {
    ac::Mul(out, a, b, extent...);
  } else if constexpr (op == Op::kDivide) {
    ac::Div(out, a, b, extent...);
  } else if constexpr (op == Op::kMax) {
    ac::Max(out, a, b, extent...);
  } else {
    ac::Min(out, a, b, extent...);
  }
  finish_instruction();
}

template <Op op, class T>
KITCHEN_INLINE Vec with_scalar(Vec& a, T b) {
  const Vec result = destination(a);
  if constexpr (op == Op::kAdd) {
    ac::Adds(result.local<T>(), a.local<T>(), b, a.count());
  } else if constexpr (op == Op::kMultiply) {
    ac::Muls(result.local<T>(), a.local<T>(), b, a.count());
  } else if constexpr (op == Op::kMax) {
    ac::Maxs(result.local<T>(), a.local<T>(), b, a.count());
  } else {
    static_assert(op == Op::kMin);
    ac::Mins(result.local<T>(), a.local<T>(), b, a.count());
  }
  finish_instruction();
  a.release();
  return result;
}

template <Op op, class T = float>
KITCHEN_INLINE Vec with_vector(Vec& a, Vec& b) {
  give_register(a, b);
  give_register(b, a);
  const Vec result = destination(a, b);
  issue<op>(result.local<T>(), a.local<T>(), b.local<T>(), a.count());
  a.release();
  b.release();
  return result;
}

template <Op op>
KITCHEN_INLINE Vec commuting(Vec& a, Vec& b) {
  if (a.is_constant()) {
    return with_scalar<op>(b, a.constant);
  }
  return b.is_constant() ? with_scalar<op>(a, b.constant) : with_vector<op>(a, b);
}

KITCHEN_INLINE Vec operator+(Vec a, Vec b) { return commuting<Op::kAdd>(a, b); }
KITCHEN_INLINE Vec operator*(Vec a, Vec b) { return commuting<Op::kMultiply>(a, b); }
KITCHEN_INLINE Vec operator/(Vec a, Vec b) { return with_vector<Op::kDivide>(a, b); }
KITCHEN_INLINE Vec operator-(Vec a) { return with_scalar<Op::kMultiply>(a, -1.0f); }
KITCHEN_INLINE Vec greater(Vec a, Vec b) { return commuting<Op::kMax>(a, b); }
KITCHEN_INLINE Vec lesser(Vec a, Vec b) { return commuting<Op::kMin>(a, b); }

KITCHEN_INLINE Vec operator-(Vec a, Vec b) {
  return b.is_constant() ? with_scalar<Op::kAdd>(a, -b.constant) : with_vector<Op::kSubtract>(a, b);
}

// An operand that is only read. A constant takes one block, which the strides repeat.
struct Source {
  Vec values;
  uint8_t block_stride = 1, repeat_stride = kRepeat / kBlock;

  KITCHEN_INLINE Source(Core& core, Vec x) : values(moved(x)) {
    if (values.is_constant()) {
      values = filled(core, {1, kBlock}, values.constant);
      block_stride = repeat_stride = 0;
    }
  }
};

// a * b + c. The chip can overwrite a factor or the addend, which saves a copy.
KITCHEN_INLINE Vec fused(Vec a, Vec b, Vec c) {
  const bool over_factor = !c.is_only_user() && (a.is_only_user() || b.is_only_user());
  Vec& factor = a.is_only_user() || b.is_constant() ? a : b;
  Vec& other = &factor == &a ? b : a;
  if (!over_factor) {
    give_register(c, factor);
  }
  const Vec result = writable(moved(over_factor ? factor : c));
  const Source first(*result.core, moved(other));
  const Source second(*result.core, moved(over_factor ? c : factor));
  const auto lanes = static_cast<uint64_t>(smaller(result.count(), kRepeat));
  const auto repeats = static_cast<uint8_t>(divide_up(result.count(), kRepeat));
  const ac::BinaryRepeatParams strides{1,
                                       first.block_stride,
                                       second.block_stride,
                                       kRepeat / kBlock,
                                       first.repeat_stride,
                                       second.repeat_stride};
  if (over_factor) {
    ac::FusedMulAdd(result.local(), first.values.local(), second.values.local(), lanes, repeats,
                    strides);
  } else {
    ac::MulAddDst(result.local(), first.values.local(), second.values.local(), lanes, repeats,
                  strides);
  }
  finish_instruction();
  return result;
}

// The vendor does not say whether these round once. The next two would lose many digits if not,
// so they cut their factors into halves whose products are exact. The bits stay those of an fma.
KITCHEN_INLINE float upper_half(float c) {
  return portable::from_bits(portable::to_bits(c) & 0xfffff000);
}

KITCHEN_INLINE Vec less_small_multiple(Vec x, Vec n, float c) {
  return fused(n, upper_half(c) - c, fused(n, -upper_half(c), moved(x)));
}

KITCHEN_INLINE Vec less_multiple(Vec x, Vec n, float c) {
  constexpr float kRounder = portable::kRounder * 2048;
  const Vec high = n + kRounder - kRounder, low = moved(n) - high;
  x = fused(low, -upper_half(c), fused(high, -upper_half(c), moved(x)));
  return fused(low, upper_half(c) - c, fused(high, upper_half(c) - c, moved(x)));
}

KITCHEN_INLINE Vec magnitude(Vec x) {
  const Vec result = destination(x);
  ac::Abs(result.local(), x.local(), x.count());
  finish_instruction();
  return result;
}

KITCHEN_INLINE Vec square_root(Vec x) {
  const Vec result = destination(x);
  ac::Sqrt(result.local(), x.local(), x.count());
  finish_instruction();
  return result;
}

// Reads the register as `From`, and gives a new one of `To`.
template <class To, class From>
KITCHEN_INLINE Vec converted(Vec x, ac::RoundMode mode) {
  const Vec result(*x.core, x.shape);
  ac::Cast(result.local<To>(), x.local<From>(), mode, x.count());
  finish_instruction();
  x.release();
  return result;
}

KITCHEN_INLINE Vec ceiling(Vec x) {
  return converted<float, float>(moved(x), ac::RoundMode::CAST_CEIL);
}

template <class T>
KITCHEN_INLINE Vec rounded_to(Vec x) {
  return converted<float, T>(converted<T, float>(moved(x), ac::RoundMode::CAST_RINT),
                             ac::RoundMode::CAST_NONE);
}

// What a tensor of this dtype would hold.
KITCHEN_INLINE Vec rounded(Vec x, DType dtype) {
  if (dtype == DType::kFloat32) {
    return x;
  }
  return dtype == DType::kFloat16 ? rounded_to<half>(moved(x)) : rounded_to<bfloat16_t>(moved(x));
}

// A bit for each element of a tile. A comparison with NaN is false.
struct Mask : Register {
  KITCHEN_INLINE Mask() {}
  KITCHEN_INLINE Mask(Core& owner, Shape layout) : Register(owner, layout, kTile / 32) {}

  // Comparisons go by whole repeats.
  KITCHEN_INLINE int bits() const { return round_up(shape.count(), kRepeat); }
};

KITCHEN_INLINE Mask compared(const Vec& a, ac::CMPMODE mode, const Vec& b) {
  const Mask result(*a.core, a.shape);
  if (b.is_constant()) {
    ac::CompareScalar(result.local<uint8_t>(), a.local(), b.constant, mode, result.bits());
  } else {
    ac::Compare(result.local<uint8_t>(), a.local(), b.local(), mode, result.bits());
  }
  finish_instruction();
  return result;
}

KITCHEN_INLINE Mask operator==(const Vec& a, const Vec& b) {
  return compared(a, ac::CMPMODE::EQ, b);
}
KITCHEN_INLINE Mask operator<=(const Vec& a, const Vec& b) {
  return compared(a, ac::CMPMODE::LE, b);
}
KITCHEN_INLINE Mask operator<(const Vec& a, const Vec& b) {
  return compared(a, ac::CMPMODE::LT, b);
}
KITCHEN_INLINE Mask operator>(const Vec& a, const Vec& b) {
  return compared(a, ac::CMPMODE::GT, b);
}

KITCHEN_INLINE Mask operator&(const Mask& a, const Mask& b) {
  const Mask result(*a.core, a.shape);
  ac::And(result.local<uint16_t>(), a.local<uint16_t>(), b.local<uint16_t>(), a.bits() / 16);
  finish_instruction();
  return result;
}

KITCHEN_INLINE Mask operator~(const Mask& a) {
  const Mask result(*a.core, a.shape);
  ac::Not(result.local<uint16_t>(), a.local<uint16_t>(), a.bits() / 16);
  finish_instruction();
  return result;
}

KITCHEN_INLINE Vec select(const Mask& mask, Vec yes, Vec no) {
  give_register(yes, mask);
  const Vec result = destination(yes, no);
  if (no.is_constant()) {
    ac::Select(result.local(), mask.local<uint8_t>(), yes.local(), no.constant,
               ac::SELMODE::VSEL_TENSOR_SCALAR_MODE, yes.count());
  } else {
    ac::Select(result.local(), mask.local<uint8_t>(), yes.local(), no.local(),
               ac::SELMODE::VSEL_TENSOR_TENSOR_MODE, yes.count());
  }
  finish_instruction();
  yes.release();
  no.release();
  return result;
}

KITCHEN_INLINE Vec if_at_most(const Vec& a, const Vec& b, Vec yes, Vec no) {
  return select(a <= b, moved(yes), moved(no));
}

}  // namespace kitchen::npu
