#include <algorithm>
#include <cstring>

#include "vector_unit.h"

namespace ascend_model {
namespace {

using AscendC::ReduceOrder;

constexpr float kLargestHalf = 65504;

// Calls `reduce(sample, values, result)` for each repeat: its active lanes as floats, then zeros.
template <typename Reduce>
void ForEachRepeat(const char* name, const Local& target, int64_t stride, int64_t result_bytes,
                   const Operand& source, const Extent& extent, bool may_overlap, Reduce reduce) {
  VectorInstruction instruction(name, extent, SizeOf(source.type));
  CheckRange(name, "dstRepStride", stride, 0, UINT16_MAX);
  CheckRange(name, "srcBlkStride", source.block_stride, 0, UINT16_MAX);
  CheckRange(name, "srcRepStride", source.repeat_stride, 0, UINT16_MAX);
  const int64_t repeats = instruction.repeats;
  if (repeats == 0) {
    return;
  }
  const int64_t pitch = stride * result_bytes;
  const Blocks written = pitch % kBlock == 0
                             ? Blocks{1, repeats, pitch / kBlock}
                             : BlocksAt(target, (repeats - 1) * pitch + result_bytes);
  const Cursor in = instruction.Read(source);
  uint8_t* out = instruction.Write(target, written, result_bytes);
  Blocks read = instruction.BlocksOf(source);
  if (!may_overlap) {
    CheckDisjoint(name, target, written, source.place, read);
  }
  for (int64_t repeat = 1; may_overlap && repeat < repeats; ++repeat) {
    // A result may replace only what has been read already.
    const Local result{target.buffer, target.offset + (repeat - 1) * pitch, target.end};
    Local unread = source.place;
    unread.offset += repeat * in.pitch;
    read.outer_count = repeats - repeat;
    CheckDisjoint(name, result, {1}, unread, read);
  }
  Dispatch<float, Half>(source.type, [&](auto sample) {
    using T = decltype(sample);
    constexpr int kLanes = kBlock / sizeof(T);
    const int steps = CeilDiv(extent.elements, kLanes);
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      float values[kSteps * kLanes];
      for (int step = 0; step < steps; ++step) {
        const T* block = in.At<T>(repeat, step);
#pragma GCC ivdep
        for (int lane = 0; lane < kLanes; ++lane) {
          values[step * kLanes + lane] = Widen(block[lane]);
        }
      }
      std::fill(values + extent.elements, values + kSteps * kLanes, 0.0f);
      reduce(sample, values, out + repeat * pitch);
    }
  });
}

// Neighbours are added in pairs, level by level. A sum of halves stops at the largest half.
template <typename T, int kCount>
float TreeSum(const float* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    float sums[kCount / 2];
    for (int pair = 0; pair < kCount / 2; ++pair) {
      sums[pair] = values[2 * pair] + values[2 * pair + 1];
      if constexpr (std::is_same_v<T, Half>) {
        sums[pair] = Widen(Narrow<Half>(std::clamp(sums[pair], -kLargestHalf, kLargestHalf)));
      }
    }
    return TreeSum<T, kCount / 2>(sums);
  }
}

// The first of the largest values, or the first NaN.
int IndexOfMaximum(const float* values, int count) {
  int best = 0;
  float largest = values[0];
  for (int lane = 0; lane < count; ++lane) {
    if (values[lane] != values[lane]) {
      return lane;
    }
    best = values[lane] > largest ? lane : best;
    largest = std::max(largest, values[lane]);
  }
  return best;
}

}  // namespace

void SumOfRepeats(const Local& target, int64_t stride, const Operand& source,
                  const Extent& extent) {
  ForEachRepeat("WholeReduceSum", target, stride, SizeOf(source.type), source, extent, false,
                [](auto sample, const float* values, uint8_t* result) {
                  using T = decltype(sample);
                  const float sum = TreeSum<T, kRepeatBytes / sizeof(T)>(values);
                  *reinterpret_cast<T*>(result) = Narrow<T>(sum);
                });
}

void MaximumOfRepeats(const Local& target, int64_t stride, const Operand& source,
                      const Extent& extent, ReduceOrder order) {
  const int size = SizeOf(source.type);
  if (target.offset % (2 * size) != 0) {
    Fault("WholeReduceMax: the target, at byte %ld of its buffer, is not %d-byte aligned",
          target.offset, 2 * size);
  }
  const int result_bytes = order == ReduceOrder::ORDER_ONLY_VALUE   ? size
                           : order == ReduceOrder::ORDER_ONLY_INDEX ? sizeof(uint32_t)
                                                                    : 2 * size;
  const auto reduce = [&](auto sample, const float* values, uint8_t* result) {
    using T = decltype(sample);
    using Index = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    const int index = IndexOfMaximum(values, extent.elements);
    if (order == ReduceOrder::ORDER_ONLY_INDEX) {
      *reinterpret_cast<uint32_t*>(result) = index;
      return;
    }
    const bool index_first = order == ReduceOrder::ORDER_INDEX_VALUE;
    reinterpret_cast<T*>(result)[index_first] = Narrow<T>(values[index]);
    if (order != ReduceOrder::ORDER_ONLY_VALUE) {
      reinterpret_cast<Index*>(result)[!index_first] = index;
    }
  };
  ForEachRepeat("WholeReduceMax", target, stride, result_bytes, source, extent, false, reduce);
}

void MaximumOfBlocks(const Local& target, int64_t stride, const Operand& source,
                     const Extent& extent) {
  const auto reduce = [&](auto sample, const float* values, uint8_t* result) {
    using T = decltype(sample);
    constexpr int kLanes = kBlock / sizeof(T);
    // The vendor does not say what a block with no active lane gives.
    std::memset(result, kPoison, kSteps * sizeof(T));
    for (int first = 0; first < extent.elements; first += kLanes) {
      const int lanes = std::min<int>(kLanes, extent.elements - first);
      const float largest = values[first + IndexOfMaximum(values + first, lanes)];
      reinterpret_cast<T*>(result)[first / kLanes] = Narrow<T>(largest);
    }
  };
  ForEachRepeat("BlockReduceMax", target, stride, kSteps * SizeOf(source.type), source, extent,
                true, reduce);
}

}  // namespace ascend_model
