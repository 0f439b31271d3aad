"""Runs the batches of a layout, and keeps what a comparison needs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.dispatch.selection import NoKernelError
from kitchen.dispatch.tracing import trace
from kitchen.gradients import invariant_gradients
from kitchen.integrations import loading
from kitchen.integrations.patching.coverage.entrance import unwatched
from kitchen.integrations.verification import digests, passes
from kitchen.integrations.verification.digests import Summary
from kitchen.integrations.verification.layouts import Batch
from kitchen.integrations.verification.recorder import Recorder, Recording
from kitchen.integrations.verification.subject import Subject
from kitchen.integrations.verification.tokens import IGNORED, PADDING, Tokens
from kitchen.ops.tokens import logp

#: Yields the rows of a parameter's gradient, given its name.
Gather = Callable[[str, Tensor], Iterable[Tensor]]


@dataclass
class Run:
    """The outcome of one layout.

    Attributes:
        logprobs: One for each slot, in fp32. None if the model could not run.
        gradients: For each parameter that got one. None if it did not train.
        served: The kernels that served each op.
    """

    logprobs: Tensor | None = None
    gradients: dict[str, Summary] | None = None
    recording: Recording = field(default_factory=Recording)
    served: dict[str, set[str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    seconds: float = 0.0


def could_not_run(error: BaseException) -> str:
    kind = "" if isinstance(error, NoKernelError) else f"{type(error).__name__}: "
    notes = getattr(error, "__notes__", ())
    return "\n".join([f"it could not run: {kind}{str(error).strip()}", *notes])


def new_cache(model: nn.Module) -> dict[str, Any]:
    """Return the arguments for calls that share an empty cache."""
    import transformers

    cache = transformers.DynamicCache(config=model.config)
    return {loading.cache_argument(model): cache, "use_cache": True}


def attempt(
    subject: Subject,
    tokens: Tokens,
    batches: list[Batch],
    trains: bool,
    advance: Callable[[int], None],
    scores_only: bool = False,
) -> Run:
    """Like `run`, but an error becomes a problem. A forward pass may then still show the drift."""
    try:
        return run(subject, tokens, batches, trains, advance, scores_only=scores_only)
    except Exception as error:  # It makes the cell red, and the other cells go on.
        problem = could_not_run(error)
    result = Run()
    with contextlib.suppress(Exception), unwatched():
        result = run(subject, tokens, batches, False, advance, scores_only=scores_only)
    result.problems.append(problem)
    return result


def run(
    subject: Subject,
    tokens: Tokens,
    batches: list[Batch],
    trains: bool,
    advance: Callable[[int], None],
    gather: Gather = lambda name, gradient: digests.pieces(gradient),
    scores_only: bool = False,
) -> Run:
    """`scores_only` leaves out the checksums, and of training all but its forward pass."""
    if not trains or scores_only or subject.settings.stock:
        return _run_once(subject, tokens, batches, trains, advance, gather, scores_only)
    result = None
    for names in passes.groups(subject.model, tokens.count):
        with passes.training_only(subject.model, set(names)):
            shown = advance if result is None else lambda count: None
            found = _run_once(subject, tokens, batches, True, shown, gather, False)
        result = found if result is None else _joined(result, found)
    assert result is not None
    return result


def _joined(first: Run, later: Run) -> Run:
    """Add the gradients of a further pass, whose forward pass must repeat the first one's."""
    assert first.logprobs is not None and later.logprobs is not None
    if not torch.equal(first.logprobs.view(torch.int32), later.logprobs.view(torch.int32)):
        first.problems[:] = ["it gave other log-probabilities when it ran again"]
    first.gradients = {**(first.gradients or {}), **(later.gradients or {})}
    for op, kernels in later.served.items():
        first.served.setdefault(op, set()).update(kernels)
    first.seconds += later.seconds
    return first


def _run_once(
    subject: Subject,
    tokens: Tokens,
    batches: list[Batch],
    trains: bool,
    advance: Callable[[int], None],
    gather: Gather,
    scores_only: bool,
) -> Run:
    backward, kept = trains and not scores_only, 0 if scores_only else tokens.count
    start, model, result = time.perf_counter(), subject.model.train(trains), Run()
    logprobs = torch.full((tokens.count + 1,), torch.nan, dtype=torch.float32)
    try:
        with contextlib.ExitStack() as stack:
            recorder = stack.enter_context(Recorder(model, subject.unhooked, kept))
            stack.enter_context(subject.mode())
            calls = stack.enter_context(trace())
            if not trains:
                stack.enter_context(torch.no_grad())
            elif backward and not subject.settings.stock:
                stack.enter_context(invariant_gradients(model))
            for batch in batches:
                logprobs[batch.slots] = _step(subject, tokens, batch, backward, recorder)
                _note_kernels(calls, result.served)
                advance(len(batch.sequences))
        _note_kernels(calls, result.served)
        if backward:
            result.gradients = {
                name: digests.summary(gather(name, parameter.grad))
                for name, parameter in model.named_parameters()
                if parameter.grad is not None
            }
    finally:
        model.zero_grad()
    result.logprobs, result.recording = logprobs[:PADDING], recorder.recording
    result.seconds = time.perf_counter() - start
    return result


def _note_kernels(calls: list[Any], served: dict[str, set[str]]) -> None:
    for call in calls:
        served.setdefault(call.op, set()).add(call.kernel)
    calls.clear()


def _step(
    subject: Subject, tokens: Tokens, batch: Batch, backward: bool, recorder: Recorder
) -> Tensor:
    model, device = subject.model, subject.settings.device
    mask = (batch.slots != PADDING).long()
    options: dict[str, Any] = new_cache(model) if batch.cuts else {"use_cache": False}
    temperature = tokens.sequences[batch.sequences[0]].temperature
    parts, end = [], 0
    for slots in batch.slots.split(list(batch.cuts), 1) if batch.cuts else [batch.slots]:
        end += slots.shape[1]
        if not mask.all():
            options["attention_mask"] = mask[:, :end].to(device)
        if batch.positions:
            options["position_ids"] = tokens.positions[slots].to(device)
        with recorder.call(slots):
            logits = model(tokens.inputs[slots].to(device), **options).logits
        targets = tokens.targets[slots].to(device)
        score = _stock_logp if subject.settings.stock else logp
        parts.append(score(logits, targets, temperature=temperature))
        del logits
    logprobs = torch.cat(parts, 1)
    if backward and logprobs.requires_grad:  # A pass may have only parameters that are not used.
        _check_parameters(logprobs, model)
        (logprobs * tokens.weights[batch.slots].to(device)).sum().backward()
    return logprobs.detach().cpu()


def _check_parameters(result: Tensor, model: nn.Module) -> None:
    """A function is not copied with the model, so it may still use the user's own parameters."""
    own, seen, nodes = set(model.parameters()), set(), [result.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if isinstance(leaf := getattr(node, "variable", None), nn.Parameter) and leaf not in own:
            raise RuntimeError(
                f"a hook or a replaced `forward` holds on to a parameter of shape {[*leaf.shape]},"
                " but must use those of the module that it is given, since the cells run a copy"
            )


def _stock_logp(logits: Tensor, targets: Tensor, *, temperature: float) -> Tensor:
    every = (logits.float() / temperature).log_softmax(-1)
    chosen = every.gather(-1, targets.clamp(min=0)[..., None]).squeeze(-1)
    return chosen.masked_fill(targets == IGNORED, 0.0)
