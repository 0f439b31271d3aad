// The sums of kitchen/binned_sum.h. Threads share out the sums.
#include "kernels/kernels.h"
#include "kernels/rows.h"
#include "kitchen/binned_sum.h"
#include "simd/integers.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

struct Vectors {
  using Float = float __attribute__((vector_size(sizeof(simd::Register) / 2)));
  using Int = std::int32_t __attribute__((vector_size(sizeof(Float))));
  using Int64 = std::int64_t __attribute__((vector_size(2 * sizeof(Float))));

  template <class To, class From>
  KITCHEN_INLINE static To converted(From x) {
    return __builtin_convertvector(x, To);
  }
};

// So many sums stay in the L1 cache while the addends go past.
constexpr Index kPiece = 1024;

// A piece of a vector.
template <class T>
class Span {
 public:
  explicit Span(const Tensor& tensor)
      : rows_(tensor, tensor.step(), kPiece), stride_(tensor.step() * Index{sizeof(T)}) {}

  T* read(Index first, Index count, Index row_offset = 0) {
    return const_cast<T*>(rows_.read(row_offset * Index{sizeof(T)} + first * stride_, count));
  }
  void commit(Index first, Index count) { rows_.commit(first * stride_, count); }

 private:
  Rows<T> rows_;
  Index stride_;
};

// The sums of a piece. `bins` is a wider copy.
struct Piece {
  Index count;
  std::int64_t *highs, *lows;
  int* bins;

  // Calls `body(at, sum)` for as many sums at a time as a register holds, and then for the rest.
  template <bool Writes, class Body>
  KITCHEN_INLINE void for_each(const Body& body) const {
    Index at = 0;
    const auto run = [&, *this]<class Types>(Types) KITCHEN_LAMBDA {
      using Sum = BinnedSum<Types>;
      constexpr Index kStep = sizeof(typename Sum::Int) / sizeof(int);
      for (; at + kStep <= count; at += kStep) {
        Sum sum{simd::load_as<typename Sum::Int64>(highs + at),
                simd::load_as<typename Sum::Int64>(lows + at),
                simd::load_as<typename Sum::Int>(bins + at)};
        body(at, sum);
        if constexpr (Writes) {
          simd::keep_as(highs + at, sum.high);
          simd::keep_as(lows + at, sum.low);
          simd::keep_as(bins + at, sum.bin);
        }
      }
    };
    run(Vectors{});
    run(OneNumber{});
  }
};

// Calls `body(first, piece)` for the pieces from `begin` to `end`.
template <bool Writes, class Body>
void for_each_piece(const Tensor* sums, Index begin, Index end, const Body& body) {
  Span<std::int64_t> highs(sums[0]), lows(sums[1]);
  Span<std::int8_t> bins(sums[2]);
  int wide[kPiece];
  for (Index first = begin * kPiece; first < end * kPiece; first += kPiece) {
    const Index count = smaller(kPiece, sums[0].width() - first);
    std::int8_t* const narrow = bins.read(first, count);
    for (Index at = 0; at < count; ++at) {
      wide[at] = narrow[at];
    }
    body(first, Piece{count, highs.read(first, count), lows.read(first, count), wide});
    if constexpr (Writes) {
      for (Index at = 0; at < count; ++at) {
        narrow[at] = static_cast<std::int8_t>(wide[at]);
      }
      highs.commit(first, count);
      lows.commit(first, count);
      bins.commit(first, count);
    }
  }
}

}  // namespace

KITCHEN_KERNEL(binned_add) {
  const Tensor& addends = call.tensors[0];
  const Index rows = addends.shape[kLastAxis - 1];
  parallel_for(divide_up(addends.width(), kPiece), 4 * kPiece * rows, [&](Index begin, Index end) {
    Span<float> source(addends);
    for_each_piece<true>(call.tensors + 1, begin, end, [&](Index first, Piece piece) {
      for (Index row = 0; row < rows; ++row) {
        const Index offset = row * addends.strides[kLastAxis - 1];
        const float* const values = source.read(first, piece.count, offset);
        piece.for_each<true>([=]<class Sum>(Index at, Sum& sum) KITCHEN_LAMBDA {
          sum.add(simd::load_as<typename Sum::Float>(values + at));
        });
      }
    });
  });
}

KITCHEN_KERNEL(binned_total) {
  const Tensor& out = call.tensors[3];
  parallel_for(divide_up(out.width(), kPiece), 4 * kPiece, [&](Index begin, Index end) {
    for_each_piece<false>(call.tensors, begin, end, [&](Index first, Piece piece) {
      float totals[kPiece];
      piece.for_each<false>([&](Index at, const auto& sum)
                                KITCHEN_LAMBDA { simd::keep_as(totals + at, sum.total()); });
      with_float_type(out.dtype, [&]<class T>() {
        T* const target = reinterpret_cast<T*>(out.data) + first;
        for_each_vector(piece.count,
                        [&](auto at) KITCHEN_LAMBDA { at.store(target, at.load(totals)); });
      });
    });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
