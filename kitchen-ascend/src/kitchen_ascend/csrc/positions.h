// Positions of packed tokens, and tables of their sines and cosines.
#pragma once

#include "tiling.h"

namespace kitchen::npu {

// An angle as n * pi/2 + r.
struct Reduced {
  Vec n, r;
};

// As `portable::sincos` reduces large angles of one exponent. The product of the mantissa and 2/pi
// is taken in digits of 12 bits, so that each step fits an int32.
KITCHEN_INLINE Reduced reduced_exactly(const Vec& angle, unsigned exponent) {
  const portable::Word factor = portable::two_over_pi_window(exponent);
  const Vec low = low_bits(angle, 12);
  const Vec high = integer_plus(low_bits(shifted_right(angle, 12), 11), 1 << 11);
  Vec sum = integer_times(low, static_cast<int32_t>(factor & 4095)), fraction;
  for (int digit = 1; digit < 6; ++digit) {
    const auto own = static_cast<int32_t>(factor >> (12 * digit) & 4095);
    const auto before = static_cast<int32_t>(factor >> (12 * digit - 12) & 4095);
    sum = integer_sum(shifted_right(moved(sum), 12),
                      integer_sum(integer_times(low, own), integer_times(high, before)));
    if (digit == 2) {  // The fraction is bits 30 to 61.
      fraction = shifted_right(low_bits(sum, 12), 6);
    } else if (digit > 2) {
      fraction = integer_sum(moved(fraction), shifted_left(low_bits(sum, 12), 12 * digit - 30));
    }
  }
  return {to_float(low_bits(shifted_right(integer_plus(sum, 2), 2), 2)),
          to_float(moved(fraction)) * portable::kAngleOfBit};
}

// The padding of `x` must be finite and small, or this is slow.
KITCHEN_INLINE portable::SineCosine<Vec> sine_and_cosine(const Vec& x) {
  portable::SineCosine<Vec> result = portable::sincos_small(x);
  float least = portable::kSmallAngle;
  for (unsigned exponent = portable::to_bits(least) >> 23; exponent < 255; ++exponent) {
    const Mask remaining = ~(magnitude(x) < least) & (magnitude(x) < kInfinity);
    if (!any(remaining, x.count())) {
      break;
    }
    const Reduced reduced = reduced_exactly(x, exponent);
    const portable::SineCosine<Vec> exact = portable::sincos_reduced(reduced.n, reduced.r);
    result.sine = select(remaining, select(x < 0.0f, -exact.sine, exact.sine), moved(result.sine));
    result.cosine = select(remaining, exact.cosine, moved(result.cosine));
    least *= 2.0f;
  }
  return result;
}

// Without `inv_freq` the frequencies come as parameters, so that nothing is copied to the device.
constexpr int kMostFrequencies = 128;

struct Tables {
  Tensor positions, inv_freq, cos, sin;
  Tiling tiling;
  float scaling;
  float frequencies[kMostFrequencies];
};

// cos(position * inv_freq) * scaling, and the same with sin. A row is one tile at most.
KITCHEN_INLINE void rotary_tables(const Tables& call) {
  Core core;
  const int width = static_cast<int>(call.tiling.width);
  const Shape row{1, static_cast<int>(call.tiling.pitch)};
  Vec frequencies(core, row);
  if (call.inv_freq.present()) {
    frequencies = load(core, Matrix::of(call.inv_freq), row, width);
  } else {
    const Vec column(core, {width, kBlock});
    for (int pair = 0; pair < width; ++pair) {
      set_row(column, pair, call.frequencies[pair]);
    }
    gather_rows(window(frequencies), column, 1, width, kBlock);
  }
  frequencies = select(column_numbers(core, row) < static_cast<float>(width), frequencies, 0.0f);
  for (const Index task : own_tasks(call.tiling.bands())) {
    const Tile tile(core, call.tiling, task);
    const Vec angles =
        spread(load_column(core, tile.in(call.positions), tile.rows.count), row.pitch) *
        repeated(frequencies, tile.rows.count);
    const portable::SineCosine<Vec> found = sine_and_cosine(angles);
    tile.store(call.cos, found.cosine * call.scaling);
    tile.store(call.sin, found.sine * call.scaling);
  }
}

// Where packed sequences start. Kernels that follow the check may use these as addresses.
struct Offsets {
  Tensor starts;
  Tensor totals;  // If given, the length of each sequence with its cached tokens.
  Tensor out;
  Index tokens, longest;
};

// They must rise from 0 to the number of tokens, which is below 2^30, by at most `longest`.
KITCHEN_INLINE void check_offsets(const Offsets& call) {
  Core core;
  const Index sequences = call.starts.width() - 1;
  require(integer_at(call.starts, 0) == 0 && integer_at(call.starts, sequences) == call.tokens);
  for (const Index task : own_tasks(divide_up(sequences, kSmall))) {
    const Piece piece = piece_of(sequences, kSmall, task);
    const Matrix starts = Matrix::of(call.starts).at(0, piece.first), ends = starts.at(0, 1);
    const Shape shape{1, kSmall};
    const Vec rough = load(core, ends, shape, piece.count);
    const Vec lengths = integer_difference(load(core, ends, shape, piece.count, As::kIntegers),
                                           load(core, starts, shape, piece.count, As::kIntegers));
    const Vec excess = to_float(integer_plus(lengths, static_cast<int32_t>(-call.longest)));
    const Mask in_range = (rough > -1.0f) & (rough <= 0x1p30f);
    require(!any(~(in_range & (to_float(lengths) > -1.0f) & (excess <= 0.0f)), piece.count));
  }
}

// Stores `count` numbers from `first` on, which cross no multiple of 2^31.
KITCHEN_INLINE void store_numbers(Core& core, const Matrix& to, Index first, int count) {
  const auto low = static_cast<int32_t>(first);
  if (to.dtype == DType::kInt32) {
    return store_bits(to, integer_steps(core, count, 1, low), count);
  }
  const Vec words = integer_steps(core, 2 * count, 1);
  const Vec high = integer_steps(core, 2 * count, 0, static_cast<int32_t>(first >> 32));
  store_bits(
      to, select(has_bits(low_bits(words, 1), 0), integer_plus(shifted_right(words, 1), low), high),
      count);
}

KITCHEN_INLINE void varlen_positions(const Offsets& call) {
  constexpr Index kWrap = Index{1} << 31;
  Core core;
  for (const Index sequence : own_tasks(call.starts.width() - 1)) {
    Index token = integer_at(call.starts, sequence);
    const Index end = integer_at(call.starts, sequence + 1);
    const Index total = call.totals.present() ? integer_at(call.totals, sequence) : end - token;
    require(total >= end - token && (call.out.dtype == DType::kInt64 || total < kWrap));
    while (token < end) {
      const Index position = total - (end - token);
      const Index count =
          smaller(smaller<Index>(kSmall / 2, end - token), kWrap - position % kWrap);
      store_numbers(core, Matrix::of(call.out).at(0, token), position, static_cast<int>(count));
      token += count;
    }
  }
}

}  // namespace kitchen::npu
