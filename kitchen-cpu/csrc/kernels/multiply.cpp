// The blocked product. A task makes one block of the result, over all of k.
//
// It takes the leaves of the sum a span at a time. For each span it packs b into panels that stay
// in the L2 cache, and then takes a few rows of a at a time through all the panels. The entries of
// the order's stack that outlive a span are kept for the whole block, and the others for one tile.
#include "kernels/multiply.h"

#include "kernels/result_blocks.h"
#include "kernels/tile.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using Step = SumOrder::Step;

// A span of b is 288 KiB, which leaves room in an L2 cache of 512. 288 is four leaves of K = 576.
constexpr Index kSpanLength = 288;
// The rows of a block times the depth of the stack. This many keep the scratch under 5 MiB.
constexpr Index kStackRows = 4096;
// Rows of a are packed in groups. Those that lie along k stay in the L1 cache. Transposed ones need
// whole vectors, and use most of each cache line.
constexpr Index kGroupAlong = 2 * kTileRows;
constexpr Index kGroupAcross = 96;
// The next span of b is fetched during so many rows. Earlier, it would crowd this one out.
constexpr Index kRowsAhead = 48;

constexpr Index kLeftPitch = pitch_for(kSpanLength);
constexpr Index kSumPitch = pitch_for(kBlockColumns);

struct Span {
  const Step *begin, *end;

  // The longest run of steps from `begin` that fits.
  Span(const Step* begin, const Step* limit) : begin(begin), end(begin) {
    while (end < limit && end->end - begin->begin <= kSpanLength) {
      ++end;
    }
  }

  Index first() const { return begin->begin; }
  Index length() const { return end[-1].end - first(); }
};

// A step, with the places of its sums. Each is an offset into the stack, and a mask that says
// whether the tile's own offset adds to it.
struct Instruction {
  struct Place {
    Index offset;
    Index tile_mask;
  };

  Index begin, length;
  const Place *joins, *target;  // The joins end at the target.
};

class Worker {
 public:
  Worker(const SumOrder& order, Index block_rows)
      : order_(order),
        level_size_(round_up(block_rows, kTileStep) * kSumPitch),
        right_(scratch_.take(kBlockColumns / Vec::kSize * panel_size(kSpanLength))),
        left_(scratch_.take(kGroupAcross * kLeftPitch)),
        spare_(scratch_.take(kSumPitch)),
        instructions_(scratch_.take<Instruction>(kSpanLength)),
        places_(scratch_.take<Instruction::Place>(2 * kSpanLength + order.depth)),
        stack_(scratch_.take(kept_start() + order.depth * level_size_)) {}

  void run(const Product& block) {
    if (order_.continues) {
      pack(block.out, stack_ + kept_start(), kSumPitch);
    }
    for (Span span(order_.begin(), order_.end()); span.begin != order_.end();) {
      const Span next(span.end, order_.end());
      run_span(block, span, next);
      span = next;
    }
  }

 private:
  static constexpr Index kStrip = kTileRows * kSumPitch;

  // The stack starts with the finished sums of one row of tiles, and then one tile for each level.
  Index kept_start() const { return (order_.depth + 1) * kStrip; }

  void compile(const Span& span) {
    const auto kept = [&](int level) {
      return Instruction::Place{kept_start() + level * level_size_, ~Index{0}};
    };
    const auto passing = [](int level) { return Instruction::Place{(level + 1) * kStrip, 0}; };
    int inherited = span.begin->height;  // The levels below this are from an earlier span.
    Instruction::Place* place = places_;
    for (const Step* step = span.begin; step < span.end; ++step) {
      const Instruction::Place* const joins = place;
      for (int level = step->height - 1; level >= step->level(); --level) {
        *place++ = level < inherited ? kept(level) : passing(level);
      }
      inherited = static_cast<int>(smaller(inherited, step->level()));
      bool outlives = true;
      for (const Step* later = step + 1; outlives && later < span.end; ++later) {
        outlives = later->level() > step->level();
      }
      *place = outlives ? kept(step->level()) : passing(step->level());
      instructions_[step - span.begin] = {step->begin - span.first(), step->end - step->begin,
                                          joins, place++};
    }
    count_ = span.end - span.begin;
    finishes_ = span.end == order_.end();
  }

  void run_span(const Product& block, const Span& span, const Span& next) {
    const Index rows = block.out.rows.size;
    const Index columns = block.out.columns.size;
    const Index group_rows = block.a.columns.adjacent(block.a.dtype) ? kGroupAlong : kGroupAcross;
    const auto tiles_in = [&](Index count) {
      return divide_up(count, kTileRows) * divide_up(columns, Vec::kSize);
    };
    const auto left = [&](const Span& span, Index first) {
      const Index count = smaller(group_rows, rows - first);
      return block.a.with_rows(first, count).with_columns(span.first(), span.length());
    };
    bool fetches_next = false;
    compile(span);
    panel_size_ = panel_size(span.length());
    pack_panels(block.b.with_rows(span.first(), span.length()), right_, span.length());

    for (Index group = 0; group < rows; group += group_rows) {
      const Index count = smaller(group_rows, rows - group);
      pack(left(span, group), left_, kLeftPitch);
      clear(left_ + count * kLeftPitch, (round_up(count, kTileStep) - count) * kLeftPitch);

      if (group + count < rows) {
        next_left_ = {left(span, group + count), tiles_in(count)};
      } else if (!finishes_) {
        next_left_ = {left(next, 0), tiles_in(count)};
      }

      for_each_tile(count, [&]<int Rows>(Tile<Rows>, Index first) {
        const float* const strip = left_ + first * kLeftPitch;
        const Index rows_left = rows - group - first;
        if (finishes_) {
          upcoming_ = {block.out.with_rows(group + first, smaller(Rows, rows_left)), tiles_in(1)};
        } else if (rows_left <= kRowsAhead && !std::exchange(fetches_next, true)) {
          upcoming_ = {block.b.with_rows(next.first(), next.length()), tiles_in(rows_left)};
        }
        order_.rounds ? run_strip<Rows, BFloat16>(strip, group + first, columns)
                      : run_strip<Rows, float>(strip, group + first, columns);
        for (Index row = 0; finishes_ && row < smaller(Rows, count - first); ++row) {
          block.finish(order_, group + first + row, 0, columns, stack_ + row * kSumPitch, spare_);
        }
      });
    }
  }

  // Runs a span for one row of tiles. Each node of the sum is rounded to the type Node.
  template <int Rows, class Node>
  [[gnu::noinline]] void run_strip(const float* left, Index first_row, Index columns) {
    const Instruction* const last = instructions_ + count_ - 1;
    const float* right = right_;
    for (Index column = 0; column < columns; column += Vec::kSize, right += panel_size_) {
      const auto address =
          [stack = stack_, tile = first_row * kSumPitch + column](const Instruction::Place* place)
              KITCHEN_LAMBDA { return stack + place->offset + (tile & place->tile_mask); };
      next_left_.step();
      upcoming_.step();
      for (const Instruction* step = instructions_; step <= last; ++step) {
        float* const target = finishes_ && step == last ? stack_ + column : address(step->target);
        Tile<Rows> tile{};
        for (const Instruction::Place* place = step->joins; place <= step->target; ++place) {
          if (place->tile_mask) {
            tile.each([sums = address(place)](Index row, Vec&)
                          KITCHEN_LAMBDA { Whole{row * kSumPitch}.prefetch(sums); });
          }
        }
        tile.template add_products<kLeftPitch>(
            {left + step->begin, 1, right + step->begin * Vec::kSize, Vec::kSize, step->length});
        tile.each([](Index, Vec& sum) KITCHEN_LAMBDA { sum = round_to<Node>(sum); });
        for (const Instruction::Place* place = step->joins; place < step->target; ++place) {
          tile.each([sums = address(place)](Index row, Vec& sum) KITCHEN_LAMBDA {
            sum = round_to<Node>(load(sums + row * kSumPitch) + sum);
          });
        }
        tile.each([=](Index row, Vec& sum) KITCHEN_LAMBDA { keep(target + row * kSumPitch, sum); });
      }
    }
  }

  const SumOrder& order_;
  Index level_size_;
  Scratch scratch_;
  float *right_, *left_, *spare_;
  Instruction* instructions_;
  Instruction::Place* places_;
  float* stack_;

  Index count_ = 0;
  Index panel_size_ = 0;
  bool finishes_ = false;
  Prefetcher next_left_;
  Prefetcher upcoming_;  // The next span of b, or in the last span the rows of the result.
};

}  // namespace

void Product::finish(const SumOrder& order, Index row, Index first, Index count, const float* sums,
                     float* spare) const {
  // The sign of det_gemm's zero is part of its tree.
  const float zero = order.rounds ? -0.0f : 0.0f;
  if (c.present()) {
    pack(c.with_rows(row, 1).with_columns(first, count), spare, 0);
  }
  with_float_type(out.dtype, [&, alpha = alpha, beta = beta]<class T>() {
    T* const target = reinterpret_cast<T*>(out.row(row)) + first;
    const bool adds = c.present();
    for_each_vector(count, [=](auto at) KITCHEN_LAMBDA {
      const Vec sum = at.load(sums) + zero;
      at.store(target, adds ? fused(sum, alpha, at.load(spare) * beta) : sum * alpha);
    });
  });
}

void multiply(const Product& product, const SumOrder& order, const Batch& batch) {
  const Index rows = product.out.rows.size;
  const Index columns = product.out.columns.size;
  const Index entries = batch.out.size;
  if (rows == 0 || columns == 0) {
    return;
  }
  if (has_few_rows(product, order)) {
    return multiply_few_rows(product, order, batch);
  }
  if (columns == 1 && product.out.rows.adjacent(product.out.dtype)) {  // As in a value head.
    const Product turned{product.b.transposed(),   product.a.transposed(), product.c.transposed(),
                         product.out.transposed(), product.alpha,          product.beta};
    if (has_few_rows(turned, order)) {
      return multiply_few_rows(turned, order, {batch.b, batch.a, batch.c, batch.out});
    }
  }
  const Index threads = threads_for(entries * rows * columns * (product.a.columns.size / 16 + 1));
  const Index most_rows = kStackRows / larger(order.depth, 4);
  const Blocks blocks = choose_blocks(rows, columns, entries, most_rows, threads);
  const Index per_entry = blocks.rows.count * blocks.columns.count;

  Tasks tasks(entries * per_entry);
  tasks.run(threads, [&] {
    Worker worker(order, blocks.rows.longest());
    for (Index task; tasks.take(task);) {
      const Index down = task % per_entry / blocks.columns.count;
      const Index across = task % blocks.columns.count;
      const Index top = blocks.rows.edge(down), height = blocks.rows.edge(down + 1) - top;
      const Index left = blocks.columns.edge(across),
                  width = blocks.columns.edge(across + 1) - left;
      Product block = batch.entry(product, task / per_entry);
      block.a = block.a.with_rows(top, height);
      block.b = block.b.with_columns(left, width);
      block.c = block.c.with_rows(top, height).with_columns(left, width);
      block.out = block.out.with_rows(top, height).with_columns(left, width);
      worker.run(block);
    }
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
