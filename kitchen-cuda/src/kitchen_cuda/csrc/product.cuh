// out = fma(a @ b + 0, alpha, beta * c), or (a @ b + 0) * alpha without c. det_gemm adds no 0.
//
// The order of the sum is a program for a stack. A leaf is one chain in registers. It is then added
// to some of the top entries, and pushed. The stack lies in local memory, since a thread touches it
// only once a leaf.
#pragma once

#include "sum_order.cuh"
#include "tile.cuh"

namespace kitchen::gpu {

// The rows of `lines` run along k, or else across it. Those of all batch entries follow each other.
struct Operand {
  Tensor lines;
  Index lines_in_entry;  // 0 if all entries share them.
  bool along_k;
};

struct Product {
  Operand a, b;
  Tensor c, out;
  Tensor carry;  // The sum so far of the one part, which the leaves go on with.
  Index rows, columns, depth, parts;
  float alpha, beta;

  KITCHEN_INLINE float result(float sum, Row<Any> addend, Index column) const {
    return addend ? fused(sum, alpha, addend[column] * beta) : sum * alpha;
  }
};

struct Leaf {
  int begin, end;
  int joins;  // With so many entries of the stack.
  bool last;
};

// The order of sum_order.cuh.
class InParts {
 public:
  static constexpr int kStackDepth = 4;
  static constexpr bool kKeepsMinusZero = false;

  KITCHEN_INLINE Leaf next(const Product& call, int begin) {
    const int edge = static_cast<int>((part_ + 1) * call.depth / call.parts);
    Leaf leaf{begin, smaller(begin + kLeafLength, edge), goes_on_ || call.carry.present(), false};
    goes_on_ = leaf.end < edge;
    if (!goes_on_) {
      for (int path = part_++; path % 2; path /= 2) {
        ++leaf.joins;
      }
      leaf.last = part_ == call.parts;
    }
    return leaf;
  }

  using Kept = Raw<16>;
  KITCHEN_INLINE static Lanes<4> node(Lanes<4> sum) { return sum; }
  KITCHEN_INLINE static Lanes<4> restored(Kept kept) { return widened<float, 4>(kept); }
  KITCHEN_INLINE static Kept kept(Lanes<4> sum) {
    return {to_bits(sum[0]), to_bits(sum[1]), to_bits(sum[2]), to_bits(sum[3])};
  }

 private:
  int part_ = 0;
  bool goes_on_ = false;
};

// The tree of det_gemm: a list of leaves of 32 splits in the middle, and each node is rounded.
class Halving {
 public:
  static constexpr int kStackDepth = 26;  // Enough for the largest K.
  static constexpr bool kKeepsMinusZero = true;

  KITCHEN_INLINE Leaf next(const Product& call, int begin) {
    const int depth = static_cast<int>(call.depth);
    int joins = 0;
    for (int index = begin / kLeaf, leaves = (depth + kLeaf - 1) / kLeaf; leaves > 1;) {
      const bool left = index < leaves / 2;
      joins = left ? 0 : joins + 1;
      index -= left ? 0 : leaves / 2;
      leaves = left ? leaves / 2 : leaves - leaves / 2;
    }
    return {begin, smaller(begin + kLeaf, depth), joins, begin + kLeaf >= depth};
  }

  using Kept = Raw<8>;
  KITCHEN_INLINE static Lanes<4> node(Lanes<4> sum) { return restored(kept(sum)); }
  KITCHEN_INLINE static Lanes<4> restored(Kept kept) { return widened<BFloat16, 4>(kept); }
  KITCHEN_INLINE static Kept kept(Lanes<4> sum) { return narrowed<BFloat16>(sum); }

 private:
  static constexpr int kLeaf = 32;
};

// Brings one operand into panels, eight elements for each thread.
template <int Depth, int Size>
class Loader {
 public:
  static_assert(Depth * Size == 8 * kTileThreads);

  // The panel holds the rows or columns from `first`, of which there are `count` in all.
  KITCHEN_INLINE Loader(const Operand& operand, Index entry, Index first, Index count)
      : operand_(operand) {
    const Index line = entry * operand.lines_in_entry, own = first + place();
    present_ = static_cast<int>(smaller<Index>(8, count - own));
    const auto start = Row<Any>::of(operand.lines, line + (operand.along_k && own < count) * own);
    data_ = start.address(operand.along_k ? 0 : own);
  }

  // The panel starts at k = `first`. Only the terms of the leaf are read, and the others are zeros.
  KITCHEN_INLINE void fetch(int first, const Leaf& leaf) {
    const int k = first + depth();
    Row<Any> line = Row<Any>::at_offset(operand_.lines, 0);
    line.data = data_;
    int begin = leaf.begin - k, end = present_ > 0 ? leaf.end - k : 0;
    if (!operand_.along_k) {
      end = begin <= 0 && end > 0 ? present_ : 0;
      begin = 0;
      line = line.moved(end > 0 ? row_offset(operand_.lines, k) : 0);
    }
    fetched_ = Fetched::from(line, operand_.along_k ? k : 0, begin, end);
  }

  // From `terms` on, it puts -0. Times the other operand's +0, that leaves even a sum of -0 alone.
  KITCHEN_INLINE void put(Panel<Depth, Size>& panel, int terms = Depth) const {
    Lanes<8> values = fetched_.as(operand_.lines.dtype);
    if (terms < Depth) {
      const auto exists = [&](int i) { return depth() + (operand_.along_k ? i : 0) < terms; };
      values = Lanes<8>::of([&](int i) { return exists(i) ? values[i] : -0.0f; });
    }
    if (operand_.along_k) {
      panel.put_down(depth(), place(), values);
    } else {
      panel.put_across(depth(), place(), values);
    }
  }

 private:
  // Where this thread's elements start in the panel.
  KITCHEN_INLINE int depth() const {
    return operand_.along_k ? threadIdx.x % (Depth / 8) * 8 : threadIdx.x / (Size / 8);
  }
  KITCHEN_INLINE int place() const {
    return operand_.along_k ? threadIdx.x / (Depth / 8) : threadIdx.x % (Size / 8) * 8;
  }

  const Operand& operand_;
  char* data_;
  int present_;
  Fetched fetched_;
};

// A block makes a square of the result. While it multiplies one pair of panels, the next is on its
// way into registers, and then goes into the other pair.
template <int Size, class Order>
KITCHEN_INLINE void product(const Product& call) {
  constexpr int kDepth = 8 * kTileThreads / Size;
  using Sums = Tile<Size>;
  __shared__ Panel<kDepth, Size> left[2], right[2];
  alignas(16) typename Order::Kept stack[Order::kStackDepth][Sums::kRows][Sums::kGroups];

  Index entry = blockIdx.x;
  const Index top = take_digit(entry, (call.rows - 1) / Size + 1) * Size;
  const Index side = take_digit(entry, (call.columns - 1) / Size + 1) * Size;
  // Calls `body(row, first column, entry of the stack)` for this thread's share of the result.
  const auto each_result = [&](auto body) {
#pragma unroll 1
    for (int index = 0; index < Sums::kRows * Sums::kGroups; ++index) {
      const int row = index / Sums::kGroups, group = index % Sums::kGroups;
      const Index i = top + row / 4 * kTileSide + tile_row() + row % 4;
      const Index j = side + group * kTileSide + tile_column();
      if (i < call.rows && j < call.columns) {
        body(entry * call.rows + i, j, stack[0][row][group]);
      }
    }
  };
  int height = call.carry.present();
  if (height > 0) {
    each_result([&](Index row, Index first, auto& kept) {
      const auto carry = Row<float>::of(call.carry, row);
      kept = Order::kept(
          Lanes<4>::of([&](int i) { return first + i < call.columns ? carry[first + i] : 0.0f; }));
    });
  }

  Loader<kDepth, Size> a(call.a, entry, top, call.rows), b(call.b, entry, side, call.columns);
  const bool has_results = top + tile_row() < call.rows && side + tile_column() < call.columns;
  Order order;
  Leaf leaf = order.next(call, 0);
  Sums sums{};
  a.fetch(0, leaf), b.fetch(0, leaf);
  for (int first = 0, buffer = 0, done = false; !done; buffer ^= 1) {
    a.put(left[buffer], Order::kKeepsMinusZero ? leaf.end - first : kDepth);
    b.put(right[buffer]);
    __syncthreads();
    first += kDepth;
    const bool ends_leaf = first >= leaf.end;
    int joins = leaf.joins;
    done = ends_leaf && leaf.last;
    if (!done) {
      if (ends_leaf) {
        leaf = order.next(call, leaf.end);
        first = leaf.begin / 8 * 8;  // So that loads stay aligned.
      }
      a.fetch(first, leaf), b.fetch(first, leaf);
    }
    if (has_results) {
      sums.add_products(left[buffer], right[buffer]);
    }
    if (ends_leaf && has_results) {
      for (; joins > 0; --joins) {
        --height;
        Sums::each([&](int row, int group) {
          Lanes<4>& sum = sums.sums[row][group];
          sum = Order::restored(stack[height][row][group]) + Order::node(sum);
        });
      }
      Sums::each([&](int row, int group) {
        stack[height][row][group] = Order::kept(sums.sums[row][group]);
      });
      ++height;
      sums = {};
    }
  }

  each_result([&](Index row, Index first, auto kept) {
    const Lanes<4> sum = Order::restored(kept) + (Order::kKeepsMinusZero ? -0.0f : 0.0f);
    const auto c = Row<Any>::of(call.c, row);
    const auto result = [&](int i) {
      return call.result(sum[i], c, smaller(first + i, call.columns - 1));
    };
    store_within(Row<Any>::of(call.out, row), first, call.columns, Lanes<4>::of(result));
  });
}

constexpr int kFewRows = 4;

// For decoding, where reading b is the limit. A block takes 32 columns and up to four rows, with a
// warp for each part. Both operands run along k, and every part starts at a multiple of 8.
template <class T>
KITCHEN_INLINE void few_rows(const Product& call) {
  constexpr int kLoads = 16 / sizeof(T);  // A cache line for each thread.
  __shared__ float parts[kParts][kFewRows][kWarp];
  const int part = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  Index entry = blockIdx.x;
  const Index top = take_digit(entry, (call.rows - 1) / kFewRows + 1) * kFewRows;
  const Index column = take_digit(entry, (call.columns - 1) / kWarp + 1) * kWarp + lane;
  const int rows = static_cast<int>(smaller<Index>(kFewRows, call.rows - top));
  const auto line = [&](const Operand& operand, Index index, Index count) {
    return Row<T>::of(operand.lines, entry * operand.lines_in_entry + smaller(index, count - 1));
  };
  const Row<T> b = line(call.b, column, call.columns);
  Row<T> a[kFewRows];
  unrolled<kFewRows>([&](int row) { a[row] = line(call.a, top + row, call.rows); });

  const int length = static_cast<int>(call.depth / call.parts), edge = (part + 1) * length;
  Lanes<kFewRows> total = 0.0f;
  for (int begin = part * length; begin < edge; begin += kLeafLength) {
    const int end = smaller(begin + kLeafLength, edge);
    Lanes<kFewRows> leaf = 0.0f;
    for (int first = begin; first < end; first += 8 * kLoads) {
      Raw<8 * sizeof(T)> fetched[kLoads];
      unrolled<kLoads>([&](int load) {
        fetched[load] = Raw<8 * sizeof(T)>::load(b.address(smaller(first + 8 * load, end - 8)));
      });
      unrolled<kLoads>([&](int load) {
        const At<8> at{first + 8 * load};
        const Lanes<8> weights = widened<T, 8>(fetched[load]);
        unrolled<kFewRows>([&](int row) {
          if (at.index < end && row < rows) {
            const Lanes<8> x = a[row](at);
            unrolled<8>([&](int k) { leaf.lane[row] = fused(x[k], weights[k], leaf[row]); });
          }
        });
      });
    }
    total = total + leaf;
  }

  unrolled<kFewRows>([&](int row) { parts[part][row][lane] = total[row]; });
  __syncthreads();
  for (int row = part; row < rows && column < call.columns; row += call.parts) {
    const auto p = [&](int index) { return index < call.parts ? parts[index][row][lane] : 0.0f; };
    const float sum = ((p(0) + p(1)) + (p(2) + p(3))) + ((p(4) + p(5)) + (p(6) + p(7)));
    const Index number = entry * call.rows + top + row;
    Row<Any>::of(call.out, number)
        .store(At<1>{column}, call.result(sum + 0.0f, Row<Any>::of(call.c, number), column));
  }
}

}  // namespace kitchen::gpu
