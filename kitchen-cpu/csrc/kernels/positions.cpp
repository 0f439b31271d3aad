// Positions of packed tokens, and tables of their sines and cosines.
#include "kernels/kernels.h"
#include "kernels/rows.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

float read_position(const Tensor& positions, Index byte_offset) {
  if (positions.dtype == DType::kInt32 || positions.dtype == DType::kInt64) {
    return static_cast<float>(read_integer(positions, byte_offset));
  }
  return read_float(positions, byte_offset);
}

template <class T>
void count_up(const Tensor& out, Index begin, Index end, Index first_position) {
  T* positions = reinterpret_cast<T*>(out.data) + begin;
  for (Index token = 0; token < end - begin; ++token) {
    positions[token] = static_cast<T>(first_position + token);
  }
}

}  // namespace

// cos(position * inv_freq) * scaling, and the same with sin. inv_freq is always given.
KITCHEN_KERNEL(rotary_tables) {
  const Tensor& positions = call.tensors[0];
  const Tensor& inv_freq = call.tensors[1];
  const Index pairs = inv_freq.width();
  const float scaling = static_cast<float>(call.scalars[0]);
  const Space<1> space(Axes::all(positions, kRank), {&positions});
  parallel_for(space.size, 8 * pairs, [&](Index begin, Index end) {
    WeightRows rows(inv_freq, pairs, -0.0f, 0.0f);
    const float* frequencies = rows.read(0);
    float fastest = 0.0f;
    for (Index pair = 0; pair < pairs; ++pair) {
      fastest = greater(magnitude(frequencies[pair]), fastest);
    }
    Cursor<1> token(space, begin);
    for (Index index = begin; index < end; ++index, token.advance()) {
      const float position = read_position(positions, token[0]);
      float* const cosines = reinterpret_cast<float*>(call.tensors[2].data) + index * pairs;
      float* const sines = reinterpret_cast<float*>(call.tensors[3].data) + index * pairs;
      if (magnitude(position) * fastest < portable::kSmallAngle) {
        for_each_vector(pairs, [=](auto at) KITCHEN_LAMBDA {
          const auto [sine, cosine] = portable::sincos_small(at.load(frequencies) * position);
          at.store(cosines, cosine * scaling);
          at.store(sines, sine * scaling);
        });
        continue;
      }
      for (Index pair = 0; pair < pairs; ++pair) {
        const auto [sine, cosine] = portable::sincos(frequencies[pair] * position);
        cosines[pair] = narrow<float>(cosine * scaling);
        sines[pair] = narrow<float>(sine * scaling);
      }
    }
  });
}

// The spec has checked the offsets. They are checked again as they are read, because another
// thread could have changed them since, and they become addresses here.
KITCHEN_KERNEL(varlen_positions) {
  const auto& [offsets, totals, out] = first<3>(call.tensors);
  Index begin = 0;
  for (Index sequence = 0; sequence + 1 < offsets.width(); ++sequence) {
    const Index end = element(offsets, sequence + 1);
    if (end < begin || end > out.width()) {
      throw std::invalid_argument("`cu_q_lens` must rise from 0 to `total`");
    }
    const Index start = totals.present() ? element(totals, sequence) - (end - begin) : 0;
    if (out.dtype == DType::kInt32) {
      count_up<std::int32_t>(out, begin, end, start);
    } else {
      count_up<std::int64_t>(out, begin, end, start);
    }
    begin = end;
  }
}

}  // namespace kitchen::cpu::KITCHEN_ISA
