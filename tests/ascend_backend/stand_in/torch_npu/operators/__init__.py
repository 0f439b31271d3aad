"""`torch.ops.npu`: the vendor's schemas, with the formulas and the limits that it documents.

The sources are the docs in the torch-npu 2.13.0 wheel and in op-plugin, and those of the CANN
operators behind them, for the Atlas A2. Where they are silent on rounding, the order of arithmetic
is that of the vendor's published kernels. Nothing here is shared with kitchen_ascend, so that each
checks the other.
"""

from torch_npu.operators import (  # noqa: F401
    activation,
    attention,
    cache,
    cached_attention,
    norm,
    product,
    quant,
    rope,
)
