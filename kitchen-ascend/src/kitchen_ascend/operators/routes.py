"""The two kinds of kernel that call torch_npu, and how they rank."""

from collections.abc import Callable
from typing import Any

from kitchen.backend import Kernel, Op, Predicate

# An Ascend C kernel passes over its tensors once, and has the priority 90.
_SEVERAL_PASSES = 80


def direct(
    op: Op, function: Callable[..., Any], accepts: Predicate, *, one_pass: bool = True
) -> Kernel:
    """The vendor's operators take the tensors in their own dtype, as they lie."""
    priority = None if one_pass else _SEVERAL_PASSES
    return Kernel(op, function, accepts=accepts, name="torch_npu", priority=priority, untested=True)


def staged(op: Op, function: Callable[..., Any], accepts: Predicate) -> Kernel:
    """PyTorch first widens, joins or adds the tensors, so that the spec's rounding is kept."""
    name = "torch_npu_staged"
    return Kernel(op, function, accepts=accepts, name=name, priority=_SEVERAL_PASSES, untested=True)
