// The order of a product's sum, as a program for a stack. Each step makes one leaf by a chain of
// fma from +0, adds it to the top `joins` entries one after another, and pushes the result.
#pragma once

#include "kernels/column_sums.h"
#include "runtime/memory.h"

namespace kitchen::cpu::KITCHEN_ISA {

class SumOrder {
 public:
  struct Step {
    Index begin, end;
    int height;  // Of the stack, before the step.
    int joins;

    KITCHEN_INLINE int level() const { return height - joins; }
  };

  // The portable order of column_sums.h. Empty leaves are left out, which can change only the sign
  // of a zero. If some terms are absent, `places[i]` counts those present before term i.
  static SumOrder in_parts(Index length, int parts, Scratch& scratch,
                           const Index* places = nullptr) {
    SumOrder order(length / kLeafLength + parts, scratch);
    order.add_parts(length, parts, 0, parts, places);
    order.has_all_parts = parts == kParts && !places;
    return order.or_one_empty_leaf();
  }

  // More leaves of a part, whose sum so far is the first entry of the stack.
  static SumOrder continued(Index length, Scratch& scratch) {
    SumOrder order(length / kLeafLength + 1, scratch);
    order.continues = true;
    order.height_ = 1;
    for (Index begin = 0; begin == 0 || begin < length; begin += kLeafLength) {
      order.push(begin, smaller(begin + kLeafLength, length));
      order.join();
    }
    return order;
  }

  // The tree of det_gemm: a list of leaves of 32 splits in the middle, and each node is rounded.
  static SumOrder halving(Index length, Scratch& scratch) {
    SumOrder order(length / kHalvingLeaf + 1, scratch);
    order.rounds = true;
    order.add_halves(0, length);
    return order;
  }

  // What a leaf or a sum of two becomes before it is used.
  KITCHEN_INLINE Vec node(Vec sum) const { return rounds ? round_to<BFloat16>(sum) : sum; }

  KITCHEN_INLINE const Step* begin() const { return steps_; }
  KITCHEN_INLINE const Step* end() const { return steps_ + count_; }

  int depth = 1;  // The most entries that the stack holds.
  bool rounds = false;
  bool continues = false;
  bool has_all_parts = false;  // It is the portable order of a whole sum.

 private:
  static constexpr Index kHalvingLeaf = 32;

  SumOrder(Index most_steps, Scratch& scratch) : steps_(scratch.take<Step>(most_steps)) {}

  void push(Index begin, Index end) {
    depth = static_cast<int>(larger(depth, height_));
    steps_[count_++] = {begin, end, height_++, 0};
  }

  void join() {
    ++steps_[count_ - 1].joins;
    --height_;
  }

  SumOrder or_one_empty_leaf() {
    if (count_ == 0) {
      push(0, 0);
    }
    return *this;
  }

  void add_parts(Index length, int parts, int first, int count, const Index* places) {
    const int before = height_;
    const auto join_if_two = [&] { height_ == before + 2 ? join() : void(); };
    if (count > 1) {
      add_parts(length, parts, first, count / 2, places);
      add_parts(length, parts, first + count / 2, count / 2, places);
      return join_if_two();
    }
    const auto place = [=](Index term) { return places ? places[term] : term; };
    const Index last = (first + 1) * length / parts;
    for (Index begin = first * length / parts; begin < last; begin += kLeafLength) {
      const Index end = smaller(begin + kLeafLength, last);
      if (place(begin) < place(end)) {
        push(place(begin), place(end));
        join_if_two();
      }
    }
  }

  void add_halves(Index begin, Index end) {
    const Index middle = begin + divide_up(end - begin, kHalvingLeaf) / 2 * kHalvingLeaf;
    if (middle == begin) {
      return push(begin, end);
    }
    add_halves(begin, middle);
    add_halves(middle, end);
    join();
  }

  Step* steps_;
  Index count_ = 0;
  int height_ = 0;
};

}  // namespace kitchen::cpu::KITCHEN_ISA
