// The vector type that every kernel is written over, and the loops that hide tails and dtypes.
#pragma once

#include <utility>

#include KITCHEN_ISA_HEADER

namespace kitchen::cpu::KITCHEN_ISA {

#if !defined(KITCHEN_HAS_MASKS)
// Without masked loads and stores, the first `count` elements go through a padded copy.
namespace simd {

template <class T>
[[gnu::noinline]] void copy_first(T* target, const T* source, int count) {
#pragma GCC unroll 8
  for (int piece = 2 * kLanes; piece > 0; piece /= 2) {
    if (count & piece) {
      std::memcpy(target, source, piece * sizeof(T));
      target += piece;
      source += piece;
    }
  }
}

template <class T>
KITCHEN_INLINE Pair load(const T* source, int count) {
  T padded[2 * kLanes] = {};
  copy_first(padded, source, count);
  return load(padded);
}

template <class T>
KITCHEN_INLINE void store(T* target, Pair x, int count) {
  T padded[2 * kLanes];
  store(padded, x, Cache::kKeep);
  copy_first(target, padded, count);
}

KITCHEN_INLINE void keep(float* target, Pair x, int count) {
  float padded[2 * kLanes];
  keep(padded, x);
  copy_first(target, padded, count);
}

}  // namespace simd
#endif

// Consecutive elements in fp32, whatever their dtype in memory.
struct Vec : simd::Pair {
  static constexpr int kSize = 2 * simd::kLanes;

  Vec() = default;
  KITCHEN_INLINE Vec(simd::Pair pair) : Pair(pair) {}
  KITCHEN_INLINE Vec(simd::Register low, simd::Register high) : Pair{low, high} {}
  KITCHEN_INLINE Vec(float x) : Pair{simd::splat(x), simd::splat(x)} {}
};

#define KITCHEN_UNARY(name, primitive) \
  KITCHEN_INLINE Vec name(Vec a) { return {simd::primitive(a.low), simd::primitive(a.high)}; }
#define KITCHEN_BINARY(name, primitive)                                      \
  KITCHEN_INLINE Vec name(Vec a, Vec b) {                                    \
    return {simd::primitive(a.low, b.low), simd::primitive(a.high, b.high)}; \
  }

KITCHEN_UNARY(operator-, negate)
KITCHEN_UNARY(magnitude, magnitude)
KITCHEN_UNARY(ceiling, ceiling)
KITCHEN_UNARY(low_bits_as_exponent, low_bits_as_exponent)
KITCHEN_UNARY(repeat_even, repeat_even)
KITCHEN_UNARY(repeat_odd, repeat_odd)
KITCHEN_BINARY(operator+, add)
KITCHEN_BINARY(operator-, subtract)
KITCHEN_BINARY(operator*, multiply)
KITCHEN_BINARY(operator/, divide)
KITCHEN_BINARY(lesser, lesser)
KITCHEN_BINARY(greater, greater)

#undef KITCHEN_UNARY
#undef KITCHEN_BINARY

KITCHEN_INLINE Vec fused(Vec a, Vec b, Vec c) {
  return {simd::fused(a.low, b.low, c.low), simd::fused(a.high, b.high, c.high)};
}

KITCHEN_INLINE Vec if_at_most(Vec a, Vec b, Vec yes, Vec no) {
  return {simd::if_at_most(a.low, b.low, yes.low, no.low),
          simd::if_at_most(a.high, b.high, yes.high, no.high)};
}

// Rounds to the precision of T. A NaN must have come from 16-bit data, from arithmetic, or through
// `store`: other payloads could carry into the sign.
template <class T>
KITCHEN_INLINE Vec round_to(Vec x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    return {simd::round_to(T{}, x.low), simd::round_to(T{}, x.high)};
  }
}

KITCHEN_INLINE Vec load(const float* source) { return simd::load(source); }
KITCHEN_INLINE void keep(float* target, Vec x) { simd::keep(target, x); }

// Calls `body(i)` for i from 0 to Count, each a compile-time constant.
template <int Count, class Body>
KITCHEN_INLINE void unrolled(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) KITCHEN_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, Count>());
}

// How many columns `for_each_column` takes at a time.
template <class T>
constexpr int kColumnsAcross = std::is_same_v<T, BFloat16> ? 8 : 4;

// Transposes in registers. Calls `body(i, x)` in ascending order, where lane r of the register x
// is `rows[r][first + i]`.
template <class T, class Body>
KITCHEN_INLINE void for_each_column(const T* const* rows, Index first, Body body) {
  simd::Register words[4];
  simd::transpose(words, [=](int lane) KITCHEN_LAMBDA { return rows[lane] + first; });
  unrolled<4>([&](int word) KITCHEN_LAMBDA {
    if constexpr (std::is_same_v<T, BFloat16>) {
      body(2 * word, simd::first_of_pair(words[word]));
      body(2 * word + 1, simd::second_of_pair(words[word]));
    } else {
      body(word, words[word]);
    }
  });
}

struct TwoVecs {
  Vec first, second;
};

// The even elements of a followed by b, and the odd ones. `zip` undoes it.
KITCHEN_INLINE TwoVecs unzip(Vec a, Vec b) {
  const simd::Pair from_a = simd::unzip(a.low, a.high);
  const simd::Pair from_b = simd::unzip(b.low, b.high);
  return {{from_a.low, from_b.low}, {from_a.high, from_b.high}};
}

KITCHEN_INLINE TwoVecs zip(Vec a, Vec b) {
  return {simd::zip(a.low, b.low), simd::zip(a.high, b.high)};
}

// A loop hands its body one of the next two types, as `at`. `at.load(row)` and `at.store(row, x)`
// then work on the current elements of any row. `at.keep(x)` stores to fp32 scratch, where the
// kind of a NaN does not matter.

// A whole vector.
struct Whole {
  Index index;
  int slot = 0;  // Which of a RowSum's vectors these elements belong to.

  template <class T>
  KITCHEN_INLINE Vec load(const T* row) const {
    return simd::load(row + index);
  }
  template <class T>
  KITCHEN_INLINE void store(T* row, Vec x, Cache cache = Cache::kKeep) const {
    simd::store(row + index, x, cache);
  }
  KITCHEN_INLINE void keep(float* row, Vec x) const { simd::keep(row + index, x); }
  KITCHEN_INLINE Vec inside_or(Vec inside, Vec) const { return inside; }

  // Asks for the same elements of a row that will be read soon.
  template <class T>
  KITCHEN_INLINE void prefetch(const T* row) const {
    for (unsigned byte = 0; byte < Vec::kSize * sizeof(T); byte += 64) {
      simd::prefetch(reinterpret_cast<const char*>(row + index) + byte);
    }
  }
};

// The last elements of a row. They go through the same arithmetic as the others.
struct Tail {
  Index index;
  int count;
  int slot = 0;

  template <class T>
  KITCHEN_INLINE Vec load(const T* row) const {
    return simd::load(row + index, count);
  }
  template <class T>
  KITCHEN_INLINE void store(T* row, Vec x, Cache = Cache::kKeep) const {
    simd::store(row + index, x, count);
  }
  KITCHEN_INLINE void keep(float* row, Vec x) const { simd::keep(row + index, x, count); }
  KITCHEN_INLINE Vec inside_or(Vec inside, Vec outside) const {
    static constexpr float kNumbers[32] = {1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11,
                                           12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22,
                                           23, 24, 25, 26, 27, 28, 29, 30, 31, 32};
    return if_at_most(simd::load(kNumbers), static_cast<float>(count), inside, outside);
  }
  template <class T>
  KITCHEN_INLINE void prefetch(const T*) const {}
};

// Calls `body(at)` for the elements 0 to `count`. The body is taken by value so that what it
// captured stays in registers: a vector store may alias anything whose address is known.
template <class Body>
KITCHEN_INLINE void for_each_vector(Index count, Body body) {
  Index index = 0;
  for (; index + Vec::kSize <= count; index += Vec::kSize) {
    body(Whole{index});
  }
  if (index < count) {
    body(Tail{index, static_cast<int>(count - index)});
  }
}

// A sum along a row, in the portable order: element i goes to lane i mod 32, each lane adds in
// ascending order, and then the upper half of the lanes is added to the lower until one is left.
class RowSum {
 public:
  static constexpr int kLanes = 32;
  static constexpr int kSlots = kLanes / Vec::kSize;

  KITCHEN_INLINE RowSum() {
    for (Vec& lanes : lanes_) {
      lanes = 0.0f;
    }
  }

  template <class At>
  KITCHEN_INLINE void add(At at, Vec x) {
    lanes_[at.slot] = at.inside_or(lanes_[at.slot] + x, lanes_[at.slot]);
  }

  template <class At>
  KITCHEN_INLINE void add_product(At at, Vec a, Vec b) {
    lanes_[at.slot] = at.inside_or(fused(a, b, lanes_[at.slot]), lanes_[at.slot]);
  }

  KITCHEN_INLINE float total() const {
    const Vec folded = fold<1>(0);
    return simd::fold(simd::add(folded.low, folded.high));
  }

 private:
  // The sum of the slots that equal `slot` modulo Step.
  template <int Step>
  KITCHEN_INLINE Vec fold(int slot) const {
    if constexpr (Step == kSlots) {
      return lanes_[slot];
    } else {
      return fold<2 * Step>(slot) + fold<2 * Step>(slot + Step);
    }
  }

  Vec lanes_[kSlots];
};

// The largest element of a row, and at least the lowest finite number. NaN is passed over.
class RowMax {
 public:
  KITCHEN_INLINE RowMax() {
    for (Vec& lanes : lanes_) {
      lanes = kLowest;
    }
  }

  template <class At>
  KITCHEN_INLINE void add(At at, Vec x) {
    lanes_[at.slot] = greater(at.inside_or(x, kLowest), lanes_[at.slot]);
  }

  // A zero is +0, whichever lane it came from.
  KITCHEN_INLINE float result() const {
    simd::Register most = simd::splat(kLowest);
    for (const Vec& lanes : lanes_) {
      most = simd::greater(simd::greater(lanes.low, lanes.high), most);
    }
    for (int lanes = simd::kLanes; lanes > 1; lanes /= 2) {
      const simd::Pair halves = simd::unzip(most, most);
      most = simd::greater(halves.low, halves.high);
    }
    return most[0] + 0.0f;
  }

 private:
  Vec lanes_[RowSum::kSlots];
};

// `for_each_vector` for a body that adds to a RowSum or a RowMax.
template <class Body>
KITCHEN_INLINE void sum_each_vector(Index count, Body body) {
  [&]<int... Slot>(std::integer_sequence<int, Slot...>) KITCHEN_LAMBDA {
    Index index = 0;
    for (; index + RowSum::kLanes <= count; index += RowSum::kLanes) {
      (body(Whole{index + Slot * Vec::kSize, Slot}), ...);
    }
    const auto tail = [&](int slot) KITCHEN_LAMBDA {
      const Index start = index + slot * Vec::kSize;
      const Index left = count - start;
      if (left > 0) {
        body(Tail{start, static_cast<int>(left < Vec::kSize ? left : Vec::kSize), slot});
      }
    };
    if (index < count) {
      (tail(Slot), ...);
    }
  }(std::make_integer_sequence<int, RowSum::kSlots>());
}

}  // namespace kitchen::cpu::KITCHEN_ISA
