// Which instructions multiply int8. They are all exact, so the choice changes no bit.
#pragma once

namespace kitchen::cpu {

// Each is faster than the one before: 16-bit multiplication, VNNI or Arm's dot product, and AMX.
enum class DotUnit { kPairs, kQuads, kTiles };

// The best that this CPU has for registers of so many 32-bit lanes.
DotUnit dot_unit(int lanes);

// Rules out the better units, so that a test can reach the others.
void limit_dot_unit(DotUnit best);

}  // namespace kitchen::cpu
