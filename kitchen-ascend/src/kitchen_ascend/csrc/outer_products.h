// Small matrix products on the vector unit, for the ops whose order the cube unit cannot keep.
//
//   sum[i, j] = fma(left[t, i], right[t, j], sum[i, j])      for t ascending
//
// Each t is one instruction, over at most 32 rows and 64 columns.
#pragma once

#include "reductions.h"

namespace kitchen::npu {

// A weight that stands for no term at all, whatever it meets. A real one is never -0.
constexpr float kSkipped = -0.0f;

KITCHEN_INLINE Vec weights_where(const Mask& counts, Vec weights) {
  return select(counts, moved(weights) + 0.0f, kSkipped);
}

// Which operand may hold `kSkipped`.
enum class Skips { kNone, kLeft, kRight };

// `sum` and `right` have a pitch of `kRepeat`, and `left` of `kLanes`. Its first row that counts is
// `first`.
KITCHEN_INLINE void add_products(Vec& sum, const Vec& left, const Vec& right, int columns,
                                 Skips skips = Skips::kNone, int first = 0) {
  Core& core = *sum.core;
  // Zero times a finite number changes no sum, so most tiles need no care.
  const bool careful =
      skips != Skips::kNone && !surely_finite(skips == Skips::kLeft ? right : left);
  for (const Piece terms : pieces(right.shape.rows, kTile / (kLanes * kBlock))) {
    const int start = static_cast<int>((first + terms.first) * kLanes);
    const Vec blocks = column_of(left, terms.count * kLanes, start);
    for (int term = 0; term < terms.count; ++term) {
      const Window factors{window(blocks, term * kLanes).start, kBlock, true};
      const Window row{window(right, static_cast<int>(terms.first) + term).start, 0};
      const Vec before = careful ? writable(sum) : Vec();
      ac::MulAddDst(sum.local(), factors.start, row.start, static_cast<uint64_t>(columns),
                    static_cast<uint8_t>(sum.shape.rows),
                    ac::BinaryRepeatParams{1, 0, 1, kRepeat / kBlock, 1, 0});
      finish_instruction();
      if (careful) {
        const Mask skipped =
            has_bits(copy_of(core, skips == Skips::kLeft ? factors : row, sum.shape, kRepeat),
                     static_cast<int32_t>(portable::to_bits(kSkipped)));
        sum = select(skipped, before, moved(sum));
      }
    }
  }
}

}  // namespace kitchen::npu
