// RoPE, alone or after an RMS norm. rope_table.h has the rotation, and norm_row.h the norm, whose
// result is rounded to the dtype before it rotates.
#include "kernels/kernels.h"
#include "kernels/norm_row.h"
#include "kernels/rope_table.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// Where heads lie apart in memory (BNSD), this many positions are unpacked together, and then
// rotated in one head after another.
constexpr Index kTile = 64;

struct Rotation {
  const Tensor& x;
  const Tensor& out;
  const Table& table;
  const Tensor& scale;
  float eps;
  Index offset;
};

// Each position of the table is unpacked once for all the rows that share it, here called heads.
template <class T, bool Interleaved, bool Normalised>
void rotate_all(const Rotation& call) {
  enum { kX, kOut, kFirst, kSecond };
  const Tensor& x = call.x;
  const Table& table = call.table;
  const auto varies = [&](int axis) {
    return table.first.strides[axis] != 0 ||
           (table.second.present() && table.second.strides[axis] != 0);
  };
  const Axes position_axes = Axes::where(x, varies).in_order_of(call.out);
  const Axes head_axes =
      Axes::where(x, [&](int axis) { return !varies(axis); }).in_order_of(call.out);
  const Space<4> positions(position_axes, {&x, &call.out, &table.first, &table.second});
  const Space<2> heads(head_axes, {&x, &call.out});
  const bool heads_lie_apart =
      positions.rank > 0 && heads.rank > 0 &&
      heads.strides[heads.rank - 1][kOut] > positions.strides[positions.rank - 1][kOut];
  const Index tile = heads_lie_apart ? smaller(kTile, positions.size) : 1;

  parallel_for(
      divide_up(positions.size, tile) * heads.size, tile * x.width(), [&](Index begin, Index end) {
        const Index width = x.width(), pairs = table.pairs(), pitch = table.pitch();
        const Index offset = call.offset, rest = offset + 2 * pairs, size = table.unpacked_size();
        const float eps = call.eps;
        Rows<T> xs(x), outs(call.out);
        WeightRows scales(call.scale, width, 0.0f, 1.0f);
        const float* const scale = Normalised ? scales.read(0) : nullptr;
        Buffer<float> buffer((tile + 1) * size);
        float* const unpacked = buffer.get();

        const auto rotate_row = [&](Index x_offset, Index out_offset,
                                    const float* position) KITCHEN_LAMBDA {
          const T* source = xs.read(x_offset);
          T* const out = outs.write(out_offset);
          if constexpr (Normalised) {
            const auto stats = statistics<false>(source, width, eps);
            for_each_vector(width, [=](auto at) KITCHEN_LAMBDA {
              at.store(out, stats.normed(at.load(source)) * at.load(scale));
            });
            source = out;
          } else if (2 * pairs != width && source != out) {
            std::memcpy(out, source, offset * sizeof(T));
            std::memcpy(out + rest, source + rest, (width - rest) * sizeof(T));
          }
          rotate<Interleaved>(out + offset, source + offset, position, pairs, pitch);
          outs.commit(out_offset);
        };

        Index done = begin / heads.size * tile;
        Cursor<4> position(positions, done);
        Cursor<2> head(heads, begin % heads.size);
        Index offsets[kTile][2];
        for (Index item = begin, heads_left = heads.size - begin % heads.size; item < end;
             heads_left = heads.size) {
          const Index count = smaller(tile, positions.size - done);
          for (Index slot = 0; slot < count; ++slot, position.advance()) {
            table.unpack(unpacked + slot * size, position[kFirst], position[kSecond],
                         unpacked + tile * size);
            offsets[slot][kX] = position[kX];
            offsets[slot][kOut] = position[kOut];
          }
          done += count;
          for (const Index last = smaller(end, item + heads_left); item < last;
               ++item, head.advance()) {
            for (Index slot = 0; slot < count; ++slot) {
              rotate_row(offsets[slot][kX] + head[kX], offsets[slot][kOut] + head[kOut],
                         unpacked + slot * size);
            }
          }
        }
      });
}

// Without an output, x is rotated in place.
void run(const Tensor& x, const Tensor& out, const Table& table, const Tensor& scale = kAbsent,
         double eps = 0.0, double offset = 0.0) {
  if (!x.present() || x.numel() == 0) {
    return;
  }
  const Rotation call{x,     out.present() ? out : x, table,
                      scale, static_cast<float>(eps), static_cast<Index>(offset)};
  with_float_type(x.dtype, [&]<class T>() {
    with_flag(table.interleaved, [&]<bool Interleaved>() {
      with_flag(scale.present(),
                [&]<bool Normalised>() { rotate_all<T, Interleaved, Normalised>(call); });
    });
  });
}

}  // namespace

void rope(const Call& call) {
  const auto& [q, k, freqs_cis, q_out, k_out] = first<5>(call.tensors);
  const Table table = Table::of_matrices(freqs_cis, call.scalars[0] != 0, false);
  run(q, q_out, table);
  run(k, k_out, table);
}

void rms_rope(const Call& call) {
  const auto& [q, k, freqs_cis, q_scale, k_scale, q_out, k_out] = first<7>(call.tensors);
  const auto& [eps, interleaved] = first<2>(call.scalars);
  const Table table = Table::of_matrices(freqs_cis, interleaved != 0, false);
  run(q, q_out, table, q_scale, eps);
  run(k, k_out, table, k_scale.present() ? k_scale : q_scale, eps);
}

void rotary(const Call& call) {
  const auto& [q, k, cos, sin, q_out, k_out] = first<6>(call.tensors);
  const auto& [interleaved, offset, inverse] = first<3>(call.scalars);
  const Table table{cos, sin, interleaved != 0, inverse != 0};
  run(q, q_out, table, kAbsent, 0.0, offset);
  run(k, k_out, table, kAbsent, 0.0, offset);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
