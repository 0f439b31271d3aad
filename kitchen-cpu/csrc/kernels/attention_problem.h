// The forms of attention as one problem: which queries there are, and which keys each sees.
//
// Keys that are no padding are numbered from 0, and all else here uses those numbers. A query sees
// a range of them, less those that `mask` hides.
#pragma once

#include "kernels/matrix.h"

namespace kitchen::cpu::KITCHEN_ISA {

constexpr Index kKeyBlock = 64;

enum class Form { kBatched, kPacked, kSharedPrefix, kPaged, kDecode };

// One head of one response of one sequence.
struct Head {
  Index batch, response, head;
};

// A tensor, by the meaning of its axes.
struct View {
  View() = default;
  // `axes` names them: batch, response, head, token, and d for the channels. The pages of a cache,
  // which its ops call blocks, take the place of the batch.
  View(const Tensor& tensor, const char* axes);

  bool present() const { return rows.present(); }
  bool heads_adjacent() const {
    return rows.columns.adjacent(rows.dtype) && head == rows.columns.size * rows.columns.stride;
  }

  Index offset(Head at, Index token = 0) const {
    return at.batch * batch + at.response * response + at.head * head + token * rows.rows.stride;
  }
  Matrix of(Head at) const { return rows.moved(offset(at)); }
  Matrix listed(Index count, const Index* offsets) const {
    return {rows.data, rows.dtype, Side::listed(count, offsets), rows.columns};
  }
  float& scalar(Index offset) const { return *reinterpret_cast<float*>(rows.data + offset); }

  Matrix rows;  // The tokens of the first head.
  Index batch = 0, response = 0, head = 0;
};

// Keys, values or their gradients: those that all responses share, and then each one's own.
struct KeyViews {
  View shared, own;

  bool present() const { return shared.present() || own.present(); }
};

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

struct Sequence {
  Index first_query, queries;
  Index first_key, keys;  // With the padding.
  Index kept;             // Without it.
  // If there is padding: the place of each key, and the number of keys before each place.
  const Index *places = nullptr, *before = nullptr;
  const Index* pages = nullptr;  // In a paged cache, those that hold the keys.

  Index place(Index key) const { return places ? places[key] : key; }
};

class Problem {
 public:
  // `inputs` are the tensors of the forward op.
  Problem(Form form, const Tensor* inputs, const double* scalars, Scratch& scratch);

  View like_queries(const Tensor& tensor) const;
  View like_lse(const Tensor& tensor) const;
  KeyViews like_keys(const Tensor& shared, const Tensor& own) const;

  Range visible(const Sequence& sequence, Index query) const {
    const Index last = sequence.keys + (causal_ ? query + 1 - sequence.queries : 0);
    const Index end = last <= 0 ? 0 : sequence.before ? sequence.before[last] : last;
    return {larger(0, end - window_), end};
  }

  Index batches, responses, heads, key_heads, group;
  Index depth, value_depth;
  Index shared_keys;  // How many keys come before a response's own.
  Index most_queries = 0, most_keys = 0;
  // Of a query and a key, in one head: those of all sequences, and of the one that has most.
  Index pairs = 0, most_pairs = 0;
  Sequence* sequences;
  View q, mask;
  KeyViews k, v;
  double scale, softcap;

 private:
  void read_queries(const Tensor& offsets);
  void read_keys(const Tensor& offsets);
  void read_padding(const Tensor& kept, Scratch& scratch);
  void read_lengths(const Tensor& lengths, Index most);
  void read_pages(const Tensor& table, Index pages, Scratch& scratch);
  bool packed() const { return form_ == Form::kPacked || form_ == Form::kPaged; }

  Form form_;
  bool causal_;
  Index window_;
};

// Presents up to a block of keys or values as a matrix, which holds until the next call.
class KeyReader {
 public:
  KeyReader(const Problem& problem, const KeyViews& views, Scratch& scratch)
      : views_(views),
        shared_keys_(problem.shared_keys),
        joined_(views.own.present() ? scratch.take(kKeyBlock * pitch()) : nullptr) {}

  Matrix read(const Sequence& sequence, Head at, Range keys);

  // For a block that comes soon. It counts as a call.
  Prefetcher ahead(const Sequence& sequence, Head at, Index block, Index steps) {
    const Range keys{block * kKeyBlock, smaller((block + 1) * kKeyBlock, sequence.kept)};
    const bool straddles = joined_ && keys.begin < shared_keys_ && shared_keys_ < keys.end;
    return keys.empty() || straddles ? Prefetcher() : Prefetcher(read(sequence, at, keys), steps);
  }

 private:
  // Where the keys of a block lie in a paged cache, in the first head.
  struct Slots {
    const Sequence* sequence = nullptr;
    Index block = 0;
    Index offsets[kKeyBlock];
  };

  Matrix read_pages(const Sequence& sequence, Index head, Range keys);
  Index pitch() const { return pitch_for(views_.shared.rows.columns.size); }

  const KeyViews& views_;
  Index shared_keys_;
  float* joined_;
  Index offsets_[kKeyBlock];
  Slots slots_[2];  // Of the even and the odd block that were last read.
};

}  // namespace kitchen::cpu::KITCHEN_ISA
