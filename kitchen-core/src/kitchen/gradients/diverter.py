"""Takes the gradients of parameters out of autograd's hands, and into their accounts."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from kitchen.dispatch.autograd import Formula, Recorded, Saved
from kitchen.gradients.account import Account
from kitchen.gradients.addends import ADDERS, Use
from kitchen.gradients.batch import Batch
from kitchen.gradients.chunks import divert_attention

# How far behind a head's input the last op of the model's stack may lie.
_MOST_STEPS = 256


@dataclasses.dataclass
class Books:
    """What a block has collected. `accounts` are by the id of their parameter."""

    accounts: dict[int, Account]
    latest: Batch | None = None
    is_open: bool = True


def accumulates(parameter: Tensor) -> bool:
    """Is the backward pass that is running one that adds to this parameter's `.grad`?"""
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(parameter).node)
    except RuntimeError:  # torch.autograd.grad will return the gradient instead.
        return False


@dataclasses.dataclass(frozen=True)
class Diverter:
    """Outside the call of a model's stack, it has no `batch`."""

    books: Books
    batch: Batch | None = None

    def __call__(self, call: Recorded) -> Formula | None:
        if self.batch:
            call.node.kitchen_batch = self.batch
        if call.op.name == "attention" and type(call.arguments["q"]) is Tensor:
            return divert_attention(call)
        if call.op.name not in ADDERS:
            return None
        add, main = ADDERS[call.op.name]
        books, formula, uses = self.books, call.formula, {}
        for name in ("weight", "bias"):
            account, transposed = self._origin(call.arguments.get(name))
            if account and (call.op.name != "embedding" or not transposed):
                batch = self.batch or _batch_behind(call.arguments[main]) or books.latest
                ordinal = 0
                if batch:
                    ordinal = batch.uses[account] = batch.uses[account] + 1
                uses[name] = Use(account, transposed, batch, ordinal, call.columns_across)

        def diverted(saved: Saved, *grads: Tensor | None) -> Any:
            if all(grad is None for grad in grads):
                return {}
            taken = {name: use for name, use in uses.items() if accumulates(use.account.parameter)}
            if taken:
                if not books.is_open:
                    raise RuntimeError(
                        "`backward` runs after the `invariant_gradients` block of its forward pass"
                        " has ended, but must run inside it"
                    )
                for use in taken.values():
                    use.account.is_used = True
                with torch.no_grad():
                    add(taken, saved, *grads)
            return formula(saved.without(*taken), *grads)

        return diverted if uses else None

    def _origin(self, tensor: Tensor | None) -> tuple[Account | None, bool]:
        """Find the parameter that was cast, transposed or unwrapped to give this tensor."""
        if tensor is None or not tensor.requires_grad:
            return None, False
        node: Any = tensor.grad_fn
        transposed, shared_by = False, None
        while node is not None and not hasattr(node, "variable"):
            swaps = node.name() == "PermuteBackward0" and node._saved_dims == (1, 0)
            if swaps or (node.name() == "TBackward0" and tensor.ndim == 2):
                transposed = not transposed
            elif hasattr(node, "shared_by"):
                shared_by = shared_by or node.shared_by
            elif node.name() not in ("ToCopyBackward0", "_ToTorchTensorBackward"):
                return None, False
            node = node.next_functions[0][0]
        account = self.books.accounts.get(id(tensor if node is None else node.variable))
        if account and shared_by:
            account.shared_by = shared_by
        return account, transposed


def _ancestors(node: Any) -> Iterator[Any]:
    waiting = deque([node])
    while waiting:
        if (node := waiting.popleft()) is not None:
            yield node
            waiting.extend(earlier for earlier, _ in node.next_functions)


def _batch_behind(tensor: Tensor) -> Batch | None:
    for node in itertools.islice(_ancestors(tensor.grad_fn), _MOST_STEPS):
        if batch := getattr(node, "kitchen_batch", None):
            return batch
    return None
