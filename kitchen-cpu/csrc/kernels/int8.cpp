// To int8 and back.
//
//   scale = max(the largest magnitude / 127, 1e-30)      code = round(value / scale)
#include <atomic>

#include "kernels/int8_rows.h"
#include "kernels/kernels.h"
#include "kernels/matrix.h"
#include "kernels/pieces.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// Quantizing takes about this many times as long as a copy.
constexpr Index kCost = 2;

template <class T>
float largest_of(const Tensor& x) {
  std::atomic<unsigned> bits{0};
  if (x.numel() > 0) {
    const Pieces<1> pieces({&x});
    pieces.share(1, [&](auto for_each) {
      Rows<T> rows = pieces.rows<T>(x, 0);
      unsigned own = 0;
      for_each([&](const auto& piece) {
        const T* const values = rows.read(piece.offsets[0], piece.count);
        own = static_cast<unsigned>(larger(own, to_bits(largest_magnitude(values, piece.count))));
      });
      for (unsigned seen = bits; seen < own && !bits.compare_exchange_weak(seen, own);) {
      }
    });
  }
  return from_bits(bits);
}

// Which row of `smooth` a row of x takes. The spec has checked the counts. Should another thread
// change them, the last expert takes whatever rows are left.
class Experts {
 public:
  Experts(const Tensor& smooth, const Tensor& counts)
      : counts_(counts),
        last_(counts.present() ? counts.width() - 1 : 0),
        stride_(Side::of(smooth, kLastAxis - 1).stride) {}

  // Rows come in ascending order.
  Index offset(Index row) {
    for (; expert_ < last_; ++expert_) {
      const Index count = larger(element(counts_, expert_), 0);
      if (row - first_ < count) {
        break;
      }
      first_ += count;
    }
    return expert_ * stride_;
  }

 private:
  const Tensor& counts_;
  Index last_, stride_;
  Index expert_ = 0, first_ = 0;
};

}  // namespace

KITCHEN_KERNEL(dynamic_quant) {
  const Tensor &x = call.tensors[0], &smooth = call.tensors[1], &counts = call.tensors[2],
               &codes = call.tensors[3], &scales = call.tensors[4];
  const auto seed = static_cast<unsigned>(call.scalars[0]);
  const Index width = x.width();
  const Space<3> space(Axes::all(x), {&x, &codes, &scales});
  with_float_type(x.dtype, [&]<class T>() {
    parallel_for(space.size, kCost * width + 16, [&](Index begin, Index end) {
      Rows<T> inputs(x);
      Rows<std::int8_t> outputs(codes);
      WeightRows factors(smooth, width, -0.0f, 1.0f);
      Buffer<float> smoothed(width);
      Experts experts(smooth, counts);
      Cursor<3> next(space, begin);
      for (Index row = begin; row < end; ++row) {
        const Index from = next[0], to = next[1], at_scale = next[2];
        next.advance();
        const auto quantize = [&](const auto* values, float size, const auto* coming) {
          const float scale = portable::int8_scale(size);
          *reinterpret_cast<float*>(scales.data + at_scale) = narrow<float>(scale);
          const Rounding rounding(scale, portable::kInt8Codes, seed, row);
          encode_row(values, width, rounding, outputs.write(to), 0, coming);
          outputs.commit(to);
        };
        const T* const values = inputs.read(from);
        if (!smooth.present()) {
          quantize(values, largest_magnitude(values, width), inputs.address(next[0]));
          continue;
        }
        const float* const factor = factors.read(experts.offset(row));
        float* const products = smoothed.get();
        LargestMagnitude largest;
        for_each_vector(width, [&](auto at) KITCHEN_LAMBDA {
          const Vec product = at.load(values) * at.load(factor);
          at.keep(products, product);
          largest.add(product);
        });
        quantize(products, largest.result(), products);
      }
    });
  });
}

KITCHEN_KERNEL(quantize_int8_tensorwise) {
  const Tensor &x = call.tensors[0], &given = call.tensors[1], &codes = call.tensors[2],
               &result = call.tensors[3];
  const double fixed = call.scalars[0];
  const auto seed = static_cast<unsigned>(call.scalars[1]);
  with_float_type(x.dtype, [&]<class T>() {
    auto scale = static_cast<float>(fixed);
    if (given.present()) {
      scale = read_float(given);
    } else if (fixed != fixed) {
      scale = portable::int8_scale(largest_of<T>(x));
    }
    *reinterpret_cast<float*>(result.data) = narrow<float>(scale);
    if (x.numel() == 0) {
      return;
    }
    const Pieces<2> pieces({&codes, &x}, seed != 0);
    pieces.share(kCost, [&](auto for_each) {
      Rows<std::int8_t> outputs = pieces.rows<std::int8_t>(codes, 0);
      Rows<T> inputs = pieces.rows<T>(x, 1);
      for_each([&](const auto& piece) {
        const auto [to, from] = piece.offsets;
        const Rounding rounding(scale, portable::kInt8Codes, seed, piece.row);
        encode_row(inputs.read(from, piece.count), piece.count, rounding, outputs.write(to),
                   piece.first);
        outputs.commit(to, piece.count);
      });
    });
  });
}

KITCHEN_KERNEL(dequantize_int8_simple) {
  const Tensor &codes = call.tensors[0], &scales = call.tensors[1], &out = call.tensors[2];
  const Pieces<3> pieces({&out, &codes, &scales});
  const Index scale_step = pieces.stride(2) / item_size(scales.dtype);
  const Cache cache = pieces.cache(out, bytes(codes) + bytes(out));
  pieces.share(1, [&](auto for_each) {
    Rows<std::int8_t> inputs = pieces.rows<std::int8_t>(codes, 1);
    Buffer<float> buffer(pieces.width());
    for_each([&](const auto& piece) {
      const auto [to, from, at_scale] = piece.offsets;
      const std::int8_t* const values = inputs.read(from, piece.count);
      float* const target = reinterpret_cast<float*>(out.data + to);
      float* const factors = buffer.get();
      widen_row(factors, scales.data + at_scale, scales.dtype, scale_step,
                scale_step ? piece.count : 1);
      const Vec shared = factors[0];
      for_each_vector(piece.count, [=](auto at) KITCHEN_LAMBDA {
        at.store(target, load_codes(at, values) * (scale_step ? at.load(factors) : shared), cache);
      });
    });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
