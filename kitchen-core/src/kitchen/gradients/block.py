"""The block in which gradients are collected, and at whose end they reach `.grad`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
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
            the place of `DistributedDataParallel`. None sums over no ranks: for all of them, give
            `torch.distributed.group.WORLD`.

    Raises:
        RuntimeError: In the backward pass, if a parameter gets a gradient in another way than as
            the weight or bias of a `linear`, `linear_logp`, `embedding` or norm. Also if an
            optimizer steps in the block, and at its end if a backward pass has failed in it.
    """
    _check(model)
    if group is not None:
        from kitchen.distributed.exchange import resolved

        resolved(group)
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    accounts = {id(parameter): Account(name, parameter) for name, parameter in trained}
    takers = stacks(model)
    books = Books(accounts, has_stacks=bool(takers))
    with modes.deterministic(), contextlib.ExitStack() as undo:
        undo.callback(accounts.clear)
        undo.callback(setattr, books, "is_open", False)
        undo.enter_context(modes.diverting(Diverter(books)))
        undo.enter_context(register_optimizer_step_pre_hook(functools.partial(_refuse_step, books)))
        for account in accounts.values():
            undo.callback(account.clear)
            undo.enter_context(_hooks_held_back(account.parameter))
            refuse = functools.partial(_refuse, books, account)
            undo.enter_context(account.parameter.register_hook(refuse))
        calls = _Calls(books)
        for stack in takers:
            undo.enter_context(stack.register_forward_pre_hook(calls.enter, with_kwargs=True))
            undo.enter_context(stack.register_forward_hook(calls.leave, always_call=True))
        yield
        with torch.no_grad():
            totals = [(each.parameter, each.total(group)) for each in _used(model, books, group)]
    while totals:
        _add_to_grad(*totals.pop())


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


@contextlib.contextmanager
def _hooks_held_back(parameter: Any) -> Iterator[None]:
    """Autograd calls a parameter's own hooks even where its gradient was diverted."""

    def if_there_is_one(hook: Callable[[Tensor], Any], grad: Tensor | None) -> Any:
        return None if grad is None else hook(grad)

    before, after = parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}
    kept = [(hooks, dict(hooks)) for hooks in (before, after)]
    before.update({key: functools.partial(if_there_is_one, hook) for key, hook in before.items()})
    after.update(dict.fromkeys(after, lambda _: None))
    try:
        yield
    finally:
        for hooks, own in kept:
            hooks.update({key: hook for key, hook in own.items() if key in hooks})


def _refuse_step(books: Books, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    for parameter in itertools.chain(*(each["params"] for each in optimizer.param_groups)):
        if (account := books.accounts.get(id(parameter))) and account.is_used:
            raise RuntimeError(
                "an optimizer steps inside an `invariant_gradients` block, but must step after it:"
                f" only then does `{account.name}` get its `.grad`"
            )


def _refuse(books: Books, account: Account, grad: Tensor | None) -> None:
    if grad is None or not accumulates(account.parameter):
        return
    # A torch.autograd.Function hands on zeros where it gets no gradient.
    if getattr(grad, "_local_tensor", grad).any():
        books.watch_backward()
        raise RuntimeError(
            f"`{account.name}` got a gradient from autograd, which depends on the batch. In this"
            " block a parameter must be the weight or bias of Kitchen's linear, linear_logp,"
            " embedding or norms. Patch the model, and run its forward pass in the block, on its"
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
            results = tuple(output.values()) if isinstance(output, Mapping) else output
            results = results if isinstance(results, tuple) else (results,)
            if (cache := cache_in(results)) is not None:
                self._last_of_cache[cache] = diverter.batch
            for result in results:
                if type(result) is Tensor and result.layout == torch.strided and diverter.batch:
                    self._books.results[result.untyped_storage()] = diverter.batch
                    diverter.batch.is_recorded |= result.requires_grad
            modes.state.diverter = Diverter(self._books)


def _fault(model: nn.Module, books: Books) -> str | None:
    """Say why this rank's sums are not the model's gradient."""
    if books.unfinished:
        return (
            "a backward pass failed in this `invariant_gradients` block, and its part of the sums"
            " cannot be taken back. Catch the error outside the block, and start a new one"
        )
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in books.accounts:
            return (
                f"`{name}` became trainable inside the `invariant_gradients` block, but must be so"
                " when it starts"
            )
    return None


def _used(model: nn.Module, books: Books, group: dist.ProcessGroup | None) -> list[Account]:
    """Return the accounts that any rank has added to. If one rank has a fault, all raise."""
    accounts, fault = list(books.accounts.values()), _fault(model, books)
    flags = [*(account.is_used for account in accounts), fault is not None]
    first = accounts[0].parameter if accounts else next(model.parameters(), None)
    if group is not None and first is not None:
        from kitchen.distributed.agreement import check_agreement, describe

        listing = ";".join(describe(account.parameter) for account in accounts)
        digest = hashlib.sha256(listing.encode()).hexdigest()[:8]
        call = f"{len(accounts)} trained parameters, of shapes {digest}"
        check_agreement(call, first.device, group)
        anywhere = torch.tensor(flags, dtype=torch.int32, device=first.device)
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, group)
        flags = anywhere.tolist()
    if flags[-1]:
        raise RuntimeError(fault or "the `invariant_gradients` block of another rank has failed")
    return list(itertools.compress(accounts, flags))


def _add_to_grad(parameter: Any, gradient: Tensor) -> None:
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import DTensor

        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        gradient = DTensor.from_local(
            gradient, parameter.device_mesh, parameter.placements, **layout
        )
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        parameter.backward(gradient)
    elif parameter.grad is None:
        parameter.grad = gradient
    else:
        parameter.grad.detach().add_(gradient)
