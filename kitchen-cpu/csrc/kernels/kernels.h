// Every kernel, under the name of its op. An in-place op shares the kernel of its twin.
#pragma once

#include "runtime/call.h"

// clang-format off
#define KITCHEN_KERNELS(X)                                                                   \
  X(silu) X(gelu) X(swiglu) X(geglu) X(add)                                                  \
  X(silu_backward) X(gelu_backward) X(swiglu_backward) X(geglu_backward)                     \
  X(broadcast_backward)                                                                      \
  X(rms_norm) X(layer_norm) X(add_rms_norm) X(add_layer_norm) X(adaln) X(rms_adaln)          \
  X(rms_norm_backward) X(layer_norm_backward) X(adaln_backward) X(rms_adaln_backward)        \
  X(rope) X(rms_rope) X(rotary) X(rms_rope_backward) X(rope_table_backward)                  \
  X(rotary_tables) X(varlen_positions)                                                       \
  X(linear) X(gemm) X(det_gemm) X(linear_weight_backward)                                    \
  X(attention) X(attention_varlen) X(prefix_shared_attention)                                \
  X(attention_backward) X(attention_varlen_backward) X(prefix_shared_attention_backward)     \
  X(causal_softmax) X(causal_softmax_backward)                                               \
  X(embedding) X(embedding_backward)                                                         \
  X(logp) X(logp_backward) X(linear_logp) X(linear_logp_backward)
// clang-format on

namespace kitchen::cpu::KITCHEN_ISA {

#define KITCHEN_DECLARE(name) KernelFunction name;
KITCHEN_KERNELS(KITCHEN_DECLARE)
#undef KITCHEN_DECLARE

// The first N of a call's tensors or scalars, to be named by a structured binding.
template <int N, class T>
KITCHEN_INLINE const T (&first(const T* values))
    [N] { return *reinterpret_cast<const T(*)[N]>(values); }

constexpr Tensor kAbsent{};

}  // namespace kitchen::cpu::KITCHEN_ISA
