// The store into a paged cache: it copies the bits of each token's key and value to its slot.
//
// The spec has checked the slots. They are checked again as they are read, because another thread
// could have changed them since, and they become addresses here.
#include "kernels/kernels.h"
#include "kernels/matrix.h"

namespace kitchen::cpu::KITCHEN_ISA {
namespace {

// Copies tokens of `(tokens, heads, head size)` to `(blocks, block size, heads, head size)`.
template <class T>
class Copier {
 public:
  Copier(const Tensor& source, const Tensor& cache)
      : source_(source),
        cache_(cache),
        heads_(source.shape[kLastAxis - 1]),
        width_(source.width()),
        adjacent_(source.step() == 1 && cache.step() == 1) {
    if (adjacent_ && source.strides[kLastAxis - 1] == width_ &&
        cache.strides[kLastAxis - 1] == width_) {
      width_ *= std::exchange(heads_, 1);
    }
  }

  void operator()(Index token, Index block, Index offset) const {
    for (Index head = 0; head < heads_ && width_ > 0; ++head) {
      const T* const from = row(source_, 0, token, head);
      T* const to = row(cache_, block, offset, head);
      if (adjacent_) {
        std::memcpy(to, from, width_ * sizeof(T));
        continue;
      }
      for (Index channel = 0; channel < width_; ++channel) {
        to[channel * cache_.step()] = from[channel * source_.step()];
      }
    }
  }

 private:
  static T* row(const Tensor& tensor, Index block, Index token, Index head) {
    const auto& strides = first<3>(tensor.strides + kLastAxis - 3);
    return reinterpret_cast<T*>(tensor.data) + block * strides[0] + token * strides[1] +
           head * strides[2];
  }

  const Tensor &source_, &cache_;
  Index heads_, width_;
  bool adjacent_;
};

}  // namespace

KITCHEN_KERNEL(store_kv) {
  const Tensor &k = call.tensors[0], &v = call.tensors[1], &slots = call.tensors[4];
  const Tensor &k_cache = call.tensors[2], &v_cache = call.tensors[3];
  const Index blocks = k_cache.shape[kLastAxis - 3], block_size = k_cache.shape[kLastAxis - 2];
  const Index token_size = k.shape[kLastAxis - 1] * (k.width() + v.width());
  with_float_type(k.dtype, [&]<class T>() {
    const Copier<T> copy_key(k, k_cache), copy_value(v, v_cache);
    parallel_for(slots.width(), token_size, [&](Index begin, Index end) {
      for (Index token = begin; token < end; ++token) {
        const Index slot = element(slots, token);
        if (slot >= blocks * block_size) {
          throw std::out_of_range("`slots` is out of range");
        }
        if (slot >= 0) {
          copy_key(token, slot / block_size, slot % block_size);
          copy_value(token, slot / block_size, slot % block_size);
        }
      }
    });
  });
}

}  // namespace kitchen::cpu::KITCHEN_ISA
