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

// Sums the parts of the columns of `Vectors` vectors, and meanwhile fetches as many later ones.
template <int Rows, int Vectors, class T>
KITCHEN_INLINE void sum_parts(const T* const* columns, const T* const* later, const float* left,
                              Index length, Vec (&totals)[Vectors][Rows]) {
  constexpr Index kStep = kColumnsAcross<T>;
  constexpr int kLinesInStep = kParts * kStep * sizeof(T) / kLine;
  constexpr int kChains = 2 * Vectors, kLines = Vectors * kColumns * kLinesInStep;
  const auto each = [](auto body) KITCHEN_LAMBDA {
    unrolled<Vectors * Rows>([&](int i) KITCHEN_LAMBDA { body(i / Rows, i % Rows); });
  };
  each([&](int vector, int row) KITCHEN_LAMBDA { totals[vector][row] = 0.0f; });
  for (Index k = 0; k < length;) {
    Vec leaves[Vectors][Rows];
    each([&](int vector, int row) KITCHEN_LAMBDA { leaves[vector][row] = 0.0f; });
    for (const Index end = smaller(k + kLeafLength, length); k < end; k += kStep) {
      unrolled<kChains>([&](auto chain) KITCHEN_LAMBDA {
        unrolled<kLines>([&](int i) KITCHEN_LAMBDA {
          if (i * kChains / kLines == chain) {
            simd::prefetch(later[i / kLinesInStep] + kParts * k +
                           i % kLinesInStep * kLine / sizeof(T));
          }
        });
        const T* lanes[simd::kLanes];
        unrolled<simd::kLanes>([&](int i) KITCHEN_LAMBDA {
          const int lane = chain * simd::kLanes + i;
          lanes[i] = columns[lane / kParts] + k + lane % kParts * length;
        });
        for_each_column(lanes, 0, [&](int i, simd::Register x) KITCHEN_LAMBDA {
          unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
            const Vec factors = repeat_eight(left + ((k + i) * Rows + row) * kParts);
            Vec& leaf = leaves[chain / 2][row];
            simd::Register& sum = chain % 2 ? leaf.high : leaf.low;
            sum = simd::fused(chain % 2 ? factors.high : factors.low, x, sum);
          });
        });
      });
    }
    each([&](int vector, int row)
             KITCHEN_LAMBDA { totals[vector][row] = totals[vector][row] + leaves[vector][row]; });
  }
}

template <int Rows, int Vectors, class T>
void multiply_by_parts(const Piece& piece) {
  constexpr int kAtOnce = Vectors * kColumns;
  const Matrix b = piece.b;
  const Index column_bytes = b.rows.size * sizeof(T);
  const Index ahead = round_up(divide_up(kAhead, column_bytes), kAtOnce);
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
    for (int group = 0; group < kParts; group += Vectors) {
      const T *columns[kAtOnce], *later[kAtOnce];
      unrolled<kAtOnce>([&](int i) KITCHEN_LAMBDA {
        columns[i] = column(first + group * kColumns + i);
        later[i] = column(first + group * kColumns + i + ahead);
      });
      Vec totals[Vectors][Rows];
      sum_parts(columns, later, piece.left, b.rows.size / kParts, totals);
      unrolled<Vectors * Rows>([&](int i) KITCHEN_LAMBDA {
        parts[i % Rows][group + i / Rows] = totals[i / Rows][i % Rows];
      });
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
#if defined(KITCHEN_IS_AVX2)
  // Here two chains wait for the latency of fma, so there are four. The parts of as many longer
  // columns would crowd a few sets of the L1 cache.
  if (rows == 1 && b.dtype == DType::kBFloat16 && length <= 4096) {
    return multiply_by_parts<1, 2, BFloat16>;
  }
#endif
  return kernel_for(rows, b.dtype,
                    []<int Rows, class T>() { return multiply_by_parts<Rows, 1, T>; });
}

}  // namespace kitchen::cpu::KITCHEN_ISA::few_rows
