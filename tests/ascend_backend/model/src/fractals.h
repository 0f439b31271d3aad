// A fractal is 16 lines of 32 bytes. In L0A a line is part of a row, and in L0B part of a column,
// so in both it runs along k. In both, fractals follow one another row by row. In L0C a fractal is
// 16 rows of 16 floats, and fractals follow one another column by column.
#pragma once

#include "local_memory.h"

namespace ascend_model {

constexpr int64_t kSide = 16;
constexpr int64_t kFractalBytes = kSide * kBlock;
constexpr int64_t kProductRowBytes = kSide * sizeof(float);

}  // namespace ascend_model
