"""The axes along which an op can run on shards. An op that is not listed runs on whole tensors.

Axes with one name are cut alike, unless one has size 1 and is broadcast. `_` is an axis that must
be whole, and `...` stands for leading axes, which pair up from the right. Capitals name the axes
for which the ranks must work together.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

Label = str | int | None


class Axes(NamedTuple):
    """The first sharded argument decides how a call is cut."""

    arguments: dict[str, str]
    results: tuple[str, ...]


def labels(axes: str, ndim: int) -> list[Label]:
    """Return a label for each axis of a tensor, with None for one that must be whole."""
    named: list[Label] = [None if name == "_" else name for name in axes.split() if name != "..."]
    leading = range(len(named) - ndim, 0) if axes.startswith("...") else [None] * ndim
    return [*leading, *named][-ndim:] if ndim else []


def _alike(axes: str, *names: str, results: int = 1) -> Axes:
    return Axes(dict.fromkeys(names, axes), (axes,) * results)


def _rotation(rows: str = "... _", **tables: str) -> Axes:
    return Axes({"q": rows, "k": rows, **tables}, (rows, rows))


_ROWS, _HEADS, _MATRICES = "... _", "b h _ _", "... _ _ _"
_NORM = _alike(_ROWS, "x", "residual", "scale", "shift", results=2)
_PER_TOKEN = ("...", "...", _ROWS)

AXES: dict[str, Axes] = {
    **dict.fromkeys(("silu", "gelu"), _alike("...", "x")),
    **dict.fromkeys(("swiglu", "geglu"), _alike("...", "gate", "up")),
    "add": _alike("...", "a", "b"),
    **dict.fromkeys(("rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"), _NORM),
    **dict.fromkeys(("adaln", "rms_adaln"), _NORM),
    **dict.fromkeys(("rope", "rope_", "rms_rope", "rms_rope_"), _rotation(freqs_cis=_MATRICES)),
    **dict.fromkeys(("rotary", "rotary_"), _rotation(cos=_ROWS, sin=_ROWS)),
    "linear": Axes({"weight": "N K", "x": "... K", "bias": "N"}, ("... N",)),
    "gemm": Axes({"a": "... m _", "b": "... _ n", "c": "... m n"}, ("... m n",)),
    "attention": Axes(
        {**dict.fromkeys(("q", "k", "v", "attn_mask"), _HEADS), "key_padding_mask": "b _"},
        (_HEADS, "b h _"),
    ),
    "attention_varlen": Axes(dict.fromkeys("qkv", "_ h _"), ("_ h _", "_ h")),
    "embedding": Axes({"weight": "V d", "ids": "..."}, ("... d",)),
    "logp": Axes({"logits": "... V", "targets": "..."}, _PER_TOKEN),
    "linear_logp": Axes(
        {"weight": "V _", "bias": "V", "hidden": _ROWS, "targets": "..."}, _PER_TOKEN
    ),
}


def axes_of(op: str, tensors: Mapping[str, Tensor]) -> Axes:
    scales = [tensors[name] for name in ("q_scale", "k_scale") if name in tensors]
    if op.startswith("rms_rope") and any(scale.ndim == 2 for scale in scales):
        return _rotation("... _ _", freqs_cis="... _ _ _ _")  # A norm spans the heads.
    return AXES.get(op, Axes({}, ()))
