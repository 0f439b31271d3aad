"""The block in which gradients are collected, and at whose end they reach `.grad`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from kitchen.dispatch import modes
from kitchen.gradients.account import Account
from kitchen.gradients.batch import Batch, cache_in, parameter_names, stacks
from kitchen.gradients.diverter import Books, Diverter, accumulates


@contextlib.contextmanager
def invariant_gradients(
    model: nn.Module, *, group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Sum the gradients of a model's parameters so that batching cannot change their bits.

    Run the forward and backward passes of any number of micro-batches in the block, which is also
    a `deterministic` one. When it ends, each parameter's sum is added to its `.grad`. If it ends
    with an error, nothing is.

    Args:
        model: A patched model, or one that is built on Kitchen's ops. Its samples are the rows
            of `input_ids`, or the sequences packed in them. A model that takes no `input_ids` has
            its samples along the first axis.
        group: The data-parallel ranks, whose gradients are summed and not averaged. This takes
            the place of `DistributedDataParallel`.

    Raises:
        RuntimeError: In the backward pass, if a parameter gets a gradient in another way than as
            the weight or bias of a `linear`, `linear_logp`, `embedding` or norm.
    """
    _check(model)
    if group is not None:
        from kitchen.distributed.exchange import resolved

        resolved(group)
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    books = Books({id(parameter): Account(name, parameter) for name, parameter in trained})
    with modes.deterministic(), contextlib.ExitStack() as undo:
        undo.callback(books.accounts.clear)
        undo.callback(setattr, books, "is_open", False)
        undo.enter_context(modes.diverting(Diverter(books)))
        for name, parameter in trained:
            undo.enter_context(parameter.register_hook(functools.partial(_refuse, name, parameter)))
        calls = _Calls(books)
        for stack in stacks(model):
            undo.enter_context(stack.register_forward_pre_hook(calls.enter, with_kwargs=True))
            undo.enter_context(stack.register_forward_hook(calls.leave, always_call=True))
        yield
        with torch.no_grad():
            for account in _used(list(books.accounts.values()), group):
                _add_to_grad(account.parameter, account.total(group))


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but is {type(model).__name__}")
    if modes.state.diverter:
        raise RuntimeError(
            "an `invariant_gradients` block is open already. For several models, open one on a"
            " torch.nn.ModuleList of them"
        )
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise TypeError(
                "`model` is a DistributedDataParallel, which sums in its own order. Use its"
                " `module`, and pass the ranks as `group`"
            )
        if hasattr(module, "_get_fsdp_state") or hasattr(module, "_fsdp_wrapped_module"):
            raise TypeError(
                "`model` is sharded by FSDP, which sums in its own order, but must be whole or"
                " tensor-parallel"
            )


def _refuse(name: str, parameter: Tensor, grad: Tensor | None) -> None:
    # `to_local` hands on zeros where it gets no gradient.
    if grad is not None and accumulates(parameter) and getattr(grad, "_local_tensor", grad).any():
        raise RuntimeError(
            f"`{name}` got a gradient from autograd, which depends on the batch. In this block a"
            " parameter must be the weight or bias of Kitchen's linear, linear_logp, embedding or"
            " norms. Patch the model, and run its forward pass in the block, on the block's"
            " thread and without torch.compile; or freeze the parameter"
        )


class _Calls:
    """The hooks that give each call of a stack its batch."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._last_of_cache = WeakIdKeyDictionary()

    def _diverter(self) -> Diverter | None:
        current = modes.state.diverter
        return current if isinstance(current, Diverter) and current.books is self._books else None

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._diverter():
            arguments = dict(zip(parameter_names(module), args, strict=False), **kwargs)
            cache = cache_in(arguments.values())
            continues = cache is not None and cache.get_seq_length() > 0
            batch = Batch(arguments, self._last_of_cache.get(cache) if continues else None)
            if cache is not None:
                self._last_of_cache[cache] = batch
            self._books.latest = batch
            modes.state.diverter = Diverter(self._books, batch)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if diverter := self._diverter():
            results = output.values() if isinstance(output, Mapping) else output
            if isinstance(output, Mapping | tuple) and (cache := cache_in(results)) is not None:
                self._last_of_cache[cache] = diverter.batch
            modes.state.diverter = Diverter(self._books)


def _used(accounts: list[Account], group: dist.ProcessGroup | None) -> list[Account]:
    """Return the accounts that any rank has added to."""
    if group is None or not accounts:
        return [account for account in accounts if account.is_used]
    from kitchen.distributed.agreement import check_agreement, describe

    device = accounts[0].parameter.device
    listing = ";".join(describe(account.parameter) for account in accounts)
    digest = hashlib.sha256(listing.encode()).hexdigest()[:8]
    check_agreement(f"{len(accounts)} trained parameters, of shapes {digest}", device, group)
    anywhere = torch.tensor([each.is_used for each in accounts], dtype=torch.uint8, device=device)
    dist.all_reduce(anywhere, dist.ReduceOp.MAX, group)
    return list(itertools.compress(accounts, anywhere.tolist()))


def _add_to_grad(parameter: Any, gradient: Tensor) -> None:
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import DTensor

        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        gradient = DTensor.from_local(
            gradient, parameter.device_mesh, parameter.placements, **layout
        )
    if parameter.grad is None:
        parameter.grad = gradient
    else:
        parameter.grad += gradient
