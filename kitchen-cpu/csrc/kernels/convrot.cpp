// ConvRot's rotation as a fast transform, and its 4-bit weights.
//
// For each span s = 1, 4, 16, ... below the group size, element i becomes
// (x[i] + x[i ^ s]) + (x[i ^ 2s] - x[i ^ 3s]). Then all are multiplied by 1 / sqrt(group).
#include "kernels/int8_rows.h"
#include "kernels/kernels.h"
#include "kernels/matrix.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

template <int Distance>
KITCHEN_INLINE Vec exchanged(Vec x) {
  if constexpr (Distance == simd::kLanes) {
    return {x.high, x.low};
  } else {
    return {simd::exchanged<Distance>(x.low), simd::exchanged<Distance>(x.high)};
  }
}

template <int Span>
KITCHEN_INLINE Vec pass_within(Vec x) {
  const Vec other = exchanged<Span>(x);
  return (x + other) + exchanged<2 * Span>(x - other);
}

// The first span whose four elements lie in four registers.
constexpr Index kSpanAcross = simd::kLanes > 4 ? 16 : 4;

void pass_across(float* values, Index width, Index span, float factor) {
  using simd::Register;
  for (float* run = values; run < values + width; run += 4 * span) {
    for (float* at = run; at < run + span; at += simd::kLanes) {
      const auto quarter = [=](int index) KITCHEN_LAMBDA { return at + index * span; };
      const auto a = simd::load_as<Register>(quarter(0)), b = simd::load_as<Register>(quarter(1));
      const auto c = simd::load_as<Register>(quarter(2)), d = simd::load_as<Register>(quarter(3));
      simd::keep(quarter(0), ((a + b) + (c - d)) * factor);
      simd::keep(quarter(1), ((a + b) - (c - d)) * factor);
      simd::keep(quarter(2), ((c + d) + (a - b)) * factor);
      simd::keep(quarter(3), ((c + d) - (a - b)) * factor);
    }
  }
}

// A row of 64 features is two vectors in every instruction set.
static_assert(64 % (2 * Vec::kSize) == 0);

}  // namespace

void rotate_row(float* values, Index width, Index group) {
  const float last_factor = 1.0f / std::sqrt(static_cast<float>(group));
  const float factor = group <= kSpanAcross ? last_factor : 1.0f;
  for (float* at = values; at < values + width; at += Vec::kSize) {
    Vec x = pass_within<1>(load(at));
    if constexpr (kSpanAcross > 4) {
      x = group > 4 ? pass_within<kSpanAcross / 4>(x) : x;
    }
    keep(at, x * factor);
  }
  for (Index span = kSpanAcross; span < group; span *= 4) {
    pass_across(values, width, span, 4 * span == group ? last_factor : 1.0f);
  }
}

KITCHEN_KERNEL(quantize_convrot_w4a4_weight) {
  const Tensor &weight = call.tensors[0], &codes = call.tensors[1], &scales = call.tensors[2];
  const auto group = static_cast<Index>(call.scalars[0]);
  const auto seed = static_cast<unsigned>(call.scalars[1]);
  const Index width = weight.width();
  Scratch outer;
  const Matrix rows = Matrix::of(weight, outer);
  parallel_for(rows.rows.size, 4 * width + 16, [&](Index begin, Index end) {
    Scratch scratch;
    float* const values = scratch.take(width);
    for (Index row = begin; row < end; ++row) {
      pack(rows.with_rows(row, 1), values, 0);
      rotate_row(values, width, group);
      const float scale = portable::int4_scale(largest_magnitude(values, width));
      reinterpret_cast<float*>(scales.data)[row] = narrow<float>(scale);
      const Rounding rounding(scale, portable::kInt4Codes, seed, row);
      auto* const target = reinterpret_cast<std::int8_t*>(codes.data) + row * width / 2;
      Prefetcher next(rows.with_rows(row + 1, row + 1 < end), width / (2 * Vec::kSize));
      for (Index at = 0; at < width; at += 2 * Vec::kSize) {
        next.step();
        const auto [even, odd] = unzip(rounding(load(values + at), at),
                                       rounding(load(values + at + Vec::kSize), at + Vec::kSize));
        const Vec low_bits = if_at_most(0.0f, even, even, even + 16.0f);
        store_codes(Whole{at / 2}, target, fused(odd, 16.0f, low_bits));
      }
    }
  });
}

// rotation(codes) * scale + 0
KITCHEN_KERNEL(dequantize_convrot_w4a4_weight) {
  const Tensor &codes = call.tensors[0], &scales = call.tensors[1], &out = call.tensors[2];
  const auto group = static_cast<Index>(call.scalars[0]);
  const Index width = out.width();
  Scratch outer;
  const Side rows = Side::of(codes, kLastAxis - 1);
  const Side factors = Side::flattened(scales, scales, kRank, outer);
  const Cache cache = cache_policy(out, bytes(codes) + bytes(out), width);
  parallel_for(rows.size, 3 * width, [&](Index begin, Index end) {
    Scratch scratch;
    float* const values = scratch.take(width);
    Rows<std::int8_t> inputs(codes);
    for (Index row = begin; row < end; ++row) {
      const std::int8_t* const pairs = inputs.read(rows[row]);
      for (Index at = 0; at < width; at += Vec::kSize) {
        const simd::Integers both = simd::load_integers(pairs + at / 2);
        const simd::Integers even = simd::Integers(simd::Unsigned(both) << 28) >> 28;
        keep(values + at, simd::zip(simd::to_floats(even), simd::to_floats(both >> 4)));
      }
      rotate_row(values, width, group);
      const float scale = read_float(scales, factors[row]);
      with_float_type(out.dtype, [&]<class T>() {
        T* const target = reinterpret_cast<T*>(out.data) + row * width;
        for_each_vector(width, [=](auto at) KITCHEN_LAMBDA {
          at.store(target, at.load(values) * scale + 0.0f, cache);
        });
      });
    }
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
