"""One call of an op, as metadata."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from kitchen.dispatch.meta import TensorMeta

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op


def _check_absent(op: Op, described: object) -> None:
    """A check that forgets to return would otherwise make every call give None."""
    if described is not None or not all(result.optional for result in op.signature.results):
        raise TypeError(
            f"the `check` of {op.name} gave {described!r}, but must give a TensorMeta for each"
            " result, such as `x.dense()`"
        )


class Call:
    """A call that has passed its spec's check. Predicates, `prepare` and `select` hooks get one.

    `call["x"]` is the argument `x`: a `TensorMeta`, a scalar or None. `tensors` and `scalars` hold
    the arguments in the op's order, and `outputs` describes each result. Treat it as read-only.
    """

    __slots__ = ("device", "op", "outputs", "scalars", "tensors")

    def __init__(self, op: Op, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
        self.op = op
        self.tensors: tuple[TensorMeta | None, ...] = tensors
        self.scalars = scalars
        device: torch.device = tensors[0].device
        self.device = device
        for meta in tensors:
            if meta is not None and meta.device != device:
                names = op.signature.names
                raise ValueError(
                    f"`{names[tensors.index(meta)]}` is on {meta.device}, but must be on"
                    f" {device} with `{names[0]}`"
                )
        outputs = op.check(*tensors, *scalars)
        if type(outputs) is not tuple:
            if not isinstance(outputs, TensorMeta):
                _check_absent(op, outputs)
            outputs = () if outputs is None else (outputs,)
        self.outputs: tuple[TensorMeta | None, ...] = outputs

    def __getitem__(self, name: str) -> Any:
        names = self.op.signature.names
        if name not in names:
            raise KeyError(f"{self.op.name} has no parameter `{name}`, only {', '.join(names)}")
        return (self.tensors + self.scalars)[names.index(name)]

    def __repr__(self) -> str:
        named = zip(self.op.signature.names, self.tensors, strict=False)
        tensors = " ".join(f"{name}={meta}" for name, meta in named if meta is not None)
        return f"{self.op.name}  {tensors} on {self.device}"
