// The product of 1 to 4 rows, as in decoding. It reads b once, from where it lies, and has the bits
// of the blocked product: lanes run across the columns, and each takes k in ascending order.
#include "kernels/multiply.h"
#include "kernels/tile.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

constexpr int kMostRows = 4;
// The sums of a piece of the result stay in the L1 cache.
constexpr Index kPieceElements = 4096;

// One thread's piece of the result, with its operands.
struct Piece {
  const SumOrder& order;
  Matrix b;
  const float* left;  // The rows of a.
  Index left_pitch;
  float* sums;  // The stack: levels of `Rows` rows. The result is left in the first.
  Index pitch;
};

// Adds a leaf to the entries that its step joins, and pushes the sum.
KITCHEN_INLINE void push(const SumOrder& order, const SumOrder::Step& step, Vec leaf, float* stack,
                         Index level_size) {
  Vec sum = order.node(leaf);
  for (int level = step.height - 1; level >= step.level(); --level) {
    sum = order.node(load(stack + level * level_size) + sum);
  }
  keep(stack + step.level() * level_size, sum);
}

// For a b whose columns are runs of memory, as in the weight of `linear`. A vector of them is
// transposed in registers.
template <int Rows, class T>
[[gnu::noinline]] void multiply_across(const Piece& piece) {
  constexpr Index kStep = kColumnsAcross<T>;
  const Matrix b = piece.b;
  const Index length = b.rows.size;
  const float* const left = piece.left;
  const Index left_pitch = piece.left_pitch;

  for (Index first = 0; first < b.columns.size; first += Vec::kSize) {
    const T* columns[Vec::kSize];
    for (Index lane = 0; lane < Vec::kSize; ++lane) {
      const Index column = smaller(first + lane, b.columns.size - 1);
      columns[lane] = reinterpret_cast<const T*>(b.data + b.columns[column]);
    }
    // The hardware cannot follow so many streams. So the next columns are fetched as one stream.
    const T* ahead = columns[Vec::kSize - 1] + length;

    for (const SumOrder::Step& step : piece.order) {
      Tile<Rows> tile{};
      Index k = step.begin;
      for (const Index end = step.end; k + kStep <= end; k += kStep) {
        unrolled<kStep * Vec::kSize * sizeof(T) / 64>([&](int line) KITCHEN_LAMBDA {
          simd::prefetch(ahead + k * Vec::kSize + line * 64 / sizeof(T));
        });
        unrolled<2>([&](int half) KITCHEN_LAMBDA {
          for_each_column(
              columns + half * simd::kLanes, k, [&](int i, simd::Register x) KITCHEN_LAMBDA {
                tile.each([&](Index row, Vec& sum) KITCHEN_LAMBDA {
                  simd::Register& lanes = half ? sum.high : sum.low;
                  lanes = simd::fused(simd::splat(left[row * left_pitch + k + i]), x, lanes);
                });
              });
        });
      }
      if (k < step.end) {
        float tail[kStep * Vec::kSize];
        const Index start = smaller(k, length - kStep);
        pack(b.with_rows(start, kStep)
                 .with_columns(first, smaller(Vec::kSize, b.columns.size - first)),
             tail, Vec::kSize);
        for (; k < step.end; ++k) {
          tile.each([&](Index row, Vec& sum) KITCHEN_LAMBDA {
            sum = fused(left[row * left_pitch + k], load(tail + (k - start) * Vec::kSize), sum);
          });
        }
      }
      tile.each([&](Index row, Vec& sum) KITCHEN_LAMBDA {
        push(piece.order, step, sum, piece.sums + row * piece.pitch + first, Rows * piece.pitch);
      });
    }
  }
}

// Adds `Count` rows of b, from k on, to the leaf.
template <int Rows, class T, int Count>
KITCHEN_INLINE void add_rows(const Piece& piece, Index k, float* leaf) {
  const T *rows[Count], *ahead[Count];
  float factors[Count][Rows];
  unrolled<Count>([&](int i) KITCHEN_LAMBDA {
    rows[i] = reinterpret_cast<const T*>(piece.b.row(k + i));
    ahead[i] =
        reinterpret_cast<const T*>(piece.b.row(smaller(k + i + Count, piece.b.rows.size - 1)));
    unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
      factors[i][row] = piece.left[row * piece.left_pitch + k + i];
    });
  });
  for_each_vector(piece.b.columns.size, [&, pitch = piece.pitch](auto at) KITCHEN_LAMBDA {
    Tile<Rows> tile;
    tile.each([&](Index row, Vec& sum)
                  KITCHEN_LAMBDA { sum = load(leaf + row * pitch + at.index); });
    unrolled<Count>([&](int i) KITCHEN_LAMBDA {
      at.prefetch(ahead[i]);
      const Vec right = at.load(rows[i]);
      tile.each([&](Index row, Vec& sum)
                    KITCHEN_LAMBDA { sum = fused(factors[i][row], right, sum); });
    });
    tile.each([&](Index row, Vec& sum)
                  KITCHEN_LAMBDA { keep(leaf + row * pitch + at.index, sum); });
  });
}

// For a b whose rows are runs of memory. The leaf grows in the level above the stack.
template <int Rows, class T>
[[gnu::noinline]] void multiply_along(const Piece& piece) {
  const Index level_size = Rows * piece.pitch;
  float* const leaf = piece.sums + piece.order.depth * level_size;
  for (const SumOrder::Step& step : piece.order) {
    clear(leaf, level_size);
    Index k = step.begin;
    for (; k + 4 <= step.end; k += 4) {
      add_rows<Rows, T, 4>(piece, k, leaf);
    }
    for (; k < step.end; ++k) {
      add_rows<Rows, T, 1>(piece, k, leaf);
    }
    for (Index row = 0; row < level_size; row += piece.pitch) {
      for (Index at = row; at < row + piece.b.columns.size; at += Vec::kSize) {
        push(piece.order, step, load(leaf + at), piece.sums + at, level_size);
      }
    }
  }
}

bool lies_along(const Matrix& b) { return b.columns.adjacent(b.dtype); }

}  // namespace

bool has_few_rows(const Product& product, const SumOrder& order) {
  const Matrix& b = product.b;
  const bool lies_across = b.rows.adjacent(b.dtype) && b.rows.size >= kColumnsAcross<BFloat16>;
  return product.out.rows.size <= kMostRows && !order.continues && (lies_along(b) || lies_across);
}

void multiply_few_rows(const Product& product, const SumOrder& order, const Batch& batch) {
  const Index rows = product.out.rows.size;
  const Index columns = product.out.columns.size;
  const Index length = product.a.columns.size;
  const Index vectors = divide_up(columns, Vec::kSize);
  const bool along = lies_along(product.b);
  const Index widest = smaller(vectors, kPieceElements / rows / Vec::kSize / (along ? 1 : 8));

  void (*kernel)(const Piece&) = nullptr;
  with_float_type(product.b.dtype, [&]<class T>() {
    unrolled<kMostRows>([&](auto index) {
      if (index + 1 == rows) {
        kernel = along ? multiply_along<index + 1, T> : multiply_across<index + 1, T>;
      }
    });
  });

  parallel_for(
      batch.out.size * vectors, Vec::kSize * (length / 2 + 1), [&](Index begin, Index end) {
        Scratch scratch;
        const Index left_pitch = pitch_for(length);
        const Index pitch = pitch_for(widest * Vec::kSize);
        float* const left = scratch.take(rows * left_pitch);
        float* const sums = scratch.take((order.depth + 1) * rows * pitch);
        float* const spare = scratch.take(pitch);
        for (Index next = begin; next < end;) {
          const Product entry = batch.entry(product, next / vectors);
          if (next == begin || next % vectors == 0) {
            pack(entry.a, left, left_pitch);
          }
          const Index first = next % vectors * Vec::kSize;
          const Index count = smaller(columns - first, smaller(widest, end - next) * Vec::kSize);
          kernel({order, entry.b.with_columns(first, count), left, left_pitch, sums, pitch});
          for (Index row = 0; row < rows; ++row) {
            entry.finish(order, row, first, count, sums + row * pitch, spare);
          }
          next += divide_up(count, Vec::kSize);
        }
      });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
