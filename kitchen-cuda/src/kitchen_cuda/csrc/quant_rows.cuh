// To int8 with a scale for each row: scale = the largest |x * smooth| / 127.
#pragma once

#include "prefix_sums.cuh"
#include "quant_scales.cuh"

namespace kitchen::gpu {

struct Experts {
  Tensor counts, ends;
  Index rows;
};

// One warp finds where the rows of each expert end.
KITCHEN_INLINE void expert_ends(const Experts& call) {
  bool sound = true;
  const auto count = [&](Index expert) {
    const Index given = integer(call.counts, expert);
    sound = sound && given >= 0 && given <= call.rows;
    return sound ? given : 0;
  };
  const Index total = prefix_sums(call.counts.width(), count, [&](Index expert, Index end) {
    reinterpret_cast<Index*>(call.ends.data)[expert] = end;
  });
  if (!sound || total != call.rows) {
    fail("`token_counts` must add up to the rows of `x`, and none may be negative");
  }
}

struct RowsToInt8 {
  Tensor x, smooth;
  Tensor ends;   // Of the experts.
  Tensor means;  // In place of `smooth`: a row to subtract from each of as many equal shares of x.
  Tensor out;    // It may be wider than x, up to a whole run, and then ends in zeros.
  Tensor scales;
  Stretches stretches;  // One in each row. Its team lies within a warp, or is the whole block.
  Index seed;
};

// The second pass over a row finds it in the cache.
KITCHEN_INLINE void dynamic_quant(const RowsToInt8& call) {
  const Stretch stretch(call.stretches);
  const Index row = stretch.row, rows = call.stretches.rows;
  const auto has_ended = [&](Index expert) {
    return reinterpret_cast<const Index*>(call.ends.data)[expert] <= row;
  };
  const Index expert = call.ends.present() ? count_while(call.ends.width() - 1, has_ended) : 0;
  const bool centres = call.means.present();
  const auto other = centres ? Row<Any>::of(call.means, row / (rows / call.means.shape[kRank - 2]))
                             : Row<Any>::of(call.smooth, expert);
  const Row<Any> x = stretch.in(call.x);
  const auto each_value = [&](auto body) {
    stretch.each_of(x, [&](Run run, Lanes<kRun> values) {
      if (other) {
        const Lanes<kRun> operand = run.load(other);
        values = centres ? values - operand : values * operand;
      }
      body(run, values);
    });
  };

  const int team = 1 << call.stretches.team_bits;
  float size = 0.0f;
  each_value([&](Run, Lanes<kRun> values) { size = largest_of(size, values); });
  size = team > kWarp ? largest_in_block(size) : largest_in_warp(size, team);
  const float scale = portable::int8_scale(size);
  if (thread_in_grid() == row * team) {
    store_scale(call.scales, row, scale);
  }
  const Row<Any> out = stretch.in(call.out);
  each_value([&](Run run, Lanes<kRun> values) {
    if (run.count() > 0) {
      run.width = call.out.width();
      run.store(out, integer_codes<8>(values, scale, call.seed, row, run.first));
    }
  });
}

}  // namespace kitchen::gpu
