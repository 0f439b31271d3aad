"""The sizes of the real models that the workloads stand for."""

# Attention inputs as (batch, tokens, heads, head size).
Z_IMAGE = (1, 4096, 30, 128)
WAN = (1, 12288, 16, 128)

# Qwen3-8B.
HIDDEN = 4096
MLP = 12288
QUERY_HEADS = 32
KEY_HEADS = 8
HEAD_SIZE = 128
VOCABULARY = 151936

# One step of decoding, and a prefill or a training batch.
TOKENS = (1, 512)
# Enough that a temporary of one byte for each element stands out in resident memory.
MEMORY_TOKENS = 4096
