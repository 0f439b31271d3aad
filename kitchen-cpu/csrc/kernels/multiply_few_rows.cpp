// The product of 1 to 4 rows, as in decoding. It reads b once, from where it lies, and has the bits
// of the blocked product: each lane takes k in ascending order. Here lanes run across the columns.
// multiply_by_parts.cpp is faster, for the shapes that it serves.
#include "kernels/few_rows.h"
#include "kernels/tile.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using few_rows::Piece;

// The sums of a piece of the result stay in the L1 cache.
constexpr Index kPieceElements = 4096;
// How many bytes ahead to fetch in a column. More would crowd the L1 cache.
constexpr Index kAhead = 320;

// Adds a leaf to the entries that its step joins, and pushes the sum.
KITCHEN_INLINE void push(const SumOrder& order, const SumOrder::Step& step, Vec leaf, float* stack,
                         Index level_size) {
  Vec sum = order.node(leaf);
  for (int level = step.height - 1; level >= step.level(); --level) {
    sum = order.node(load(stack + level * level_size) + sum);
  }
  keep(stack + step.level() * level_size, sum);
}

// One leaf of as many columns as a register has lanes, for a b whose columns are runs of memory.
template <int Rows, class T>
class Chains {
 public:
  static constexpr Index kStep = kColumnsAcross<T>;

  KITCHEN_INLINE Chains(const Piece& piece, const T* const* columns, const SumOrder::Step& step)
      : columns_(columns), left_(piece.left), k_(step.begin), end_(step.end) {
    unrolled<Rows>([&](int row) KITCHEN_LAMBDA { sums_[row] = simd::splat(0.0f); });
  }

  KITCHEN_INLINE Index steps_left() const { return (end_ - k_) / kStep; }

  KITCHEN_INLINE void advance() {
    // Four steps use a cache line of each column, so each step asks for a quarter of the next.
    constexpr int kQuarter = simd::kLanes / 4;
    const T* const* const turn = columns_ + (k_ / kStep & 3) * kQuarter;
    unrolled<kQuarter>([&](int i)
                           KITCHEN_LAMBDA { simd::prefetch(turn[i] + k_ + kAhead / sizeof(T)); });
    for_each_column(columns_, k_, [&](int i, simd::Register x) KITCHEN_LAMBDA { add(k_ + i, x); });
    k_ += kStep;
  }

  // Takes the last elements from a step that lies within the `length` of the columns.
  KITCHEN_INLINE void finish(Index length, float* leaf) {
    while (k_ + kStep <= end_) {
      advance();
    }
    if (k_ < end_) {
      simd::Register tail[kStep];
      const Index start = smaller(k_, length - kStep);
      for_each_column(columns_, start,
                      [&](int i, simd::Register x) KITCHEN_LAMBDA { tail[i] = x; });
      for (; k_ < end_; ++k_) {
        add(k_, tail[k_ - start]);
      }
    }
    unrolled<Rows>([&](int row)
                       KITCHEN_LAMBDA { simd::keep(leaf + row * Vec::kSize, sums_[row]); });
  }

 private:
  KITCHEN_INLINE void add(Index k, simd::Register x) {
    unrolled<Rows>([&](int row) KITCHEN_LAMBDA {
      sums_[row] = simd::fused(simd::splat(left_[k * Rows + row]), x, sums_[row]);
    });
  }

  const T* const* columns_;
  const float* left_;
  Index k_, end_;
  simd::Register sums_[Rows];
};

// For a b whose columns are runs of memory, as in the weight of `linear`.
//
// Each lane works through its own run of columns, which makes long streams for the memory. Columns
// often lie a multiple of 4 KiB apart and so share a set of the L1 cache, which holds 8 lines. So
// the upper lanes work one leaf ahead of the lower.
template <int Rows, class T>
[[gnu::noinline]] void multiply_across(const Piece& piece) {
  constexpr Index kLeafSize = Rows * Vec::kSize;
  const Matrix& b = piece.b;
  const SumOrder::Step* const steps = piece.order.begin();
  const Index count = piece.order.end() - steps;
  const Index run = divide_up(b.columns.size, Vec::kSize);
  Scratch scratch;
  float* const leaves = scratch.take(count * kLeafSize);
  float* const stack = scratch.take(piece.order.depth * Vec::kSize);

  for (Index byte = 0; byte < kAhead; byte += 64) {
    for (Index column = 0; column < b.columns.size; column += run) {
      simd::prefetch(b.data + b.columns[column] + byte);
    }
  }
  for (Index first = 0; first < run; ++first) {
    const T* columns[Vec::kSize];
    for (Index lane = 0; lane < Vec::kSize; ++lane) {
      const Index column = smaller(lane * run + first, b.columns.size - 1);
      columns[lane] = reinterpret_cast<const T*>(b.data + b.columns[column]);
    }
    for (Index index = 0; index < count; ++index) {
      const Index next = index + 1 < count ? index + 1 : 0;
      Chains<Rows, T> lower(piece, columns, steps[index]);
      Chains<Rows, T> upper(piece, columns + simd::kLanes, steps[next]);
      for (Index left = smaller(lower.steps_left(), upper.steps_left()); left > 0; --left) {
        lower.advance();
        upper.advance();
      }
      lower.finish(b.rows.size, leaves + index * kLeafSize);
      upper.finish(b.rows.size, leaves + next * kLeafSize + simd::kLanes);
    }
    for (Index row = 0; row < Rows; ++row) {
      for (Index index = 0; index < count; ++index) {
        const Vec leaf = load(leaves + index * kLeafSize + row * Vec::kSize);
        push(piece.order, steps[index], leaf, stack, Vec::kSize);
      }
      for (Index lane = 0; lane < Vec::kSize; ++lane) {
        piece.sums[row * piece.pitch + lane * run + first] = stack[lane];
      }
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
    unrolled<Rows>([&](int row)
                       KITCHEN_LAMBDA { factors[i][row] = piece.left[(k + i) * Rows + row]; });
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

// Cuts each row of `a` into equal parts, and writes the columns of all those one after another.
void interleave(const Matrix& a, Index parts, float* target) {
  const Index rows = a.rows.size, length = a.columns.size / parts, lines = rows * parts;
  if (lines == 1) {
    return pack(a, target, 0);
  }
  Scratch scratch;
  float* const row = scratch.take(pitch_for(a.columns.size));
  for (Index index = 0; index < rows; ++index) {
    pack(a.with_rows(index, 1), row, 0);
    for (Index part = 0; part < parts; ++part) {
      for (Index k = 0; k < length; ++k) {
        target[k * lines + index * parts + part] = row[part * length + k];
      }
    }
  }
}

bool lies_along(const Matrix& b) { return b.columns.adjacent(b.dtype); }

}  // namespace

bool has_few_rows(const Product& product, const SumOrder& order) {
  const Matrix& b = product.b;
  const bool lies_across = b.rows.adjacent(b.dtype) && b.rows.size >= kColumnsAcross<BFloat16>;
  const bool are_few = product.out.rows.size <= few_rows::kMostRows;
  return are_few && !order.continues && (lies_along(b) || lies_across);
}

void multiply_few_rows(const Product& product, const SumOrder& order, const Batch& batch) {
  const Index rows = product.out.rows.size;
  const Index columns = product.out.columns.size;
  const Index length = product.a.columns.size;
  const Index vectors = divide_up(columns, Vec::kSize);
  const bool along = lies_along(product.b);
  const Index widest = smaller(vectors, kPieceElements / rows / Vec::kSize);

  const auto by_columns = [=]<int Rows, class T>() {
    return along ? multiply_along<Rows, T> : multiply_across<Rows, T>;
  };
  const auto by_parts = along ? nullptr : few_rows::by_parts(rows, product.b, order);
  const auto kernel = by_parts ? by_parts : few_rows::kernel_for(rows, product.b.dtype, by_columns);

  parallel_for(batch.out.size * vectors, Vec::kSize * (length + 1), [&](Index begin, Index end) {
    Scratch scratch;
    const Index pitch = pitch_for(widest * Vec::kSize);
    float* const left = scratch.take(pitch_for(rows * length));
    float* const sums = scratch.take((order.depth + 1) * rows * pitch);
    float* const spare = scratch.take(pitch);
    for (Index next = begin; next < end;) {
      const Product entry = batch.entry(product, next / vectors);
      if (next == begin || next % vectors == 0) {
        interleave(entry.a, by_parts ? kParts : 1, left);
      }
      const Index first = next % vectors * Vec::kSize;
      const Index most = smaller(smaller(widest, end - next), vectors - next % vectors);
      // An odd run keeps the lanes' streams from lying a multiple of 4 KiB apart, if anything does.
      const Index run = along || by_parts ? most : (most - 1) | 1;
      const Index count = smaller(columns - first, run * Vec::kSize);
      kernel({order, entry.b.with_columns(first, count), left, sums, pitch});
      for (Index row = 0; row < rows; ++row) {
        entry.finish(order, row, first, count, sums + row * pitch, spare);
      }
      next += run;
    }
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
