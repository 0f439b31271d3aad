#include "kernels/attention_problem.h"

#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {

View::View(const Tensor& tensor, const char* axes) {
  if (!tensor.present()) {
    return;
  }
  rows.data = tensor.data;
  rows.dtype = tensor.dtype;
  for (int axis = kRank - static_cast<int>(std::strlen(axes)); axis < kRank; ++axis) {
    const Side side = Side::of(tensor, axis);
    const char name = *axes++;
    if (name == 't' || name == 'd') {
      (name == 't' ? rows.rows : rows.columns) = side;
    } else {
      (name == 'b' ? batch : name == 'r' ? response : head) = side.stride;
    }
  }
}

View Problem::like_queries(const Tensor& tensor) const {
  return {tensor, form_ == Form::kBatched ? "bhtd" : form_ == Form::kPacked ? "thd" : "brhtd"};
}

View Problem::like_lse(const Tensor& tensor) const {
  return {tensor, form_ == Form::kBatched ? "bht" : form_ == Form::kPacked ? "th" : "brht"};
}

KeyViews Problem::like_keys(const Tensor& shared, const Tensor& own) const {
  return {{shared, form_ == Form::kPacked ? "thd" : "bhtd"}, {own, "brhtd"}};
}

Problem::Problem(Form form, const Tensor* inputs, const double* scalars, Scratch& scratch)
    : form_(form), causal_(scalars[0] != 0) {
  const bool packed = form == Form::kPacked;
  const bool shares = form == Form::kSharedPrefix;
  const auto size = [&](int input, int axis) { return inputs[input].shape[kRank + axis]; };
  q = like_queries(inputs[0]);
  k = like_keys(inputs[1], shares ? inputs[3] : kAbsent);
  v = like_keys(inputs[2], shares ? inputs[4] : kAbsent);
  batches = packed ? inputs[3].width() - 1 : size(1, -4);
  responses = shares ? size(0, -4) : 1;
  heads = size(0, packed ? -2 : -3);
  key_heads = size(1, packed ? -2 : -3);
  group = key_heads ? heads / key_heads : 0;
  depth = size(0, -1);
  value_depth = size(2, -1);
  shared_keys = k.shared.rows.rows.size;

  // An option that is None comes as NaN.
  const auto& [unused, given_scale, window, given_cap] = first<4>(scalars);
  scale = given_scale == given_scale ? given_scale : 1 / std::sqrt(double(larger(depth, 1)));
  softcap = given_cap == given_cap ? given_cap : 0;
  window_ = window < 0x1p62 ? static_cast<Index>(window) : Index{1} << 62;

  sequences = scratch.take<Sequence>(batches);
  const Index keys = shared_keys + (k.own.present() ? k.own.rows.rows.size : 0);
  for (Index batch = 0; batch < batches; ++batch) {
    sequences[batch] = {0, q.rows.rows.size, 0, keys, keys, nullptr, nullptr};
  }
  if (packed) {
    read_offsets(inputs[3], inputs[4]);
  } else if (!shares) {
    read_padding(inputs[3], scratch);
    mask = {inputs[4], "bhtd"};
  }
  for (const Sequence* sequence = sequences; sequence < sequences + batches; ++sequence) {
    most_queries = larger(most_queries, sequence->queries);
    most_keys = larger(most_keys, sequence->kept);
    pairs += sequence->queries * smaller(sequence->kept, window_);
  }
}

// The spec has checked the offsets. They are checked again as they are read, because another thread
// could have changed them since, and they become addresses here.
void Problem::read_offsets(const Tensor& queries, const Tensor& keys) {
  Index query = 0, key = 0;
  for (Index batch = 0; batch < batches; ++batch) {
    const Index query_end = element(queries, batch + 1), key_end = element(keys, batch + 1);
    if (query_end < query || query_end > q.rows.rows.size || key_end < key ||
        key_end > shared_keys) {
      throw std::invalid_argument("`cu_q_lens` and `cu_kv_lens` must rise from 0 to the tokens");
    }
    sequences[batch] = {query,         query_end - query, key,    key_end - key,
                        key_end - key, nullptr,           nullptr};
    query = query_end;
    key = key_end;
  }
}

void Problem::read_padding(const Tensor& kept, Scratch& scratch) {
  if (!kept.present()) {
    return;
  }
  const Index keys = kept.width();
  Index* tables = scratch.take<Index>(batches * 2 * (keys + 1));
  for (Index batch = 0; batch < batches; ++batch, tables += 2 * (keys + 1)) {
    Index *const places = tables, *const before = tables + keys + 1;
    Index count = 0;
    for (Index place = 0; place < keys; ++place) {
      before[place] = count;
      places[count] = place;
      count += kept.data[batch * kept.strides[kLastAxis - 1] + place * kept.step()] != 0;
    }
    before[keys] = count;
    if (count < keys) {
      sequences[batch].kept = count;
      sequences[batch].places = places;
      sequences[batch].before = before;
    }
  }
}

Matrix KeyReader::read(const Sequence& sequence, Head at, Range keys) {
  if (sequence.places) {
    for (Index key = 0; key < keys.size(); ++key) {
      offsets_[key] = views_.shared.offset(at, sequence.places[keys.begin + key]);
    }
    return views_.shared.listed(keys.size(), offsets_);
  }
  const Index shared = smaller(keys.end, shared_keys_) - keys.begin;
  if (shared <= 0) {
    return views_.own.of(at).with_rows(keys.begin - shared_keys_, keys.size());
  }
  const Matrix start = views_.shared.of(at).with_rows(sequence.first_key + keys.begin, shared);
  if (shared == keys.size()) {
    return start;
  }
  pack(start, joined_, pitch());
  pack(views_.own.of(at).with_rows(0, keys.size() - shared), joined_ + shared * pitch(), pitch());
  return Matrix::of(joined_, keys.size(), start.columns.size, pitch());
}

}  // namespace kitchen::cpu::KITCHEN_ISA
