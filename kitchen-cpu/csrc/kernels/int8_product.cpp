// quant_gemm, int8_linear and convrot_w4a4_linear: their tensors as the operands of
// int8_multiply.h. A token is activated, rotated and quantized in fp32, within the L1 cache.
#include "kernels/int8_multiply.h"
#include "kernels/int8_rows.h"
#include "kernels/kernels.h"
#include "kernels/norm_row.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// The elements of a tensor, one for each column or one for all, repeated for every row of `out`.
Matrix by_column(const Tensor& values, const Matrix& out, Scratch& scratch) {
  if (!values.present()) {
    return {};
  }
  Side columns = Side::flattened(values, values, kRank, scratch);
  columns.size = out.columns.size;
  return {values.data, values.dtype, {out.rows.size, 0}, columns};
}

class StoredCodes final : public TokenCodes {
 public:
  StoredCodes(const Tensor& codes, const Tensor& scales, Scratch& scratch)
      : codes_(Matrix::of(codes, scratch)),
        scales_(scales),
        places_(Side::flattened(scales, scales, kRank, scratch)) {}

  float read(Index token, std::int8_t* codes) const override {
    const char* const row = codes_.row(token);
    if (codes_.columns.adjacent(DType::kInt8) && codes_.columns.size > 0) {
      std::memcpy(codes, row, codes_.columns.size);
    } else {
      for (Index column = 0; column < codes_.columns.size; ++column) {
        codes[column] = static_cast<std::int8_t>(row[codes_.columns[column]]);
      }
    }
    return read_float(scales_, places_[token]);
  }

 private:
  Matrix codes_;
  const Tensor& scales_;
  Side places_;
};

// In the order of kitchen_cpu/kernels.py.
enum class Activation { kNone, kGeluTanh, kSwiglu, kSitu, kRmsNorm };

class QuantizedFloats final : public TokenCodes {
 public:
  QuantizedFloats(const Tensor& x, Index width, Scratch& scratch)
      : x_(Matrix::of(x, scratch)), width_(width) {}

  float read(Index token, std::int8_t* codes) const override {
    Scratch scratch;
    float* values = scratch.take(pitch_for(width_));
    float* const spare = scratch.take(pitch_for(width_));
    const Matrix row = x_.with_rows(token, 1);
    pack(row.with_columns(0, width_), values, 0);
    if (x_.columns.size > width_) {
      pack(row.with_columns(width_, width_), spare, 0);
    }
    activate(values, spare);
    if (group > 0) {
      rotate_row(values, width_, group);
    }
    if (parts_pairs) {
      for (Index at = 0; at < width_; at += 2 * Vec::kSize) {
        const auto [even, odd] = unzip(load(values + at), load(values + at + Vec::kSize));
        keep(spare + at / 2, even);
        keep(spare + (width_ + at) / 2, odd);
      }
      values = spare;
    }
    const float size = largest_magnitude(values, width_);
    const float scale = in_4_bits ? portable::int4_scale(size) : portable::int8_scale(size);
    const Rounding rounding(scale, in_4_bits ? portable::kInt4Codes : portable::kInt8Codes);
    encode_row(values, width_, rounding, codes);
    return scale;
  }

  Activation activation = Activation::kNone;
  const float* norm_weight = nullptr;
  float eps = 0.0f;
  Index group = 0;  // Of the rotation, if there is one.
  bool in_4_bits = false;
  bool parts_pairs = false;

 private:
  void activate(float* values, const float* second) const {
    const auto apply = [=, this](const float* others, auto formula) KITCHEN_LAMBDA {
      for (Index at = 0; at < width_; at += Vec::kSize) {
        keep(values + at, formula(load(values + at), load(others + at)));
      }
    };
    switch (activation) {
      case Activation::kNone:
        return;
      case Activation::kGeluTanh:
        return apply(values,
                     [](Vec x, Vec) KITCHEN_LAMBDA { return portable::gelu_tanh(x).value; });
      case Activation::kSwiglu:
        return apply(second, [](Vec gate, Vec up)
                                 KITCHEN_LAMBDA { return portable::silu(gate).value * up; });
      case Activation::kSitu:
        return apply(second, [](Vec hidden, Vec gate) KITCHEN_LAMBDA {
          const Vec sigmoid = Vec(1.0f) / (portable::exp(-gate) + 1.0f);
          return portable::tanh(hidden / 25.0f) * 25.0f *
                 (portable::tanh(gate * 0.25f) * 4.0f * sigmoid);
        });
      case Activation::kRmsNorm:
        return apply(norm_weight,
                     [stats = statistics<false>(values, width_, eps)](Vec x, Vec weight)
                         KITCHEN_LAMBDA { return stats.normed(x) * weight; });
    }
  }

  Matrix x_;
  Index width_;
};

IntegerProduct product_of(const TokenCodes& tokens, const Tensor& weight, Index codes_in_byte,
                          const Tensor& scales, const Tensor& bias, const Tensor& out,
                          Scratch& scratch) {
  const Matrix result = Matrix::of(out, scratch);
  return {tokens, Matrix::of(weight, scratch),        codes_in_byte,
          result, by_column(scales, result, scratch), by_column(bias, result, scratch)};
}

}  // namespace

KITCHEN_KERNEL(quant_gemm) {
  const auto& [a, weight, a_scale, weight_scale, bias, out] = first<6>(call.tensors);
  Scratch scratch;
  const StoredCodes tokens(a, a_scale, scratch);
  multiply(product_of(tokens, weight, 1, weight_scale, bias, out, scratch));
}

KITCHEN_KERNEL(int8_linear) {
  const auto& [x, weight, weight_scale, bias, norm_weight, residual, residual_scale, out] =
      first<8>(call.tensors);
  const auto& [group, activation, eps] = first<3>(call.scalars);
  Scratch scratch;
  QuantizedFloats tokens(x, weight.width(), scratch);
  tokens.group = static_cast<Index>(group);
  tokens.activation = static_cast<Activation>(static_cast<int>(activation));
  if (norm_weight.present()) {
    float* const widened = scratch.take(pitch_for(x.width()));
    pack(Matrix::repeated(norm_weight, 1, x.width()), widened, 0);
    tokens.norm_weight = widened;
    tokens.eps = static_cast<float>(eps);
  }
  IntegerProduct product = product_of(tokens, weight, 1, weight_scale, bias, out, scratch);
  if (residual.present()) {
    product.residual = {residual.data, residual.dtype,
                        Side::flattened(residual, out, kLastAxis, scratch),
                        Side::of(residual, kLastAxis, out.width())};
    product.residual_scale = by_column(residual_scale, product.out, scratch);
  }
  multiply(product);
}

KITCHEN_KERNEL(convrot_w4a4_linear) {
  const auto& [x, weight, weight_scale, bias, out] = first<5>(call.tensors);
  Scratch scratch;
  QuantizedFloats tokens(x, x.width(), scratch);
  tokens.group = static_cast<Index>(call.scalars[0]);
  tokens.in_4_bits = call.scalars[1] != 0;
  tokens.parts_pairs = true;
  multiply(product_of(tokens, weight, 2, weight_scale, bias, out, scratch));
}

}  // namespace kitchen::cpu::KITCHEN_ISA
