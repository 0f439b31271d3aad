// The product of 1 to 4 rows with the weight of `linear`, for a K of eight equal parts.
//
// The parts are independent sums, so each takes a lane: a vector works on all parts of a few
// columns, and the parts are joined at the end. The weight is thus read from front to back, which
// memory serves much faster than a stream for each lane.
#include "kernels/few_rows.h"
#include "simd/eights.h"

namespace kitchen::cpu::KITCHEN_ISA::few_rows {
namespace {

static_assert(kParts == 8);

constexpr int kColumns = Vec::kSize / kParts;
constexpr Index kLine = 64;
// The columns that are fetched lie at least this many bytes ahead.
constexpr Index kAhead = 4096;

// Sums the parts of `kColumns` columns, and meanwhile fetches as many later ones.
template <int Rows, class T>
KITCHEN_INLINE void sum_parts(const T* const (&columns)[kColumns],
                              const T* const (&later)[kColumns], const float* left, Index length,
                              Vec (&totals)[Rows]) {
  constexpr Index kStep = kColumnsAcross<T>;
  constexpr int kLinesInStep = kParts * kStep * sizeof(T) / kLine;
  unrolled<Rows>([&](int row) KITCHEN_LAMBDA { totals[row] = 0.0f; });
  for (Index k = 0; k < length;) {
    Vec leaves[Rows];
    unrolled<Rows>([&](int row) KITCHEN_LAMBDA { leaves[row] = 0.0f; });
    for (const Index end = smaller(k + kLeafLength, length); k < end; k += kStep) {
      unrolled<2>([&](auto half) KITCHEN_LAMBDA {
        unrolled<kColumns * kLinesInStep>([&](int i) KITCHEN_LAMBDA {
          if (i * 2 / (kColumns * kLinesInStep) == half) {
            simd::prefetch(later[i / kLinesInStep] + kParts * k +
                           i % kLinesInStep * kLine / sizeof(T));
          }
        });
        const T* lanes[simd::kLanes];
        unrolled<simd::kLanes>([&](int i) KITCHEN_LAMBDA {
          const int lane = half * simd::kLanes + i;
          lanes[i] = columns[lane / kParts] + k + lane % kParts * length;
        });
        for_each_column(lanes, 0, [&](int i, simd::Register x) KITCHEN_LAMBDA {
          unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
            const Vec factors = repeat_eight(left + ((k + i) * Rows + row) * kParts);
            simd::Register& sum = half ? leaves[row].high : leaves[row].low;
            sum = simd::fused(half ? factors.high : factors.low, x, sum);
          });
        });
      });
    }
    unrolled<Rows>([&](int row) KITCHEN_LAMBDA { totals[row] = totals[row] + leaves[row]; });
  }
}

template <int Rows, class T>
void multiply_by_parts(const Piece& piece) {
  const Matrix b = piece.b;
  const Index column_bytes = b.rows.size * sizeof(T);
  const Index ahead = round_up(divide_up(kAhead, column_bytes), kColumns);
  const auto column = [&](Index index) KITCHEN_LAMBDA {
    return reinterpret_cast<const T*>(b.data + b.columns[smaller(index, b.columns.size - 1)]);
  };
  for (Index index = 0; index < ahead; ++index) {
    for (Index at = 0; at < b.rows.size; at += kLine / sizeof(T)) {
      simd::prefetch(column(index) + at);
    }
  }
  for (Index first = 0; first < b.columns.size; first += Vec::kSize) {
    Vec parts[Rows][kParts];
#pragma GCC unroll 1
    for (int group = 0; group < kParts; ++group) {
      const T *columns[kColumns], *later[kColumns];
      unrolled<kColumns>([&](int i) KITCHEN_LAMBDA {
        columns[i] = column(first + group * kColumns + i);
        later[i] = column(first + group * kColumns + i + ahead);
      });
      Vec totals[Rows];
      sum_parts(columns, later, piece.left, b.rows.size / kParts, totals);
      unrolled<Rows>([&](int row) KITCHEN_LAMBDA { parts[row][group] = totals[row]; });
    }
    for (Index row = 0; row < Rows; ++row) {
      keep(piece.sums + row * piece.pitch + first, sum_eights(parts[row]));
    }
  }
}

}  // namespace

Kernel* by_parts(Index rows, const Matrix& b, const SumOrder& order) {
  const Index length = b.rows.size;
  if (!order.has_all_parts || !b.rows.adjacent(b.dtype) || length == 0 ||
      length % (kParts * kColumnsAcross<BFloat16>) != 0) {
    return nullptr;
  }
  return kernel_for(rows, b.dtype, []<int Rows, class T>() { return multiply_by_parts<Rows, T>; });
}

}  // namespace kitchen::cpu::KITCHEN_ISA::few_rows
