"""Attention: over padded batches, packed sequences, a shared prompt or a cache, and in int8.

The LSE is a result only if the caller or the backward pass needs it.
"""

from kitchen.ops.attention.cached import decode_attention, paged_attention
from kitchen.ops.attention.functions import attention, attention_varlen, prefix_shared_attention
from kitchen.ops.attention.int8 import int8_attention

__all__ = [
    "attention",
    "attention_varlen",
    "decode_attention",
    "int8_attention",
    "paged_attention",
    "prefix_shared_attention",
]
