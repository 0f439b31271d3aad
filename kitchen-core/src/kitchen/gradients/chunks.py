"""Gives keys and values the gradient of a whole sequence, when it runs in chunks through a cache.

Autograd would add up one rounded gradient for each chunk that sees a key. Here a chunk hands its
queries to the one before it instead. That sums over them and its own in one call, for its own keys.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kitchen.dispatch.autograd import Formula, Gradients, Recorded, Saved
from kitchen.gradients.account import current_backward

_MARK = "kitchen.chunk"
_OPTIONS = ("causal", "scale", "window", "softcap", "out_dtype")
_OF_QUERIES = ("q", "out", "lse")
_OF_KEYS = ("k", "v", "key_padding_mask")
# With these a cache keeps its keys or casts them. The lengths show if a slice dropped any.
_KEEPING = ("SliceBackward0", "AliasBackward0", "ToCopyBackward0")


class _Later(NamedTuple):
    """The queries from some place to the last, with the two upstream gradients, and all keys."""

    backward: int
    queries: list[Tensor]
    keys: dict[str, Tensor | None]


class _Chunk:
    def __init__(self, call: Recorded) -> None:
        given = call.arguments
        q, k, v, mask = (given[name] for name in ("q", *_OF_KEYS))
        self.start, self.end = k.shape[2] - q.shape[2], k.shape[2]
        self.earlier: _Chunk | None = None
        self._is_continued = False
        self._formula, self._node = call.formula, weakref.ref(call.node)
        self._kind = (q.shape[:2], k.shape[:2], q.dtype, *map(given.__getitem__, _OPTIONS))
        self._mask = q.new_ones(len(q), self.end, dtype=torch.bool) if mask is None else mask
        self._constants = [None if tensor.requires_grad else tensor for tensor in (k, v)]
        self._ran_in: int | None = None
        self._later: _Later | None = None

    def follow(self, earlier: _Chunk) -> None:
        if earlier._is_continued or (earlier.end, earlier._kind) != (self.start, self._kind):
            return
        for ours, theirs in zip(self._constants, earlier._constants, strict=True):
            if (ours is None) != (theirs is None):
                return
            if ours is not None and not torch.equal(ours[:, :, : self.start], theirs):  # type: ignore[arg-type]
                return
        if torch.equal(self._mask[:, : self.start], earlier._mask):
            self.earlier, earlier._is_continued = earlier, True

    def _heir(self) -> _Chunk | None:
        """Return the nearest earlier chunk whose turn is still to come."""
        chunk = self.earlier
        while chunk is not None:
            node = chunk._node()
            if node and chunk._ran_in != self._ran_in and torch._C._will_engine_execute_node(node):
                break
            chunk = chunk.earlier
        return chunk

    def gradients(self, saved: Saved, grad: Tensor | None, grad_lse: Tensor | None) -> Any:
        self._ran_in = current_backward()
        later, self._later = self._later, None
        later = later if later and later.backward == self._ran_in else None
        heir = self._heir()
        if later is None and grad is None and grad_lse is None:
            return {}
        if later is None and heir is None:
            return self._formula(saved, grad, grad_lse)

        queries = [getattr(saved, name).detach() for name in _OF_QUERIES]
        pairs = ((grad, saved.out), (grad_lse, saved.lse))
        queries += [torch.zeros_like(result) if given is None else given for given, result in pairs]
        keys = {name: getattr(saved, name) for name in _OF_KEYS}
        if later:
            queries = [torch.cat(pair, 2) for pair in zip(queries, later.queries, strict=True)]
            keys = later.keys
        whole = saved.without()
        vars(whole).update(zip(_OF_QUERIES, queries, strict=False), **keys)
        gradients: Gradients = dict(self._formula(whole, *queries[len(_OF_QUERIES) :]))

        for name, length in (("q", self.end - self.start), ("k", self.end), ("v", self.end)):
            if (gradient := gradients[name]) is not None:
                gradients[name] = gradient[:, :, :length]
                if heir and name != "q":
                    gradient[:, :, : heir.end] = 0
        if heir:
            # The chunks in between have no gradient, and such a query takes no part.
            idle = [(0, 0) * (part.ndim - 3) + (self.start - heir.end, 0) for part in queries]
            keys = {name: None if key is None else key.detach() for name, key in keys.items()}
            heir._later = _Later(self._ran_in, list(map(functional.pad, queries, idle)), keys)
        return gradients


def _source(node: Any) -> Any:
    while node is not None and node.name() in _KEEPING:
        node = node.next_functions[0][0]
    return node


def divert_attention(call: Recorded) -> Formula | None:
    given = call.arguments
    sources = [_source(given[name].grad_fn) for name in "kv" if given[name].requires_grad]
    if not given["causal"] or given["attn_mask"] is not None or not given["return_lse"]:
        return None
    if not sources or any(node is None or node.name() != "CatBackward0" for node in sources):
        return None
    chunk = _Chunk(call)
    before = [_source(node.next_functions[0][0]) for node in sources]
    marks = [node and node.metadata.get(_MARK) for node in before]
    if marks[0] and marks == [(marks[0][0], index) for index in range(len(marks))]:
        chunk.follow(marks[0][0])
    for index, node in enumerate(sources):
        node.metadata[_MARK] = (chunk, index)
    return chunk.gradients
