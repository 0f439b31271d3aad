// The core that is running one block of a launch: what it has done, and how it fails.
#pragma once

#include "kernel_operator.h"

namespace ascend_model {

// The fields of `Counts` in build.py, in order.
struct Counts {
  int64_t bytes_read;
  int64_t bytes_written;
  int64_t vector_instructions;
  int64_t vector_repeats;
  int64_t copies;
  int64_t scalar_accesses;
  int64_t cube_instructions;
};

struct Core {
  int64_t block;
  int64_t blocks;
  bool cube;
  bool fused;
  Counts counts;
  int64_t scalar_streak;  // Scalar accesses since the last instruction on another pipe.
};

extern Core core;

// Ends the launch. No destructor runs, so a caller must own nothing on the heap.
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void Fault(const char* format, ...);

inline void CheckRange(const char* name, const char* what, int64_t value, int64_t least,
                       int64_t most) {
  if (value < least || value > most) {
    Fault("%s: %s is %ld, outside [%ld, %ld]", name, what, value, least, most);
  }
}

inline void RequireCubeCore(const char* name) {
  if (!core.cube) {
    Fault("%s needs a cube core, and this is a vector core", name);
  }
}

inline void RequireVectorCore(const char* name) {
  if (core.cube) {
    Fault("%s needs a vector core, and this is a cube core", name);
  }
}

constexpr int64_t CeilDiv(int64_t total, int64_t part) { return (total + part - 1) / part; }

}  // namespace ascend_model
