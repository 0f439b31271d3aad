"""Probes: run the stock code and candidate replacements on the same random inputs.

Numbers alone cannot rule out a clamp beyond the largest input, or a branch that no input took. So
the stock code must also keep to smooth arithmetic, and must not branch on sizes.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kitchen.dispatch import inputs, registry
from kitchen.integrations.patching.recogniser import Function, Replacement, UnconfirmedError
from kitchen.integrations.patching.stand_in import Random, fingerprint, own_tensors

_Replacement = TypeVar("_Replacement", bound=Replacement)

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_SMOOTH = frozenset(
    """
    add sub rsub mul div neg pow reciprocal sqrt rsqrt mean sum var var_mean linalg_vector_norm
    exp erf tanh sigmoid silu gelu native_layer_norm _fused_rms_norm
    _to_copy _unsafe_view clone copy cat stack repeat repeat_interleave flip roll
    empty empty_like zeros zeros_like ones ones_like scalar_tensor promote_types
    """.split()  # noqa: SIM905
)
# These run, but only a replacement that lists them in its `operators` can be confirmed.
_ACCOUNTABLE = frozenset(
    "clamp clamp_min clamp_max mm addmm bmm mv _softmax max logsumexp cos sin polar".split()  # noqa: SIM905
)
SIZES = frozenset({"shape", "size", "numel", "len"})

# In units of the coarsest dtype's epsilon. The exact and the tanh GELU are 1000 apart in fp32.
_SINGLE_TOLERANCE = 64
_HALF_TOLERANCE = 8
_GRADIENT_FACTOR = 8


@dataclass
class Trial:
    """One call to compare.

    Attributes:
        label: Completes "the results differ ...".
        arguments: For the stock function and for the replacement. A stand-in comes first.
        optional: The stock code may refuse this call. Then there is nothing to compare.
        key: Under which `Probe.dtypes` reports on this call.
        gradients: The tensors whose gradients are compared too.
        autocast: Run under the CPU's autocast to bf16.
        noted: Where opaque children note their name and their input.
    """

    label: str
    arguments: tuple[Any, ...]
    optional: bool = False
    key: Hashable = None
    gradients: Sequence[Tensor] = ()
    autocast: bool = False
    noted: list[tuple[str, Tensor]] = field(default_factory=list)

    def tensors(self) -> list[Tensor]:
        found = [value for value in self.arguments if isinstance(value, Tensor)]
        for value in self.arguments:
            if isinstance(value, nn.Module):
                found += [t for module in value.modules() for t in own_tensors(module).values()]
        return found


def value_trials(width: int, random: Random, make: Callable[..., Trial]) -> Iterator[Trial]:
    """Yield the fp32 trials for a module with one input. `make(label, x, training)` makes one."""
    cases: list[tuple[str, tuple[int, ...], list[float], bool]] = [
        ("on ordinary values", (2, 3), [1.0, 2.0, 0.5], False),
        ("on tiny values", (6,), [1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8], False),
        ("on large values", (2, 1, 4), [10.0, 1e2, 1e4, 1e6], False),
        ("in training mode", (1, 2), [1.0, 3.0], True),
        # Video models keep their channels on another axis, and tell by the number of axes.
        ("on inputs of five axes", (2, 1, 1, 2), [1.0, 2.0], False),
        ("on inputs of six axes", (1, 2, 1, 1, 2), [1.0, 2.0], False),
    ]
    for label, leading, scales, training in cases:
        rows = random((*leading, width)) + 0.5  # A mean tells centred from uncentred.
        trial = make(label, rows * torch.tensor(scales, dtype=rows.dtype)[:, None], training)
        trial.gradients = trial.tensors()
        yield trial
    trial = make("on inputs of one axis", random((width,)) + 0.5, False)
    trial.optional = True
    yield trial


class _Outcome(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor | None]
    calls: list[str]


class Probe:
    """What the stock function does in each trial. Making one raises if it cannot be replaced."""

    def __init__(self, stock: Function, trials: Iterable[Trial]) -> None:
        self._stock = stock
        self._operators: set[str] = set()
        self._expected: list[tuple[Trial, _Outcome]] = []
        for trial in trials:
            before = _state(trial)
            try:
                with _Slices():
                    outcome = _run(stock, trial, _Vocabulary(self._operators))
            except UnconfirmedError:
                raise
            except Exception as error:
                if trial.optional:
                    continue
                raise FailedProbeError(f"it fails on a probe with {summary(error)}") from error
            if _state(trial) != before:
                raise UnconfirmedError("it changes its input or its own state")
            self._expected.append((trial, outcome))

    def dtypes(self) -> tuple[tuple[Any, torch.dtype], ...]:
        """Return the first result's dtype by key, for the trials that the stock code took."""
        return tuple(
            (trial.key, outcome.results[0].dtype)
            for trial, outcome in self._expected
            if trial.key is not None
        )

    def calls(self) -> list[str]:
        """Return the opaque children that the stock code called, in order."""
        return self._expected[0][1].calls

    def choose(self, candidates: Iterable[_Replacement], ops: str) -> _Replacement:
        """Return the first candidate that agrees in all trials, or say how the nearest failed."""
        furthest, reason = -1, f"it is not built like {ops}"
        for candidate in candidates:
            passed, difference = self._compare(candidate.build(self._stock))
            if difference is not None:
                failure = f"it differs from {ops} {difference}"
            elif unexplained := self._operators - _SMOOTH - candidate.operators:
                failure = _foreign(min(unexplained))
            else:
                return candidate
            if passed > furthest:
                furthest, reason = passed, failure
        raise UnconfirmedError(reason)

    def _compare(self, function: Function) -> tuple[int, str | None]:
        """Return how many checks passed, and the first difference."""
        for index, (trial, expected) in enumerate(self._expected):
            try:
                found = _run(function, trial, _References())
            except (RuntimeError, TypeError, ValueError):  # Its shapes do not fit this module.
                return 2 * index, trial.label
            tolerance = max(_tolerance(tensor.dtype) for tensor in trial.tensors())
            if found.calls != expected.calls or not _close(
                found.results, expected.results, tolerance
            ):
                return 2 * index, trial.label
            if not _close(found.gradients, expected.gradients, tolerance * _GRADIENT_FACTOR):
                return 2 * index + 1, f"in its gradients {trial.label}"
        return 2 * len(self._expected), None


class FailedProbeError(UnconfirmedError):
    """The stock code raised on a trial's inputs."""


def summary(error: Exception) -> str:
    """Return an error in one line, short enough for a report's table."""
    return inputs.summary(error, 100)


def check_forward(module: nn.Module) -> None:
    """Raise unless `forward` takes one input, and treats all sizes of it alike."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    if len(names) != 1:
        raise UnconfirmedError(f"its forward takes ({', '.join(names)}), and not one input")
    check_no_size_branches(type(module).forward, type(module))


def check_no_size_branches(function: Function, owner: type | None = None) -> None:
    """Raise if the function, with its own file's functions that it names, may branch on a size."""
    pending: list[Any] = [function]
    codes: list[CodeType] = []
    while pending:
        current = inspect.unwrap(pending.pop())
        if inspect.isfunction(current) and current.__code__ not in codes:
            codes.append(current.__code__)
            for name in current.__code__.co_names:
                named = [current.__globals__.get(name)]
                named += [vars(base).get(name) for base in (owner.__mro__ if owner else ())]
                pending += [
                    getattr(other, "__func__", other)
                    for other in named
                    if getattr(other, "__module__", None) == current.__module__
                ]
    for code in codes:
        jumps = any("JUMP" in step.opname for step in dis.get_instructions(code))
        if jumps and SIZES.intersection(code.co_names):
            raise UnconfirmedError("it may take another path for inputs of another size")


def _run(
    function: Function, trial: Trial, mode: contextlib.AbstractContextManager[Any]
) -> _Outcome:
    leaves = [tensor.requires_grad_() for tensor in trial.gradients]
    trial.noted.clear()
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=trial.autocast)
    with torch.set_grad_enabled(bool(leaves)), autocast, mode:
        returned = function(*trial.arguments)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    if not results or not all(isinstance(result, Tensor) for result in results):
        raise UnconfirmedError("it returns something other than tensors")
    if isinstance(returned, tuple) and len(results) == 1:
        raise UnconfirmedError("it returns its result in a tuple")
    gradients: Sequence[Tensor | None] = ()
    if leaves:
        random = Random(1)  # Along the input itself, a norm's gradient is only rounding error.
        upstream = [random(result.shape, result.dtype) for result in results]
        gradients = torch.autograd.grad(results, leaves, upstream, allow_unused=True)
    names = [name for name, _ in trial.noted]
    return _Outcome([*results, *(x for _, x in trial.noted)], list(gradients), names)


def _state(trial: Trial) -> Hashable:
    return fingerprint(trial.arguments), tuple((id(t), t._version) for t in trial.tensors())


def _tolerance(dtype: torch.dtype) -> float:
    if dtype.itemsize == 2:
        return _HALF_TOLERANCE * torch.finfo(dtype).eps
    return _SINGLE_TOLERANCE * torch.finfo(torch.float32).eps  # Models do fp64 work in fp32.


def _close(
    found: Sequence[Tensor | None], expected: Sequence[Tensor | None], tolerance: float
) -> bool:
    """Compare each element on the scale of its row, so that cancellation is judged fairly."""
    if len(found) != len(expected):
        return False
    for ours, theirs in zip(found, expected, strict=True):
        if ours is None or theirs is None:
            if ours is not theirs:
                return False
            continue
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return False
        if theirs.is_complex():
            ours, theirs = (torch.view_as_real(each).flatten(-2) for each in (ours, theirs))
        size = theirs.detach().double().abs()
        error = (ours.detach().double() - theirs.detach().double()).abs()
        if not (error <= tolerance * (size + size.square().mean(-1, keepdim=True).sqrt())).all():
            return False
    return True


def _foreign(operator: str) -> str:
    return f"it uses the operator `{operator}`, which Kitchen's op does not"


class _Vocabulary(TorchDispatchMode):
    """Collects the stock code's operators, and stops a foreign one before it has any effect."""

    def __init__(self, seen: set[str]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise UnconfirmedError("it draws random numbers")
        if torch.Tag.data_dependent_output in func.tags:
            raise UnconfirmedError("it reads a tensor's value, and may branch on it")
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            name = func.overloadpacket.__name__.removesuffix("_")
            if name not in _SMOOTH and name not in _ACCOUNTABLE:
                raise UnconfirmedError(_foreign(name))
            self._seen.add(name)
        return func(*args, **(kwargs or {}))


class _Slices(TorchFunctionMode):
    """Stops a slice that reaches past its axis: it would cut a larger input than the probe's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            shape, index = args[0].shape, args[1] if isinstance(args[1], tuple) else (args[1],)
            parts = [part for part in index if part is not None]
            axis = 0
            for part in parts:
                if isinstance(part, slice) and any(
                    abs(bound or 0) > shape[axis] for bound in (part.start, part.stop)
                ):
                    raise UnconfirmedError("it would cut an input of a larger size")
                axis += len(shape) - len(parts) + 1 if part is Ellipsis else 1
        return func(*args, **(kwargs or {}))


class _References(TorchFunctionMode):
    """Runs Kitchen's ops as their formulas, so that no backend or mode bears on a verdict."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "kitchen":
            with torch.autocast("cpu", enabled=False):
                return registry.ops[func.overloadpacket.__name__].reference(*args[:-1])
        return func(*args, **(kwargs or {}))
