"""The contenders that Kitchen is timed against."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import torch

from kitchen.testing.benchmark.case import Case, Function
from kitchen.testing.benchmark.timing import Run

#: Each spelling's name, and a function that does its set-up and returns the call to time.
Entries = Mapping[str, Callable[[], Run]]

# Below this a copy's cost is that of the call, so it is not split into several.
_SPLIT_BYTES = 1 << 20


class UnavailableError(Exception):
    """A peer cannot take part here. The message says why, in the report."""


@dataclass(frozen=True)
class Peer:
    """Another way to do a workload.

    Attributes:
        name: Its column in the report, and its name in targets.
        description: What it is, for the legend.
        entries: Returns its spellings of a case, of which the fastest counts. It returns none for
            work that the peer does not offer, and may raise `UnavailableError`.
        yardstick: It does other work, as a unit of time, so its results are not compared.
        widens: It works in fp32, so its results may have another dtype than Kitchen's.
        unquantized: It does the work on float operands of its own, so its results are not compared.
    """

    name: str
    description: str
    entries: Callable[[Case], Entries]
    _: KW_ONLY
    yardstick: bool = False
    widens: bool = False
    unquantized: bool = False


def _eager(case: Case) -> Entries:
    return {name: functools.partial(case.bind, f) for name, f in case.spellings.items()}


def _fp32(case: Case) -> Entries:
    return _eager(case.widened())


def _compile(case: Case, function: Function) -> Run:
    # Imported here, since that takes seconds.
    from torch._dynamo import config as dynamo
    from torch._dynamo.utils import counters
    from torch._functorch import config as functorch

    graphs = counters["stats"]["unique_graphs"]
    strict = dynamo.patch(suppress_errors=False, fail_on_recompile_limit_hit=True)
    # A backward pass that runs many times may not overwrite what the forward pass saved.
    with strict, functorch.patch(donated_buffer=False):
        run = case.bind(torch.compile(function, fullgraph=True, dynamic=False))
        run()
    if counters["stats"]["unique_graphs"] == graphs:
        raise UnavailableError("torch.compile compiled nothing, and would have run eagerly")
    return run


def _compiled(case: Case) -> Entries:
    # Rows share their spellings, and would soon reach the limit on recompiling one function.
    torch.compiler.reset()
    return {name: functools.partial(_compile, case, f) for name, f in case.spellings.items()}


def _comfy(case: Case) -> Entries:
    if case.is_backward:
        return {}
    if importlib.util.find_spec("comfy_kitchen") is None:
        raise UnavailableError("comfy-kitchen is not installed")
    library = importlib.import_module("comfy_kitchen")
    if translate := case.translations.get("comfy"):
        return {"": lambda: translate(library, *case.arguments, **case.options)}
    function = getattr(library, case.function.__name__, None)
    return {"": functools.partial(case.bind, function)} if function else {}


def _copy(case: Case, outputs: list[int]) -> Run:
    """Return a copy that reads and writes as many bytes in all as the case does.

    The allocator decides by size whether memory comes with page faults, so each fresh piece has
    the size of one of the op's outputs. What remains goes into warm memory.
    """

    def filled(size: int) -> torch.Tensor:
        return torch.ones(max(1, size // 4), dtype=torch.float32, device=case.make.device)

    remaining = case.bytes_moved // 2
    if outputs and remaining < _SPLIT_BYTES:
        return filled(remaining).clone
    pieces: list[Run] = []
    for size in sorted(outputs, reverse=True):
        if min(size, remaining) >= _SPLIT_BYTES:
            pieces.append(filled(min(size, remaining)).clone)
            remaining -= min(size, remaining)
    if remaining or not pieces:
        pieces.append(functools.partial(filled(remaining).copy_, filled(remaining)))
    return pieces[0] if len(pieces) == 1 else lambda: [piece() for piece in pieces]


def _fresh_copy(case: Case) -> Entries:
    # An accelerator has no page faults, and each further piece would cost it a launch.
    return {"": lambda: _copy(case, case.outputs if case.make.device.type == "cpu" else [])}


def _warm_copy(case: Case) -> Entries:
    return {"": lambda: _copy(case, [])} if case.make.device.type == "cpu" else {}


def _tiny_add(case: Case) -> Run:
    return functools.partial(torch.add, case.make.normal(1, 64), case.make.normal(1, 64))


EAGER = Peer("eager", "eager PyTorch at its best spelling", _eager)
FP32 = Peer("fp32", "eager PyTorch on fp32 copies, made beforehand", _fp32, widens=True)
COMPILE = Peer("compile", "torch.compile at its best spelling", _compiled)
COMFY = Peer("comfy", "comfy-kitchen", _comfy)
COPY = Peer(
    "copy", "a copy of the same bytes, allocating as the op does", _fresh_copy, yardstick=True
)
WARM_COPY = Peer("warm", "that copy into warm memory", _warm_copy, yardstick=True)
TINY_ADD = Peer(
    "torch.add",
    "a sum of 64 elements",
    lambda case: {"": lambda: _tiny_add(case)},
    yardstick=True,
)

STANDARD = (EAGER, COMPILE, COMFY, COPY, WARM_COPY)
