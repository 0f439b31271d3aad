#include "kernels/attention_problem.h"

#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// The spec has checked the indices. They are checked again as they are read, because another thread
// could have changed them since, and they become addresses here.
template <class Error = std::invalid_argument>
KITCHEN_INLINE Index checked(Index value, Index least, Index most, const char* message) {
  if (value < least || value > most) {
    throw Error(message);
  }
  return value;
}

}  // namespace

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
  return {tensor, packed() ? "thd" : form_ == Form::kSharedPrefix ? "brhtd" : "bhtd"};
}

View Problem::like_lse(const Tensor& tensor) const {
  return {tensor, packed() ? "th" : form_ == Form::kSharedPrefix ? "brht" : "bht"};
}

KeyViews Problem::like_keys(const Tensor& shared, const Tensor& own) const {
  return {{shared, form_ == Form::kPaged ? "bthd" : packed() ? "thd" : "bhtd"}, {own, "brhtd"}};
}

Problem::Problem(Form form, const Tensor* inputs, const double* scalars, Scratch& scratch)
    : form_(form), causal_(scalars[0] != 0) {
  const bool shares = form == Form::kSharedPrefix;
  const auto size = [&](int input, int axis) { return inputs[input].shape[kRank + axis]; };
  q = like_queries(inputs[0]);
  k = like_keys(inputs[1], shares ? inputs[3] : kAbsent);
  v = like_keys(inputs[2], shares ? inputs[4] : kAbsent);
  batches = form == Form::kPacked ? size(3, -1) - 1 : packed() ? size(4, -1) : size(1, -4);
  responses = shares ? size(0, -4) : 1;
  heads = size(0, packed() ? -2 : -3);
  key_heads = size(1, packed() ? -2 : -3);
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
    sequences[batch] = {0, q.rows.rows.size, 0, keys, keys};
  }
  if (form == Form::kBatched) {
    read_padding(inputs[3], scratch);
    mask = {inputs[4], "bhtd"};
  } else if (form == Form::kPacked) {
    read_queries(inputs[3]);
    read_keys(inputs[4]);
  } else if (form == Form::kPaged) {
    read_queries(inputs[5]);
    read_lengths(inputs[4], size(3, -1) * size(1, -3));
    read_pages(inputs[3], size(1, -4), scratch);
  } else if (form == Form::kDecode) {
    read_lengths(inputs[3], keys);
  }
  for (const Sequence* sequence = sequences; sequence < sequences + batches; ++sequence) {
    most_queries = larger(most_queries, sequence->queries);
    most_keys = larger(most_keys, sequence->kept);
    const Index own_pairs = sequence->queries * smaller(sequence->kept, window_);
    most_pairs = larger(most_pairs, own_pairs);
    pairs += own_pairs;
  }
}

void Problem::read_queries(const Tensor& offsets) {
  for (Index batch = 0, first = 0; batch < batches; first += sequences[batch++].queries) {
    const Index end = offsets.present() ? element(offsets, batch + 1) : batch + 1;
    sequences[batch].first_query = first;
    sequences[batch].queries =
        checked(end, first, q.rows.rows.size, "`cu_q_lens` is out of range") - first;
  }
}

void Problem::read_keys(const Tensor& offsets) {
  for (Index batch = 0, first = 0; batch < batches; first += sequences[batch++].keys) {
    const Index end =
        checked(element(offsets, batch + 1), first, shared_keys, "`cu_kv_lens` is out of range");
    sequences[batch].first_key = first;
    sequences[batch].keys = sequences[batch].kept = end - first;
  }
}

void Problem::read_lengths(const Tensor& lengths, Index most) {
  for (Index batch = 0; batch < batches; ++batch) {
    const Index length = checked(element(lengths, batch), 0, most, "`kv_lengths` is out of range");
    sequences[batch].keys = sequences[batch].kept = length;
  }
}

void Problem::read_pages(const Tensor& table, Index pages, Scratch& scratch) {
  const Side rows = Side::of(table, kLastAxis - 1), columns = Side::of(table, kLastAxis);
  for (Index batch = 0; batch < batches; ++batch) {
    const Index count = divide_up(sequences[batch].keys, k.shared.rows.rows.size);
    Index* const own = scratch.take<Index>(count + 1);
    for (Index page = 0; page < count; ++page) {
      const Index id = read_integer(table, rows[batch] + columns[page]);
      own[page] = checked<std::out_of_range>(id, 0, pages - 1, "`block_table` is out of range");
    }
    sequences[batch].pages = own;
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

Matrix KeyReader::read_pages(const Sequence& sequence, Index head, Range keys) {
  const View& cache = views_.shared;
  const Index block = keys.begin / kKeyBlock, first = block * kKeyBlock;
  Slots& slots = slots_[block % 2];
  if (slots.sequence != &sequence || slots.block != block) {
    slots.sequence = &sequence;
    slots.block = block;
    const Side page = cache.rows.rows;
    const Index count = smaller(kKeyBlock, sequence.keys - first);
    const Index* pages = sequence.pages + first / page.size;
    for (Index key = 0, slot = first % page.size; key < count; slot = 0) {
      Index offset = cache.offset({*pages++, 0, 0}, slot);
      for (const Index end = smaller(count, key + page.size - slot); key < end; ++key) {
        slots.offsets[key] = offset;
        offset += page.stride;
      }
    }
  }
  return cache.listed(keys.size(), slots.offsets + keys.begin - first).moved(head * cache.head);
}

Matrix KeyReader::read(const Sequence& sequence, Head at, Range keys) {
  if (sequence.pages) {
    return read_pages(sequence, at.head, keys);
  }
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
