// RoPE, alone or after an RMS norm. rope_table.h has the rotation, and norm_row.h the norm, whose
// result is rounded to the dtype before it rotates.
#include "kernels/kernels.h"
#include "kernels/norm_row.h"
#include "kernels/rope_table.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// Rows are rotated in runs of at most this many. Their part of the table then fits the L1 cache,
// and the square roots of their norms overlap instead of each waiting for the last.
constexpr Index kRun = 16;

struct Rotation {
  const Tensor& x;
  const Tensor& out;
  const Table& table;
  const Tensor& scale;
  float eps;
  Index offset;
  Cache cache;
};

// Evenly spaced rows with adjacent elements. Steps count elements.
template <class T>
struct Run {
  Index count;
  const T* x;
  Index x_step;
  T* out;
  Index out_step;
  const float* positions;
  Index position_step;
  const T* next_x;  // Where the next run starts.
};

// Nearly every model has heads of this size. With constant bounds, a row costs a third less.
constexpr Index kUsualWidth = 128;

template <class T, bool Interleaved, bool Normalised, bool Usual>
[[gnu::noinline]] void rotate_run(const Rotation& call, const Run<T>& given, const float* scale) {
  const Run<T> run = given;
  const Index width = Usual ? kUsualWidth : call.x.width();
  const Index pairs = Usual ? kUsualWidth / 2 : call.table.pairs();
  const Index pitch = Usual ? kUsualWidth / 2 : call.table.pitch();
  const Index offset = Usual ? 0 : call.offset;
  const Index rest = offset + 2 * pairs;
  const Cache cache = call.cache;
  float rstds[kRun];
  for (Index row = 0; Normalised && row < run.count; ++row) {
    rstds[row] = statistics<false>(run.x + row * run.x_step, width, call.eps).rstd;
  }
  for (Index row = 0; row < run.count; ++row) {
    const T* const x = run.x + row * run.x_step;
    const T* const next_x = run.next_x + row * run.x_step;
    T* const out = run.out + row * run.out_step;
    const Vec rstd = Normalised ? rstds[row] : 0.0f;
    const auto input = [=](auto at, Index start) KITCHEN_LAMBDA {
      // Runs jump about in memory, where the hardware's prefetcher cannot follow.
      at.prefetch(next_x + offset + start);
      const Vec value = at.load(x + offset + start);
      return Normalised ? round_to<T>(value * rstd * at.load(scale + start)) : value;
    };
    rotate<Interleaved>(out + offset, input, run.positions + row * run.position_step, pairs, pitch,
                        cache);
    if (2 * pairs == width) [[likely]] {
      continue;
    }
    if constexpr (Normalised) {
      for_each_vector(width - rest,
                      [=](auto at) KITCHEN_LAMBDA { at.store(out + rest, input(at, rest)); });
    } else if (x != out) {
      std::memcpy(out, x, offset * sizeof(T));
      std::memcpy(out + rest, x + rest, (width - rest) * sizeof(T));
    }
  }
}

template <class T, bool Usual>
auto run_function(const Rotation& call) {
  if (call.scale.present()) {
    return call.table.interleaved ? rotate_run<T, true, true, Usual>
                                  : rotate_run<T, false, true, Usual>;
  }
  return call.table.interleaved ? rotate_run<T, true, false, Usual>
                                : rotate_run<T, false, false, Usual>;
}

template <class T>
auto run_function(const Rotation& call) {
  const bool usual = call.x.width() == kUsualWidth && 2 * call.table.pairs() == kUsualWidth;
  return usual ? run_function<T, true>(call) : run_function<T, false>(call);
}

enum Operand { kX, kOut, kFirst, kSecond };

// Each position of the table is unpacked once for all the rows that share it, here called heads.
// Runs lie along the axis that is innermost in memory: heads for BSND, and positions for BNSD.
struct Layout {
  Space<4> positions;
  Space<4> heads;
  bool along_positions;
  Space<4>::Axis inner;

  explicit Layout(const Rotation& call) : positions(space(call, true)), heads(space(call, false)) {
    const auto out_stride = [](const Space<4>& of) { return of.strides[of.rank - 1][kOut]; };
    along_positions =
        positions.rank > 0 && (heads.rank == 0 || out_stride(positions) < out_stride(heads));
    inner = (along_positions ? positions : heads).take_innermost();
  }

  static Space<4> space(const Rotation& call, bool varying) {
    const Table& table = call.table;
    const auto test = [&](int axis) {
      return varying == (table.first.strides[axis] != 0 || table.second.strides[axis] != 0);
    };
    return {Axes::where(call.x, test).in_order_of(call.out),
            {&call.x, &call.out, &table.first, &table.second}};
  }
};

// A place in the sequence of runs. Whatever shares the unpacked positions comes innermost.
class RunCursor {
 public:
  RunCursor(const Layout& layout, Index run_length, Index item)
      : layout_(layout),
        run_length_(run_length),
        pieces_(divide_up(layout.inner.size, run_length)),
        position_(layout.positions, item / (pieces_ * layout.heads.size)),
        head_number_((layout.along_positions ? item : item / pieces_) % layout.heads.size),
        head_(layout.heads, head_number_),
        piece_((layout.along_positions ? item / layout.heads.size : item) % pieces_) {}

  Index count() const { return smaller(run_length_, layout_.inner.size - piece_ * run_length_); }

  Index operator[](int n) const {
    return position_[n] + head_[n] + piece_ * run_length_ * layout_.inner.strides[n];
  }

  // Returns whether the next run needs other positions.
  bool advance() {
    if (layout_.along_positions ? !next_head() : !next_piece() || !next_head()) {
      return false;
    }
    if (!layout_.along_positions || next_piece()) {
      position_.advance();
    }
    return true;
  }

 private:
  // Both return whether they wrapped round.
  bool next_head() {
    head_.advance();
    return (head_number_ = head_number_ + 1 == layout_.heads.size ? 0 : head_number_ + 1) == 0;
  }
  bool next_piece() { return (piece_ = piece_ + 1 == pieces_ ? 0 : piece_ + 1) == 0; }

  const Layout& layout_;
  Index run_length_;
  Index pieces_;
  Cursor<4> position_;
  Index head_number_;
  Cursor<4> head_;
  Index piece_;
};

template <class T>
void rotate_all(const Rotation& call) {
  const Table& table = call.table;
  const Layout layout(call);
  const bool adjacent = call.x.step() == 1 && call.out.step() == 1;
  const Index run_length =
      adjacent ? divide_up(layout.inner.size, divide_up(layout.inner.size, kRun)) : 1;
  const Index runs =
      layout.positions.size * layout.heads.size * divide_up(layout.inner.size, run_length);
  const auto rotate_one = run_function<T>(call);

  parallel_for(runs, run_length * call.x.width(), [&](Index begin, Index end) {
    const Index size = table.unpacked_size();
    const Index slots = layout.along_positions ? run_length : 1;
    const Index* const steps = layout.inner.strides;
    Rows<T> xs(call.x), outs(call.out);
    WeightRows scales(call.scale, call.x.width(), 0.0f, 1.0f);
    const float* const scale = call.scale.present() ? scales.read(0) : nullptr;
    Buffer<float> buffer((slots + 1) * size);
    float* const unpacked = buffer.get();

    RunCursor cursor(layout, run_length, begin);
    bool stale = true;
    for (Index item = begin; item < end; ++item) {
      const Index count = cursor.count(), x_offset = cursor[kX], out_offset = cursor[kOut];
      for (Index slot = 0; stale && slot < smaller(slots, count); ++slot) {
        table.unpack(unpacked + slot * size, cursor[kFirst] + slot * steps[kFirst],
                     cursor[kSecond] + slot * steps[kSecond], unpacked + slots * size);
      }
      stale = cursor.advance();
      const Run<T> run{.count = count,
                       .x = xs.read(x_offset),
                       .x_step = steps[kX] / Index{sizeof(T)},
                       .out = outs.write(out_offset),
                       .out_step = steps[kOut] / Index{sizeof(T)},
                       .positions = unpacked,
                       .position_step = layout.along_positions ? size : 0,
                       .next_x = xs.address(cursor[kX])};
      rotate_one(call, run, scale);
      outs.commit(out_offset);
    }
  });
}

// For a scale with an axis of heads. A token is normalised as one row into the L1 cache, and its
// heads are rotated from there.
template <class T>
void rotate_tokens(const Rotation& call) {
  constexpr int kHeadAxis = kLastAxis - 1;
  const Tensor &x = call.x, &scale = call.scale;
  const Table& table = call.table;
  const Index heads = x.shape[kHeadAxis], width = x.width(), length = heads * width;
  const auto head_step = [](const Tensor& of) { return of.strides[kHeadAxis]; };
  const auto head_bytes = [=](const Tensor& of) { return head_step(of) * item_size(of.dtype); };
  const Space<4> tokens(Axes::all(x, kHeadAxis).in_order_of(call.out),
                        {&x, &call.out, &table.first, &table.second});
  const bool in_one_row = x.step() == 1 && head_step(x) == width;
  const Index run_length = head_step(table.first) == 0 && call.out.step() == 1 ? heads : 1;
  const Rotation plain{x, call.out, table, kAbsent, 0.0f, 0, call.cache};
  const auto rotate_one = run_function<T>(plain);

  parallel_for(tokens.size, length, [&](Index begin, Index end) {
    Rows<T> xs(x), outs(call.out);
    Buffer<T> normed_buffer(length);
    Buffer<float> weight_buffer(length), table_buffer(2 * table.unpacked_size());
    T* const normed = normed_buffer.get();
    float *const weights = weight_buffer.get(), *const unpacked = table_buffer.get();
    for (Index head = 0; head < heads; ++head) {
      widen_row(weights + head * width, scale.data + head * head_bytes(scale), scale.dtype,
                scale.step(), width, 0.0f);
    }
    Cursor<4> token(tokens, begin), next(tokens, begin + 1);
    for (Index index = begin; index < end; ++index, token.advance(), next.advance()) {
      for (Index head = 0; !in_one_row && head < heads; ++head) {
        std::memcpy(normed + head * width, xs.read(token[kX] + head * head_bytes(x)),
                    width * sizeof(T));
      }
      const T* const row = in_one_row ? xs.address(token[kX]) : normed;
      const Vec rstd = statistics<false>(row, length, call.eps).rstd;
      for_each_vector(length, [=](auto at) KITCHEN_LAMBDA {
        at.store(normed, at.load(row) * rstd * at.load(weights));
      });
      for (Index head = 0; head < heads; head += run_length) {
        const Index out_offset = token[kOut] + head * head_bytes(call.out);
        table.unpack(unpacked, token[kFirst] + head * head_bytes(table.first), 0,
                     unpacked + table.unpacked_size());
        const Run<T> run{.count = run_length,
                         .x = normed + head * width,
                         .x_step = width,
                         .out = outs.write(out_offset),
                         .out_step = head_step(call.out),
                         .positions = unpacked,
                         .position_step = 0,
                         .next_x = xs.address(next[kX] + head * head_bytes(x))};
        rotate_one(plain, run, nullptr);
        outs.commit(out_offset);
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
  const bool whole_rows = out.present() && out.step() == 1 && 2 * table.pairs() == x.width();
  const Cache cache = whole_rows ? cache_policy(out, 2 * bytes(x), table.pairs()) : Cache::kKeep;
  const Rotation call{x,     out.present() ? out : x, table,
                      scale, static_cast<float>(eps), static_cast<Index>(offset),
                      cache};
  const bool spans_heads = scale.present() && scale.numel() > x.width();
  with_float_type(x.dtype,
                  [&]<class T>() { spans_heads ? rotate_tokens<T>(call) : rotate_all<T>(call); });
}

}  // namespace

KITCHEN_KERNEL(rope) {
  const auto& [q, k, freqs_cis, q_out, k_out] = first<5>(call.tensors);
  const Table table = Table::of_matrices(freqs_cis, call.scalars[0] != 0, false);
  run(q, q_out, table);
  run(k, k_out, table);
}

KITCHEN_KERNEL(rms_rope) {
  const auto& [q, k, freqs_cis, q_scale, k_scale, q_out, k_out] = first<7>(call.tensors);
  const auto& [eps, interleaved] = first<2>(call.scalars);
  const Table table = Table::of_matrices(freqs_cis, interleaved != 0, false);
  run(q, q_out, table, q_scale, eps);
  run(k, k_out, table, k_scale.present() ? k_scale : q_scale, eps);
}

KITCHEN_KERNEL(rotary) {
  const auto& [q, k, cos, sin, q_out, k_out] = first<6>(call.tensors);
  const auto& [interleaved, offset, inverse] = first<3>(call.scalars);
  const Table table{cos, sin, interleaved != 0, inverse != 0};
  run(q, q_out, table, kAbsent, 0.0, offset);
  run(k, k_out, table, kAbsent, 0.0, offset);
}

}  // namespace kitchen::cpu::KITCHEN_ISA
