// Positions of packed tokens, and tables of their sines and cosines.
#pragma once

#include "rows.cuh"

namespace kitchen::gpu {

// Without `inv_freq` the frequencies come as parameters, so that nothing is copied to the device.
constexpr int kMostFrequencies = 128;

struct Tables {
  Tensor positions, inv_freq, cos, sin;
  Index rows;
  float scaling;
  float frequencies[kMostFrequencies];
};

// cos(position * inv_freq) * scaling, and the same with sin.
KITCHEN_INLINE void rotary_tables(const Tables& call) {
  const Piece<Any> piece(call.cos.width());
  if (piece.row >= call.rows) {
    return;
  }
  const Tensor& positions = call.positions;
  const Index offset = row_offset(positions, piece.row), pair = piece.at.index;
  const bool whole = positions.dtype == DType::kInt32 || positions.dtype == DType::kInt64;
  const float position = whole ? static_cast<float>(integer_at(positions, offset))
                               : Row<Any>::at_offset(positions, offset)[0];
  const auto given = Row<Any>::of(call.inv_freq, 0);
  const auto [sine, cosine] =
      portable::sincos((given ? given[pair] : call.frequencies[pair]) * position);
  piece.store(call.cos, cosine * call.scaling);
  piece.store(call.sin, sine * call.scaling);
}

// Where packed sequences start. Kernels that follow the check may use these as addresses.
struct Offsets {
  Tensor starts;
  Tensor totals;  // If given, the length of each sequence with its cached tokens.
  Tensor out;
  Index tokens, longest;
};

KITCHEN_INLINE void check_offsets(const Offsets& call) {
  const Index index = thread_in_grid(), sequences = call.starts.width() - 1;
  if (index > sequences) {
    return;
  }
  const Index start = integer(call.starts, index);
  const Index end = index < sequences ? integer(call.starts, index + 1) : call.tokens;
  if (start < 0 || end < start || end > call.tokens || (index == 0 && start != 0) ||
      (index == sequences && start != end)) {
    return fail("the offsets of packed sequences must rise from 0 to the number of tokens");
  }
  if (end - start > call.longest) {
    return fail("no sequence may be longer than `max_q_len` or `max_kv_len`");
  }
  if (call.totals.present() && index < sequences) {
    const Index total = integer(call.totals, index);
    if (total < end - start || (call.starts.dtype == DType::kInt32 && total > 0x7fffffff)) {
      fail("`total_seq_lens` must be at least the number of tokens, and fit `cu_q_lens`");
    }
  }
}

KITCHEN_INLINE void varlen_positions(const Offsets& call) {
  const Index token = thread_in_grid();
  if (token >= call.tokens) {
    return;
  }
  const auto has_ended = [&](Index index) { return integer(call.starts, index + 1) <= token; };
  const Index sequence = count_while(call.starts.width() - 1, has_ended);
  const Index position = call.totals.present() ? integer(call.totals, sequence) -
                                                     (integer(call.starts, sequence + 1) - token)
                                               : token - integer(call.starts, sequence);
  if (call.out.dtype == DType::kInt32) {
    reinterpret_cast<int*>(call.out.data)[token] = static_cast<int>(position);
  } else {
    reinterpret_cast<Index*>(call.out.data)[token] = position;
  }
}

}  // namespace kitchen::gpu
