// The sums of kitchen/binned_sum.h. Threads share out the sums, and the compiler makes the vectors.
#include "kernels/kernels.h"
#include "kernels/rows.h"
#include "kitchen/binned_sum.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using Sum = BinnedSum<std::int64_t>;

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

// Calls `body(first, count, highs, lows, bins)` for the pieces from `begin` to `end`.
template <bool Writes, class Body>
void for_each_piece(const Tensor* sums, Index begin, Index end, const Body& body) {
  Span<std::int64_t> highs(sums[0]), lows(sums[1]);
  Span<std::int8_t> bins(sums[2]);
  for (Index first = begin * kPiece; first < end * kPiece; first += kPiece) {
    const Index count = smaller(kPiece, sums[0].width() - first);
    body(first, count, highs.read(first, count), lows.read(first, count), bins.read(first, count));
    if constexpr (Writes) {
      highs.commit(first, count);
      lows.commit(first, count);
      bins.commit(first, count);
    }
  }
}

[[gnu::noinline]] void add(const float* __restrict addends, std::int64_t* __restrict highs,
                           std::int64_t* __restrict lows, int* __restrict bins, Index count) {
  for (Index at = 0; at < count; ++at) {
    Sum sum{highs[at], lows[at], bins[at]};
    sum.add(addends[at]);
    highs[at] = sum.high;
    lows[at] = sum.low;
    bins[at] = sum.bin;
  }
}

}  // namespace

KITCHEN_KERNEL(binned_add) {
  const Tensor& addends = call.tensors[0];
  const Index rows = addends.shape[kLastAxis - 1];
  parallel_for(divide_up(addends.width(), kPiece), 4 * kPiece * rows, [&](Index begin, Index end) {
    Span<float> source(addends);
    for_each_piece<true>(
        call.tensors + 1, begin, end,
        [&](Index first, Index count, std::int64_t* highs, std::int64_t* lows, std::int8_t* bins) {
          int wide[kPiece];
          for (Index at = 0; at < count; ++at) {
            wide[at] = bins[at];
          }
          for (Index row = 0; row < rows; ++row) {
            const Index offset = row * addends.strides[kLastAxis - 1];
            add(source.read(first, count, offset), highs, lows, wide, count);
          }
          for (Index at = 0; at < count; ++at) {
            bins[at] = static_cast<std::int8_t>(wide[at]);
          }
        });
  });
}

KITCHEN_KERNEL(binned_total) {
  const Tensor& out = call.tensors[3];
  parallel_for(divide_up(out.width(), kPiece), 4 * kPiece, [&](Index begin, Index end) {
    for_each_piece<false>(
        call.tensors, begin, end,
        [&](Index first, Index count, std::int64_t* highs, std::int64_t* lows, std::int8_t* bins) {
          float totals[kPiece];
          for (Index at = 0; at < count; ++at) {
            totals[at] = Sum{highs[at], lows[at], bins[at]}.total();
          }
          with_float_type(out.dtype, [&]<class T>() {
            T* const target = reinterpret_cast<T*>(out.data) + first;
            for_each_vector(count,
                            [&](auto at) KITCHEN_LAMBDA { at.store(target, at.load(totals)); });
          });
        });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
