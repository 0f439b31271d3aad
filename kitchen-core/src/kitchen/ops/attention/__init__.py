"""Attention: over padded batches, over packed sequences, and over a prompt that responses share.

The LSE is a result only if the caller or the backward pass needs it.
"""

from kitchen.ops.attention.functions import attention, attention_varlen, prefix_shared_attention

__all__ = ["attention", "attention_varlen", "prefix_shared_attention"]
