// The gradients of attention, from one pass that makes each block's scores again:
//
//   p = 2^(score - lse)      ds = p * (grad . v - grad . out + grad_lse)
//   grad_q = scale * ds @ k      grad_k = scale * ds.T @ q      grad_v = p.T @ grad
//
// grad_q adds its blocks left to right. For each query head, grad_k and grad_v are one chain over
// all queries, so no edge moves with the padding. The heads that share a key then add left to
// right.
#include "kernels/attention_scores.h"
#include "kernels/column_sums.h"
#include "kernels/kernels.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// Five arrays of so many rows, and a block of keys, stay in the L2 cache with a head size of 128.
constexpr Index kRows = 96;
constexpr Index kRowPitch = pitch_for(kRows);
// The diagonal is cut to so many keys.
constexpr Index kKeyGroup = 16;

struct Gradients {
  View grad, grad_lse, out, lse;
  View of_q, of_scores;
  KeyViews of_k, of_v;
};

// The gradients of one head's keys and values, in fp32. Each key has a row, with both in it.
struct KeySums {
  KeySums(const Problem& problem, const Gradients& gradients)
      : of_v(gradients.of_k.present() ? round_up(problem.depth, Vec::kSize) : 0),
        pitch(pitch_for(of_v + (gradients.of_v.present() ? problem.value_depth : 0))),
        size(round_up(problem.most_keys, kTileStep) * pitch) {}

  Index of_v, pitch, size;
};

// Makes the gradient of one head's queries, and its sums for the keys.
class Worker {
 public:
  Worker(const Problem& problem, const Gradients& gradients)
      : problem_(problem),
        gradients_(gradients),
        scoring_(problem),
        layout_(problem, gradients),
        key_pitch_(pitch_for(problem.depth)),
        sums_size_(round_up(problem.depth, kTileStep) * Vec::kSize),
        queries_(problem, kRows, scratch_),
        key_reader_(problem, problem.k, scratch_),
        value_reader_(problem, problem.v, scratch_),
        q_by_channel_(take_panels(kRows, problem.depth)),
        grad_by_channel_(take_panels(kRows, problem.value_depth)),
        q_(take_panels(problem.depth, kRows)),
        grad_(take_panels(problem.value_depth, kRows)),
        k_by_channel_(scratch_.take(problem.depth * kKeyPitch)),
        v_by_channel_(scratch_.take(problem.value_depth * kKeyPitch)),
        k_(scratch_.take(kKeyBlock * key_pitch_)),
        weights_(scratch_.take(kKeyBlock * kRowPitch)),
        slopes_(scratch_.take(kKeyBlock * kRowPitch)),
        bias_(scratch_.take(kKeyBlock * kRowPitch)),
        sums_(scratch_.take(kRows / Vec::kSize * sums_size_)),
        rows_(scratch_.take(2 * pitch_for(problem.value_depth))) {}

  void run(Head head, float* key_sums) {
    head_ = head;
    key_sums_ = key_sums;
    const Sequence& sequence = problem_.sequences[head.batch];
    clear(key_sums, round_up(sequence.kept, kTileStep) * layout_.pitch);
    queries_.start(head.batch, head.response);
    for (Index query = 0; query < sequence.queries; ++query) {
      const Index token = sequence.first_query + query;
      if (gradients_.of_scores.present()) {
        clear_row(gradients_.of_scores.of(head), token);
      }
      if (!problem_.visible(sequence, query).empty() && takes_part(token)) {
        queries_.add(head.head, query);
      } else if (gradients_.of_q.present()) {
        clear_row(gradients_.of_q.of(head), token);
      }
      if (queries_.count == kRows || (queries_.count > 0 && query + 1 == sequence.queries)) {
        run_rows();
        queries_.start(head.batch, head.response);
      }
    }
  }

 private:
  float* take_panels(Index columns, Index rows) {
    return scratch_.take(divide_up(columns, Vec::kSize) * panel_size(rows));
  }

  // Finds the LSE and the delta of the next row. Padding may hold NaN, so a query that has no key
  // or no upstream gradient is left out.
  bool takes_part(Index token) {
    const auto scalar = [&](const View& view) { return view.scalar(view.offset(head_, token)); };
    const Index width = problem_.value_depth;
    float *const grad = rows_, *const out = rows_ + pitch_for(width);
    pack(gradients_.grad.of(head_).with_rows(token, 1), grad, 0);
    pack(gradients_.out.of(head_).with_rows(token, 1), out, 0);
    RowSum delta, size;
    sum_each_vector(width, [&](auto at) KITCHEN_LAMBDA {
      delta.add_product(at, load(grad + at.index), load(out + at.index));
      size.add(at, magnitude(load(grad + at.index)));
    });
    const float grad_lse = gradients_.grad_lse.present() ? scalar(gradients_.grad_lse) : 0.0f;
    deltas_[queries_.count] = delta.total() - grad_lse;
    lses_[queries_.count] = scalar(gradients_.lse);
    return lses_[queries_.count] != -kInfinity && (size.total() != 0.0f || grad_lse != 0.0f);
  }

  void run_rows() {
    const Index count = queries_.count;
    const auto pack_both_ways = [&](const View& view, float* by_channel, float* by_row) {
      const Matrix rows = queries_.rows_of(view);
      pack_panels(rows.transposed(), by_channel, rows.columns.size);
      pack_panels(rows, by_row, kRows);
      return all_finite(by_row, divide_up(rows.columns.size, Vec::kSize), count * Vec::kSize,
                        panel_size(kRows));
    };
    finite_q_ = pack_both_ways(problem_.q, q_by_channel_, q_);
    finite_grad_ = pack_both_ways(gradients_.grad, grad_by_channel_, grad_);
    clear(sums_, divide_up(count, Vec::kSize) * sums_size_);
    for (Index block = queries_.blocks().begin; block < queries_.blocks().end; ++block) {
      run_block(block);
    }
    if (gradients_.of_q.present()) {
      const Matrix target = queries_.rows_of(gradients_.of_q);
      for (Index first = 0; first < count; first += Vec::kSize) {
        store_panel(sums_ + first / Vec::kSize * sums_size_,
                    target.with_rows(first, queries_.panel(first).size()),
                    static_cast<float>(problem_.scale), k_);
      }
    }
  }

  // The keys that a panel works on: whole groups, so that a group has a run of panels.
  Range keys_of(Index first, Index block, Index limit) const {
    const Range seen = queries_.seen(queries_.panel(first), block);
    if (seen.empty()) {
      return {};
    }
    return {seen.begin / kKeyGroup * kKeyGroup, smaller(limit, round_up(seen.end, kKeyGroup))};
  }

  void run_block(Index block) {
    const Index count = queries_.count;
    const Range all{0, queries_.seen(queries_.all(), block).end};
    const bool plain = queries_.see_all(queries_.all(), block, all);
    bool visible = plain;
    for (Index first = 0; !plain && first < count; first += Vec::kSize) {
      visible |= queries_.bias_by_key(queries_.panel(first), block, all, bias_ + first, kRowPitch);
    }
    if (!visible) {
      return;
    }

    const Head key_head{head_.batch, head_.response, head_.head / problem_.group};
    const Matrix keys = key_reader_.read(*queries_.sequence, key_head, in_sequence(block, all));
    pack(keys.transposed(), k_by_channel_, kKeyPitch);
    pack(keys, k_, key_pitch_);
    pack(value_reader_.read(*queries_.sequence, key_head, in_sequence(block, all)).transposed(),
         v_by_channel_, kKeyPitch);
    const bool finite = plain || all_finite(k_, all.end, problem_.depth, key_pitch_);
    for (Index first = 0; first < count; first += Vec::kSize) {
      if (const Range keys = keys_of(first, block, all.end); !keys.empty()) {
        run_panel(first, block, keys, plain, finite);
      }
    }

    const Index step = plain ? kKeyBlock : kKeyGroup;
    for (Index key = 0; key < all.end; key += step) {
      Range rows{count, 0};
      for (Index first = 0; first < count; first += Vec::kSize) {
        if (const Range keys = keys_of(first, block, all.end);
            keys.begin <= key && key < keys.end) {
          rows = {smaller(rows.begin, first), queries_.panel(first).end};
        }
      }
      const Range keys{key, smaller(all.end, key + step)};
      if (gradients_.of_k.present()) {
        add_to_keys(block, keys, rows, slopes_, q_, problem_.depth, 0, plain || finite_q_);
      }
      if (gradients_.of_v.present()) {
        add_to_keys(block, keys, rows, weights_, grad_, problem_.value_depth, layout_.of_v,
                    plain || finite_grad_);
      }
    }
  }

  // Makes p and ds, and adds to the gradient of q.
  void run_panel(Index first, Index block, Range keys, bool plain, bool finite) {
    const Index panel = first / Vec::kSize;
    const Index start = keys.begin * kRowPitch + first;
    const auto by_channel = [&](const float* left, const float* right, Index depth) {
      return Operands{left + keys.begin, kKeyPitch, right + panel * panel_size(depth), Vec::kSize,
                      depth};
    };
    multiply_into<1>(keys.size(), by_channel(k_by_channel_, q_by_channel_, problem_.depth), {},
                     scoring_.factor, weights_ + start, kRowPitch);
    multiply_into<1>(keys.size(), by_channel(v_by_channel_, grad_by_channel_, problem_.value_depth),
                     {}, 1.0f, slopes_ + start, kRowPitch);
    const bool simple = plain && !scoring_.caps;
    simple ? find_slopes<true>(first, block, keys, plain)
           : find_slopes<false>(first, block, keys, plain);

    if (gradients_.of_q.present()) {
      const Operands operands{k_ + keys.begin * key_pitch_, key_pitch_, slopes_ + start, kRowPitch,
                              keys.size()};
      multiply_rows<1>(problem_.depth, operands, {nullptr, finite ? nullptr : bias_ + start},
                       kFromZero,
                       [sums = sums_ + panel * sums_size_](Index channel, Vec sum) KITCHEN_LAMBDA {
                         float* const place = sums + channel * Vec::kSize;
                         keep(place, load(place) + sum);
                       });
    }
  }

  template <bool Simple>
  [[gnu::noinline]] void find_slopes(Index first, Index block, Range keys, bool plain) {
    constexpr auto kFromNatural = static_cast<float>(-portable::kLog2E);
    const Vec lse = load(lses_ + first), delta = load(deltas_ + first);
    float *const weights = weights_ + first, *const slopes = slopes_ + first;
    const bool caps = !Simple && scoring_.caps, masks = !Simple && !plain;
    for (Index key = keys.begin; key < keys.end; ++key) {
      const Index at = key * kRowPitch;
      const Vec bias = masks ? load(bias_ + first + at) : 0.0f;
      const Vec capped = caps ? portable::tanh(load(weights + at)) : 0.0f;
      Vec score = caps ? capped * scoring_.cap : load(weights + at);
      score = masks ? scoring_.masked(score, bias) : score;
      const auto shown = [&](Vec x) KITCHEN_LAMBDA {
        return masks ? Scoring::unless_hidden(bias, x, 0.0f) : x;
      };
      const Vec weight = portable::exp2(lesser(0.0f, fused(lse, kFromNatural, score)));
      const Vec slope = weight * (load(slopes + at) - delta);
      if (masks && gradients_.of_scores.present()) {
        store_scores(first, block * kKeyBlock + key, shown(slope));
      }
      keep(weights + at, shown(weight));
      keep(slopes + at, shown(caps ? slope * fused(-capped, capped, 1.0f) : slope));
    }
  }

  void store_scores(Index first, Index key, Vec slope) const {
    float lanes[Vec::kSize];
    Whole{0}.store(lanes, slope + 0.0f);
    const View& target = gradients_.of_scores;
    const Index column = target.rows.columns[queries_.sequence->place(key)];
    for (Index row = first; row < queries_.panel(first).end; ++row) {
      target.scalar(queries_.offset(target, row) + column) = lanes[row - first];
    }
  }

  // Goes on with the chains of some keys: adds `factors.T @ panels` over some rows.
  void add_to_keys(Index block, Range keys, Range rows, const float* factors, const float* panels,
                   Index width, Index offset, bool finite) {
    const Index start = keys.begin * kRowPitch + rows.begin;
    const Index pitch = layout_.pitch;
    for (Index channel = 0; !rows.empty() && channel < width; channel += Vec::kSize) {
      float* const sums = key_sums_ + (block * kKeyBlock + keys.begin) * pitch + offset + channel;
      const float* const right = panels + channel / Vec::kSize * panel_size(kRows);
      const Operands operands{factors + start, 1, right + rows.begin * Vec::kSize, Vec::kSize,
                              rows.size()};
      multiply_rows<kRowPitch>(
          keys.size(), operands, {finite ? nullptr : bias_ + start},
          [=](Index key) KITCHEN_LAMBDA { return load(sums + key * pitch); },
          [=, count = keys.size()](Index key, Vec sum) KITCHEN_LAMBDA {
            if (key < count) {  // The padding of a tile is the next key.
              keep(sums + key * pitch, sum);
            }
          });
    }
  }

  const Problem& problem_;
  const Gradients& gradients_;
  const Scoring scoring_;
  const KeySums layout_;
  const Index key_pitch_, sums_size_;
  Scratch scratch_;
  Queries queries_;
  KeyReader key_reader_, value_reader_;
  float *q_by_channel_, *grad_by_channel_, *q_, *grad_;
  float *k_by_channel_, *v_by_channel_, *k_;
  float *weights_, *slopes_, *bias_;  // A row for each key, with a lane for each query.
  float *sums_, *rows_;
  float lses_[kRows] = {}, deltas_[kRows] = {};
  Head head_{};
  float* key_sums_ = nullptr;
  bool finite_q_ = true, finite_grad_ = true;
};

// The heads of queries, numbered so that those which share their keys follow one another.
class Members {
 public:
  Members(const Problem& problem, const Gradients& gradients)
      : groups(problem.batches * problem.key_heads),
        per_group(problem.responses * problem.group),
        problem_(problem),
        gradients_(gradients),
        layout_(problem, gradients) {}

  Head operator[](Index member) const {
    const Index group = member / per_group, index = member % per_group;
    return {group / problem_.key_heads, index / problem_.group,
            group % problem_.key_heads * problem_.group + index % problem_.group};
  }

  // Adds a member's sums for some keys to the totals, and stores those that are then complete.
  void merge(Index member, Range keys, const float* sums, float* totals) const {
    const Head head = (*this)[member];
    const Head key_head{head.batch, head.response, head.head / problem_.group};
    const Sequence& sequence = problem_.sequences[head.batch];
    for (Index key = keys.begin; key < smaller(keys.end, sequence.kept); ++key) {
      const bool shared = key < problem_.shared_keys;
      const Index sharers = shared ? per_group : problem_.group;
      const Index index = member % sharers;
      const float* row = sums + key * layout_.pitch;
      float* const total = totals + key * layout_.pitch;
      if (index > 0) {
        add_to(total, std::exchange(row, total), layout_.pitch);
      } else if (sharers > 1) {
        std::memcpy(total, row, layout_.pitch * sizeof(float));
      }
      if (index + 1 == sharers) {
        const Index token =
            shared ? sequence.first_key + sequence.place(key) : key - problem_.shared_keys;
        const auto store = [&](const KeyViews& views, Index offset, double factor) {
          if (const View& view = shared ? views.shared : views.own; view.present()) {
            store_row(view.of(key_head), token, row + offset, static_cast<float>(factor));
          }
        };
        store(gradients_.of_k, 0, problem_.scale);
        store(gradients_.of_v, layout_.of_v, 1.0);
      }
    }
  }

  // Clears the gradients of a group's keys that no member will store.
  void clear_unused(Index group) const {
    const Head head{group / problem_.key_heads, 0, group % problem_.key_heads};
    const Sequence& sequence = problem_.sequences[head.batch];
    for (const KeyViews* views : {&gradients_.of_k, &gradients_.of_v}) {
      const bool has_unused = sequence.before || per_group == 0;
      for (Index place = 0; has_unused && place < sequence.keys; ++place) {
        const bool shared = place < problem_.shared_keys;
        if (per_group > 0 && sequence.before[place] < sequence.before[place + 1]) {
          continue;
        }
        if (shared && views->shared.present()) {
          clear_row(views->shared.of(head), sequence.first_key + place);
        }
        for (Index response = 0; !shared && views->own.present() && response < problem_.responses;
             ++response) {
          clear_row(views->own.of({head.batch, response, head.head}), place - problem_.shared_keys);
        }
      }
    }
  }

  Index sums_size() const { return layout_.size; }

  const Index groups, per_group;

 private:
  const Problem& problem_;
  const Gradients& gradients_;
  const KeySums layout_;
};

// Each thread takes all members of a group.
void run_groups(const Problem& problem, const Gradients& gradients, const Members& members,
                Index threads) {
  Tasks tasks(members.groups);
  tasks.run(threads, [&] {
    Worker worker(problem, gradients);
    Scratch scratch;
    float* const sums = scratch.take(members.sums_size());
    float* const totals = members.per_group > 1 ? scratch.take(members.sums_size()) : sums;
    for (Index group; tasks.take(group);) {
      for (Index index = 0; index < members.per_group; ++index) {
        const Index member = group * members.per_group + index;
        worker.run(members[member], sums);
        members.merge(member, {0, problem.most_keys}, sums, totals);
      }
    }
  });
}

// Each thread takes one member, and then they share the keys to merge them in order.
void run_waves(const Problem& problem, const Gradients& gradients, const Members& members,
               Index threads) {
  const Index size = members.sums_size();
  const Index count = members.groups * members.per_group;
  Scratch scratch;
  float* const totals = scratch.take((smaller(threads, count) + 1) * size);
  for (Index first = 0; first < count; first += threads) {
    const Index wave = smaller(threads, count - first);
    Tasks tasks(wave);
    tasks.run(threads, [&] {
      Worker worker(problem, gradients);
      for (Index slot; tasks.take(slot);) {
        worker.run(members[first + slot], totals + (slot + 1) * size);
      }
    });
    parallel_for(problem.most_keys, wave * (problem.depth + problem.value_depth + 1),
                 [&](Index begin, Index end) {
                   for (Index slot = 0; slot < wave; ++slot) {
                     members.merge(first + slot, {begin, end}, totals + (slot + 1) * size, totals);
                   }
                 });
  }
}

void backward(Form form, const Call& call) {
  const Tensor* const tensors = call.tensors;
  const Tensor* const outputs = tensors + 9;
  const bool shares = form == Form::kSharedPrefix;
  Scratch scratch;
  const Problem problem(form, tensors + 4, call.scalars, scratch);
  const Gradients gradients{problem.like_queries(tensors[0]),
                            problem.like_lse(tensors[1]),
                            problem.like_queries(tensors[2]),
                            problem.like_lse(tensors[3]),
                            problem.like_queries(outputs[0]),
                            problem.like_queries(shares ? kAbsent : outputs[3]),
                            problem.like_keys(outputs[1], shares ? outputs[3] : kAbsent),
                            problem.like_keys(outputs[2], shares ? outputs[4] : kAbsent)};
  const Members members(problem, gradients);
  parallel_for(members.groups, problem.most_keys + 1, [&](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      members.clear_unused(group);
    }
  });

  const Index threads = threads_for(problem.responses * problem.heads * problem.pairs *
                                    (problem.depth + problem.value_depth) / 4);
  const Index by_groups = divide_up(members.groups, threads) * members.per_group;
  const Index by_waves = divide_up(members.groups * members.per_group, threads);
  (10 * by_groups <= 11 * by_waves ? run_groups : run_waves)(problem, gradients, members, threads);
}

}  // namespace

KITCHEN_KERNEL(attention_backward) { backward(Form::kBatched, call); }
KITCHEN_KERNEL(attention_varlen_backward) { backward(Form::kPacked, call); }
KITCHEN_KERNEL(prefix_shared_attention_backward) { backward(Form::kSharedPrefix, call); }

}  // namespace kitchen::cpu::KITCHEN_ISA
