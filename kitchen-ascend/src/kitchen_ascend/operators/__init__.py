"""Kernels that call the fused operators of torch_npu. docs/ascend-operators.md lists them.

Nothing here imports torch_npu, so the table and its predicates work on any machine.
"""

from kitchen.backend import Kernel
from kitchen_ascend.operators import (
    activation,
    attention,
    attention_cached,
    cache,
    int8_product,
    norm,
    product,
    quant,
    rope,
    vendor,
)


def table() -> list[Kernel]:
    families = (
        activation,
        attention,
        attention_cached,
        cache,
        int8_product,
        norm,
        product,
        quant,
        rope,
    )
    return [kernel for family in families for kernel in family.kernels()]


def missing() -> list[str]:
    """Name the operators, or the arguments of operators, that the loaded torch_npu lacks."""
    lacks = (operator.lack() for operator in vendor.OPERATORS)
    return list(dict.fromkeys(filter(None, lacks)))


def clear_caches() -> None:
    """Free what is kept on the device between calls: the causal mask, and ConvRot's matrices."""
    attention.triangle.cache_clear()
    int8_product.rotation.cache_clear()
