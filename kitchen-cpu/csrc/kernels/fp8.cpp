// To fp8 and back, with one scale for the tensor.
#include "kernels/kernels.h"
#include "kernels/pieces.h"
#include "kernels/small_float_rows.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

using codes::Byte;
using codes::Floats;

template <class Body>
void with_fp8_type(DType dtype, const Body& body) {
  dtype == DType::kFloat8E4M3 ? body.template operator()<Float8E4M3>()
                              : body.template operator()<Float8E5M2>();
}

// Calls `formula(target, cache, source, noise)` for `codes::kBytes` elements at a time, in the
// order of the dense `out`. `rng` may be absent.
template <class In, class Out, class Formula>
void convert(const Tensor& x, const Tensor& rng, const Tensor& out, Formula formula) {
  constexpr Index kUnit = codes::kBytes;
  const Pieces<3> pieces({&out, &x, &rng});
  const Cache policy = pieces.cache(out, bytes(x) + bytes(rng) + bytes(out));
  pieces.share(1, [&](auto for_each) {
    Rows<In> sources = pieces.rows<In>(x, 1);
    Rows<Byte> noises = pieces.rows<Byte>(rng, 2);
    const Formula local = formula;
    const Cache cache = policy;
    for_each([&](const auto& piece) KITCHEN_LAMBDA {
      const Index count = piece.count;
      Out* const target = reinterpret_cast<Out*>(out.data + piece.offsets[0]);
      const In* const source = sources.read(piece.offsets[1], count);
      const Byte* const noise = rng.present() ? noises.read(piece.offsets[2], count)
                                              : reinterpret_cast<const Byte*>(source);
      Index done = 0;
      for (; done + kUnit <= count; done += kUnit) {
        prefetch_ahead<kUnit>(source + done);
        local(target + done, cache, source + done, noise + done);
      }
      if (const Index left = count - done) {
        Out last[kUnit];
        local(last, Cache::kKeep, Padded<In, kUnit>(source + done, left).elements,
              Padded<Byte, kUnit>(noise + done, left).elements);
        std::memcpy(target + done, last, left * sizeof(Out));
      }
    });
  });
}

// `rounded<Code>(values, noise)` gives the codes.
template <class Rounded>
void to_fp8(const Tensor& x, const Tensor& rng, const Tensor& out, Rounded rounded) {
  with_float_type(x.dtype, [&]<class T>() {
    with_fp8_type(out.dtype, [&]<class Code>() {
      convert<T, Byte>(x, rng, out,
                       [=](Byte* target, Cache cache, const T* source, const Byte* noise)
                           KITCHEN_LAMBDA {
                             Floats values;
                             codes::load_floats(values, source);
                             codes::write(target, rounded(Code{}, values, noise), cache);
                           });
    });
  });
}

}  // namespace

// x / scale, and x where that is zero
KITCHEN_KERNEL(quantize_per_tensor_fp8) {
  const auto& [x, scale, out] = first<3>(call.tensors);
  const float divisor = read_float(scale);
  const bool keeps_zeros = divisor > 0.0f;
  to_fp8(x, kAbsent, out, [=]<class Code>(Code, const Floats& values, const Byte*) KITCHEN_LAMBDA {
    Floats ratios;
    unrolled<4>([&](int i)
                    KITCHEN_LAMBDA { ratios[i] = simd::divide(values[i], simd::splat(divisor)); });
    if (!keeps_zeros) [[unlikely]] {
      unrolled<4>([&](int i) KITCHEN_LAMBDA {
        const simd::Register size = simd::magnitude(values[i]);
        ratios[i] = simd::if_at_most(size, simd::splat(0.0f), values[i], ratios[i]);
      });
    }
    return codes::saturate<Code>(ratios);
  });
}

KITCHEN_KERNEL(stochastic_rounding_fp8) {
  const auto& [x, rng, out] = first<3>(call.tensors);
  to_fp8(x, rng, out, []<class Code>(Code, const Floats& values, const Byte* noise) KITCHEN_LAMBDA {
    return codes::round_stochastically<Code>(values, noise);
  });
}

// x * scale
KITCHEN_KERNEL(dequantize_per_tensor_fp8) {
  const Tensor &x = call.tensors[0], &out = call.tensors[2];
  const float scale = read_float(call.tensors[1]);
  with_float_type(out.dtype, [&]<class T>() {
    with_fp8_type(x.dtype, [&]<class Code>() {
      convert<Byte, T>(x, kAbsent, out,
                       [=](T* target, Cache cache, const Byte* source, const Byte*) KITCHEN_LAMBDA {
                         unrolled<2>([&](int half) KITCHEN_LAMBDA {
                           const Whole at{half * Vec::kSize};
                           at.store(target, codes::widen_fp8<Code>(source + at.index) * scale,
                                    cache);
                         });
                       });
    });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
