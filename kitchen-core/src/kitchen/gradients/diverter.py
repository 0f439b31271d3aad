"""Takes the gradients of parameters out of autograd's hands, and into their accounts."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from kitchen.dispatch.autograd import Formula, Recorded, Saved
from kitchen.gradients.account import Account, current_backward
from kitchen.gradients.addends import ADDERS, Use
from kitchen.gradients.batch import Batch
from kitchen.gradients.chunks import divert_attention

# How far behind a head's input the last op of the model's stack may lie.
_MOST_STEPS = 256


@dataclasses.dataclass
class Books:
    """What a block has collected. `accounts` are by the id of their parameter."""

    accounts: dict[int, Account]
    has_stacks: bool
    latest: Batch | None = None
    is_open: bool = True
    #: The batch of each result of a stack, by its storage.
    results: WeakIdKeyDictionary = dataclasses.field(default_factory=WeakIdKeyDictionary)
    #: The backward passes that have added to an account, and have not reached their end.
    unfinished: set[int] = dataclasses.field(default_factory=set)

    def watch_backward(self) -> None:
        if (backward := current_backward()) not in self.unfinished:
            self.unfinished.add(backward)
            finish = functools.partial(self.unfinished.discard, backward)
            torch.autograd.Variable._execution_engine.queue_callback(finish)

    def batch_of(self, x: Tensor) -> Batch | None:
        """Find the call of a stack that made the input of a head."""
        batch = _batch_behind(x)
        if batch is None and type(x) is Tensor:
            batch = self.results.get(x.untyped_storage())
        if batch is None and self.latest and self.latest.may_have_made(x.shape[:-1]):
            batch = self.latest
        return batch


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
        elif call.op.name == "attention_varlen" and self.books.has_stacks:
            raise RuntimeError(
                "packed sequences run outside the call of a module that takes `input_ids`, but"
                " must run inside one, to tell the samples apart. Call that module, and not its"
                " `forward`"
            )
        if call.op.name == "attention" and type(call.arguments["q"]) is Tensor:
            return divert_attention(call)
        if call.op.name not in ADDERS:
            return None
        add, main = ADDERS[call.op.name]
        books, formula, names, uses = self.books, call.formula, call.op.signature.names, {}
        for name in ("weight", "bias"):
            account, transposed, shared_by = self._origin(call.arguments.get(name))
            if account and (call.op.name != "embedding" or not transposed):
                batch = self.batch or books.batch_of(call.arguments[main])
                ordinal = 0
                if batch:
                    call.node.kitchen_batch = batch  # For the further layers of a head.
                    ordinal = batch.uses[account] = batch.uses[account] + 1
                across = call.columns_across
                uses[name] = Use(account, transposed, batch, ordinal, across, shared_by)
        if uses and DistributedDataParallel._get_active_ddp_module() is not None:
            raise RuntimeError(
                "the model is called through DistributedDataParallel, which would never see the"
                " gradients. Call its `module`, and pass the ranks as `group`"
            )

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
                books.watch_backward()
                for use in taken.values():
                    use.account.begin_use(use.shared_by)
                with torch.no_grad():
                    add(taken, saved, *grads)
            rest = saved.without(*taken)
            return formula(rest, *grads) if any(map(rest.wants, names)) else {}

        return diverted if uses else None

    def _origin(self, tensor: Tensor | None) -> tuple[Account | None, bool, tuple[Any, ...]]:
        """Find the parameter that was cast, transposed or unwrapped to give this tensor."""
        if tensor is None or not tensor.requires_grad:
            return None, False, ()
        node: Any = tensor.grad_fn
        transposed, shared_by = False, []
        while node is not None and not hasattr(node, "variable"):
            swaps = node.name() == "PermuteBackward0" and node._saved_dims == (1, 0)
            if swaps or (node.name() == "TBackward0" and tensor.ndim == 2):
                transposed = not transposed
            elif hasattr(node, "shared_by"):
                shared_by.append(node.shared_by)
            elif node.name() != "ToCopyBackward0" and not _only_unwraps(node):
                return None, False, ()
            node = node.next_functions[0][0]
        account = self.books.accounts.get(id(tensor if node is None else node.variable))
        if account and account.parameter.device != tensor.device:
            return None, False, ()
        return account, transposed, tuple(filter(None, shared_by))


def _only_unwraps(node: Any) -> bool:
    """`to_local` can be told that the gradient is a partial sum, which PyTorch is to finish."""
    if node.name() != "_ToTorchTensorBackward":
        return False
    own = node.dtensor_spec.placements
    return tuple(node.grad_placements or own) == own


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
