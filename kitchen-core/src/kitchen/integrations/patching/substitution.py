"""Catches the PyTorch functions that a `forward` calls inline, and runs portable ones instead.

A form of call that is not known here runs as it is, so `coverage` finds it and refuses the model.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from kitchen.dispatch.autograd import will_differentiate
from kitchen.integrations.patching import composed
from kitchen.integrations.patching.tensors import KERNEL_DTYPES, PLAIN_TENSORS, is_plain
from kitchen.ops.activation import gelu, silu
from kitchen.ops.product import linear

#: It gets PyTorch's function and the call's arguments. With None it leaves the call to that.
_Substitute = Callable[..., Any]

#: How much is replaced. Each includes those before it:
#: gradients   what broadcasts, so that its gradient is summed in Kitchen's order. No value changes
#: elements    what works element by element
#: rows        what works along a token's own row
Reach = Literal["gradients", "elements", "rows"]


class Substitution(TorchFunctionMode):
    """`tokens` are the sizes of the axes that count tokens, which the reach "rows" needs.

    A sum across tokens is not replaced: it has no order that padding would not change.
    """

    def __init__(self, reach: Reach, tokens: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._substitutes = _BROADCASTING if reach == "gradients" else _ELEMENTWISE
        self._tokens = tokens if reach == "rows" else ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # Dynamo cannot follow its call of `super()` from here.
            func = torch.unflatten
        substitute = self._substitutes.get(func)
        if self._tokens and func in _ALONG_ROWS and args and self._has_rows(args[0]):
            substitute = _ALONG_ROWS[func]
        if substitute and args and "out" not in kwargs:
            takes_complex = substitute is _multiply and _is_complex(args[0])
            if takes_complex or is_plain(args[0]):
                result = substitute(func, *args, **kwargs)
                if result is not None:
                    return result
        return func(*args, **kwargs)

    def _has_rows(self, x: Tensor) -> bool:
        return any(
            x.ndim > len(tokens) and x.shape[: len(tokens)] == tokens
            for tokens in (self._tokens, (math.prod(self._tokens),))
        )


def suspended() -> contextlib.AbstractContextManager[Any]:
    """Leave the `Substitution` of an outer module for a while. It slows every call down."""
    if not is_compiling() and isinstance(_get_current_function_mode(), Substitution):
        return _pop_mode_temporarily()
    return contextlib.nullcontext()


def _is_complex(x: Any) -> bool:
    return type(x) in PLAIN_TENSORS and x.dtype == torch.complex64


def _is_last(x: Tensor, dim: object) -> bool:
    return type(dim) is int and dim in (-1, x.ndim - 1)


def _sigmoid(func: Any, x: Tensor) -> Tensor:
    return composed.sigmoid(x)


def _tanh(func: Any, x: Tensor) -> Tensor:
    return composed.tanh(x)


def _silu(func: Any, x: Tensor, inplace: bool = False) -> Tensor | None:
    return None if inplace else silu(x)


def _gelu(func: Any, x: Tensor, approximate: str = "none") -> Tensor:
    return gelu(x, approximate)


def _square(func: Any, x: Tensor) -> Tensor:
    return x * x


def _broadcasting(func: Any, x: Tensor, other: Any = None, **options: Any) -> Any:
    if options or not is_plain(other) or not will_differentiate(x, other):
        return None
    if x.dtype != other.dtype and 0 in (x.ndim, other.ndim):  # With axes it would set the dtype.
        return None
    shape = torch.broadcast_shapes(x.shape, other.shape)
    return func(composed.spread(x, shape), composed.spread(other, shape))


def _expand(func: Any, x: Tensor, *sizes: Any, **options: Any) -> Tensor | None:
    return composed.spread(x, func(x, *sizes, **options).shape) if will_differentiate(x) else None


def _multiply(func: Any, x: Tensor, other: Any = None, **options: Any) -> Any:
    if _is_complex(x):
        return composed.complex_product(x, other) if _is_complex(other) else None
    return _broadcasting(func, x, other, **options)


def _divide(func: Any, x: Tensor, other: Any = None, **options: Any) -> Any:
    if options or type(other) not in (int, float):
        return _broadcasting(func, x, other, **options)
    return composed.divided(x, other)


def _divide_in_place(func: Any, x: Tensor, other: Any = None, **options: Any) -> Any:
    if options or type(other) not in (int, float):
        return _broadcasting(func, x, other, **options)
    return x.copy_(composed.divided(x, other))


def _index(func: Any, x: Tensor, index: Any) -> Tensor | None:
    is_places = type(index) is Tensor and index.dtype == torch.int64 and index.device == x.device
    if x.ndim != 1 or not is_places or not will_differentiate(x):
        return None
    return composed.taken(x, torch.arange(len(x), device=x.device)[index])


def _linear(func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return linear(x, weight, bias) if is_plain(weight) and weight.ndim == 2 else None


def _softmax(func: Any, x: Tensor, dim: Any = None, dtype: Any = None, **unused: Any) -> Any:
    if not _is_last(x, dim) or dtype not in (None, *KERNEL_DTYPES):
        return None
    return composed.softmax(x.to(dtype or x.dtype))


def _sum(func: Any, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    keepdim = options.pop("keepdims", keepdim)
    if options or not _is_last(x, dim):
        return None
    sums = composed.row_sums(x)
    return sums if keepdim else sums.squeeze(-1)


def _topk(
    func: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if not largest or not _is_last(x, dim):
        return None
    return torch.return_types.topk(composed.top_k(x, k))


def _gather(func: Any, x: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor | None:
    return composed.gathered(x, index) if _is_last(x, dim) and not options else None


def _spellings(table: dict[str, _Substitute]) -> dict[Any, _Substitute]:
    return {
        getattr(owner, name): substitute
        for names, substitute in table.items()
        for name in names.split()
        for owner in (torch, Tensor, functional)
        if hasattr(owner, name)
    }


_BROADCASTING = _spellings(
    {
        "add add_ sub sub_ mul mul_ div div_": _broadcasting,
        "expand expand_as": _expand,
        "__getitem__": _index,
    }
)
_ELEMENTWISE = _BROADCASTING | _spellings(
    {
        "sigmoid": _sigmoid,
        "tanh": _tanh,
        "silu": _silu,
        "gelu": _gelu,
        "square": _square,
        "mul": _multiply,
        "div": _divide,
        "div_": _divide_in_place,
    }
)
_ALONG_ROWS = _spellings(
    {"linear": _linear, "softmax": _softmax, "sum": _sum, "topk": _topk, "gather": _gather}
)
