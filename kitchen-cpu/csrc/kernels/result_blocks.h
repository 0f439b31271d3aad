// How the result of a product is cut into blocks, each the task of one thread.
#pragma once

#include "kernels/rows.h"
#include "kernels/tile.h"

namespace kitchen::cpu::KITCHEN_ISA {

constexpr Index kBlockColumns = 256;

// Cuts `length` into `count` pieces that are whole units, and as even as can be.
struct Cut {
  Index length, unit, count;

  Index edge(Index piece) const {
    return smaller(length, piece * divide_up(length, unit) / count * unit);
  }
  Index longest() const { return divide_up(divide_up(length, unit), count) * unit; }
};

struct Blocks {
  Cut rows, columns;
};

// Finds the blocks with which the threads finish soonest. Small ones pack their operands more
// often.
inline Blocks choose_blocks(Index rows, Index columns, Index batch, Index most_rows,
                            Index threads) {
  // Packing a row of a or a column of b takes as long as this many elements of the result.
  constexpr Index kPackingCost = 6;
  const Index fewest_down = divide_up(rows, most_rows);
  const Index fewest_across = divide_up(columns, kBlockColumns);
  const Index most_down = smaller(divide_up(rows, kTileRows), fewest_down + threads - 1);
  Blocks best{};
  Index least = -1;
  for (Index down = fewest_down; down <= most_down; ++down) {
    const Index waves = divide_up(batch * down * fewest_across, threads);
    const Index filling = smaller(waves * threads / (batch * down), divide_up(columns, Vec::kSize));
    const Blocks blocks{{rows, kTileRows, down}, {columns, Vec::kSize, filling}};
    const Index height = blocks.rows.longest(), width = blocks.columns.longest();
    const Index cost = waves * (height * width + kPackingCost * (height + width));
    if (least < 0 || cost < least) {
      best = blocks;
      least = cost;
    }
  }
  return best;
}

}  // namespace kitchen::cpu::KITCHEN_ISA
