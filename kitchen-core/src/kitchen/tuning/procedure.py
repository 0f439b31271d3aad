"""`kitchen.tune`: gathers calls, races their kernels, and stores the winners."""

from __future__ import annotations

import os
import platform
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from kitchen.dispatch import disk, modes, registry
from kitchen.dispatch.call import Call
from kitchen.dispatch.inputs import InputError, present_device, shown
from kitchen.dispatch.tracing import Record
from kitchen.testing.progress import Progress, silent
from kitchen.tuning import entrants, identity, traces, winners
from kitchen.tuning.inputs import Pool
from kitchen.tuning.race import disqualified, faults, race
from kitchen.tuning.report import Report, Result
from kitchen.tuning.traces import Counted

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def tune(
    source: Iterable[Record] | str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    ops: Iterable[str | Callable[..., Any]] | str | Callable[..., Any] | None = None,
    tokens: Iterable[int] | int | None = None,
    batch_sizes: Iterable[int] | int | None = None,
    dtype: torch.dtype | None = None,
    backward: bool = True,
    store: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Time the kernels that can serve some calls, and make the clear winners serve them.

    The results join those in the tuning file, and hold at once and in later processes. They have
    no say in deterministic mode, or where `use` binds. After Ctrl-C, those so far are stored.

    Args:
        source: The list of a `kitchen.trace()`, a file from `kitchen.save_trace`, or the hub name
            or folder of a causal language model.
        device: Where to measure. A trace has its own devices, and a model defaults to the CPU.
        ops: Measure only these ops and their `_backward` ops. Give functions or names.
        tokens: For a model, the lengths of its sequences. They default to 8, 32, 128 and 512.
        batch_sizes: For a model, the numbers of sequences. The default is 1.
        dtype: For a model. It defaults to the checkpoint's.
        backward: For a model, take a training step too, besides prefill and decoding.
        store: False only reports.
        progress: Takes the number of steps, and yields a function to call with each one's label.
            For a model it is used twice: for tracing, and for measuring.

    Returns:
        A report with `.results`, and among them `.changed`. Print it.

    Raises:
        ValueError: If an argument, the source or the tuning file cannot be used.
    """
    _check_mode()
    chosen = None if device is None else present_device(device)
    names = _op_names(ops)
    sizes = _counts("batch_sizes", batch_sizes), _counts("tokens", tokens)
    if dtype not in (None, *_FLOATS):
        raise InputError(f"`dtype` is {shown(dtype)}, but must be bf16, fp16 or fp32")
    file = winners.location() if store else None
    if file is not None:
        winners.check_replaceable(file)

    progress = progress or silent
    with (
        disk.locked("tuning", platform.node(), _say_why_it_waits),
        registry.retuning(),
        # A caller's tensors would be made for inference, or cast, and then be of other calls.
        torch.inference_mode(False),
        torch._C._DisableAutocast(),
    ):
        notes: list[str] = []
        if isinstance(source, str | os.PathLike) and not _is_trace(source):
            counted = _of_model(os.fspath(source), chosen, dtype, sizes, backward, progress)
        elif any(sizes) or dtype or not backward:
            raise InputError(
                "a trace has its own shapes, so `tokens`, `batch_sizes`, `dtype` and `backward`"
                " are only for a model"
            )
        elif isinstance(source, str | os.PathLike):
            counted, notes = traces.load(Path(source), chosen)
        else:
            counted = _of_records(source, chosen)
        return _measure(_narrowed(counted, names), file, notes, progress)


def _say_why_it_waits() -> None:
    warnings.warn(
        "Kitchen waits for another run of `kitchen tune` on this machine, since each would disturb"
        " the times of the other.",
        RuntimeWarning,
        stacklevel=1,
    )


def _check_mode() -> None:
    mode = modes.parse(modes.state.mode)
    if mode.guarantee or mode.overrides or torch.are_deterministic_algorithms_enabled():
        raise InputError(
            "tuning is for the default mode, but this one is deterministic or names backends:"
            " leave the block, or unset KITCHEN_DETERMINISTIC and KITCHEN_BACKENDS"
        )


def _op_names(ops: Any) -> set[str] | None:
    if ops is None:
        return None
    several = isinstance(ops, Iterable) and not isinstance(ops, str)
    names = {modes.op_name(op) for op in (ops if several else [ops])}
    return names | {f"{name}_backward" for name in names}


def _counts(name: str, given: Iterable[int] | int | None) -> list[int]:
    if given is None:
        return []
    counts = list(given) if isinstance(given, Iterable) else [given]
    if not counts or any(type(count) is not int or count < 1 for count in counts):
        raise InputError(f"`{name}` is {shown(given)}, but must be whole numbers from 1")
    return list(dict.fromkeys(counts))


def _is_trace(source: str | os.PathLike[str]) -> bool:
    return not os.path.isdir(source) and (os.path.exists(source) or Path(source).suffix == ".json")


def _of_model(
    name: str,
    device: torch.device | None,
    dtype: torch.dtype | None,
    sizes: tuple[list[int], list[int]],
    backward: bool,
    progress: Progress,
) -> list[Counted]:
    from kitchen.tuning import model  # A trace need not pay for the integrations.

    loaded = model.load(name, device or torch.device("cpu"), dtype)
    batches = model.shapes(loaded, sizes[0] or [1], sizes[1])
    with progress(len(batches)) as advance:
        return traces.count("source", model.record(loaded, batches, backward, advance))


def _of_records(records: Iterable[Record], device: torch.device | None) -> list[Counted]:
    if isinstance(records, torch.nn.Module):
        raise TypeError(
            "`source` is a module, but must be its calls: run it in `with kitchen.trace() as calls`"
        )

    def moved(call: Call) -> Call:
        metas = tuple(m and m._replace(device=device or m.device) for m in call.tensors)
        return Call(call.op, metas, call.scalars)

    return [Counted(moved(call), times) for call, times in traces.count("source", records)]


def _narrowed(counted: list[Counted], names: set[str] | None) -> list[Counted]:
    kept = [each for each in counted if names is None or each.call.op.name in names]
    if not kept:
        called = ", ".join(sorted({call.op.name for call, _ in counted}))
        raise InputError(f"`ops` leaves no call to measure; the source calls {called}")
    for device in {call.device for call, _ in kept}:
        present_device(device, "no other `device` is given, and the trace was recorded on")
    return kept


def _measure(
    counted: Sequence[Counted], file: Path | None, notes: list[str], progress: Progress
) -> Report:
    heats = entrants.heats(counted)
    contested = [heat for heat in heats if len(heat.kernels) > 1]
    identities = {
        device: identity.with_threads(identity.of_device(device))
        for device in {heat.call.device for heat in heats}
    }
    results: list[Result] = []
    pool = Pool()

    def keep() -> Path | None:
        stored = None
        results[:] = disqualified(results)
        for device, here in identities.items():
            entries = [
                winners.Entry(result.call, result.default, result.winner, result.seconds)
                for result in results
                if result.call.device == device and result.seconds
            ]
            # A section with no results still says that the file is of this set-up.
            if file is not None and (entries or os.path.exists(file)):
                notes.extend(filter(None, [winners.merge(file, here, entries, faults(results))]))
                stored = file
        return stored

    try:
        with progress(len(contested)) as advance:
            for heat in contested:
                results.append(race(heat, pool, results))
                advance(heat.call.op.name)
    except KeyboardInterrupt:
        if results and keep():
            done = f"{len(results)} of {len(contested)} calls"
            warnings.warn(f"the results of {done} are stored in {file}", stacklevel=3)
        raise
    stored = keep()
    return Report(tuple(results), len(heats) - len(contested), stored, tuple(notes))
