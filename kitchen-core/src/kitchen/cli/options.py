"""Reads the values that several commands take, and words a user's mistakes in them."""

import argparse
import os
import warnings
from collections.abc import Iterable

import torch

from kitchen.cli.output import UsageError, unknown
from kitchen.dispatch import modes, registry
from kitchen.dispatch.inputs import MOST_THREADS
from kitchen.dispatch.meta import dtype_name
from kitchen.dispatch.op import Op, ops

_ALIASES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
DTYPES = {**_ALIASES, **{dtype_name(dtype): dtype for dtype in _ALIASES.values()}}
FLOAT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def names(values: Iterable[str] | None) -> list[str]:
    """Return the names of an option that may be repeated or hold a comma-separated list."""
    found = []
    for value in values or ():
        listed = [name.strip() for name in value.split(",") if name.strip()]
        if not listed:  # An unset shell variable must not come to mean "all".
            raise UsageError(f"an option has the value {value!r}, but needs at least one name")
        found += listed
    return list(dict.fromkeys(found))


def positive(text: str) -> int:
    """An argparse type for a count."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, but is {text!r}")
    return int(text)


def threads(text: str) -> int:
    """An argparse type for a number of threads."""
    if positive(text) > MOST_THREADS:
        raise argparse.ArgumentTypeError(f"must be at most {MOST_THREADS}, but is {text}")
    return int(text)


def counts(option: str, values: Iterable[str] | None) -> list[int]:
    """Return the counts of an option that may be repeated or hold a comma-separated list."""
    try:
        return [positive(text) for text in names(values)]
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"each value of {option} {error}") from None


def float_dtype(text: str | None) -> torch.dtype | None:
    if text is not None and DTYPES.get(text) not in FLOAT_DTYPES.values():
        raise UsageError(f"--dtype is {text!r}, but must be bf16, fp16 or fp32")
    return None if text is None else DTYPES[text]


def check_writable(option: str, name: str) -> None:
    """Refuse now a file that could not be written after a long run."""
    path = os.path.realpath(name)
    folder = os.path.dirname(path)
    needed = f"{option} is {name!r}, but must be a file that can be written"
    if not os.path.isdir(folder):
        raise UsageError(f"{needed}, and its folder does not exist")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise UsageError(needed)


def device(text: str) -> torch.device:
    """Return a device, which need not be present."""
    try:
        return torch.device(text)
    except RuntimeError:
        # PyTorch learns of some devices only from their vendor's library.
        causes = "".join(
            f". {info.name} serves it, but {info.reason}"
            for info in registry.backends()
            if text.partition(":")[0] in (info.devices or ()) and not info.available
        )
        raise UsageError(
            f"--device is {text!r}, but must be a device that PyTorch knows, such as cpu or cuda:0"
            + causes
        ) from None


def present_device(text: str) -> torch.device:
    """Return a device that tensors can be made on."""
    wanted = device(text)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = ["cpu"]
    if accelerator is not None:
        present += [f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())]
    if wanted.type == "cpu":
        return torch.device("cpu")
    if f"{wanted.type}:{wanted.index or 0}" not in present:
        raise UsageError(f"--device is {text!r}, but this machine has only {', '.join(present)}")
    return wanted


def backends(values: Iterable[str] | None) -> tuple[str, ...]:
    """Return the names of installed backends, or of their kernels."""
    wanted = names(values)
    for name in wanted:
        try:
            modes.check_backend_name(name)
        except ValueError:
            plugins = registry.plugins()
            kernels = [c.name for plugin in plugins for row in plugin.table().values() for c in row]
            raise unknown("backend", name, [*kernels, *(p.name for p in plugins)]) from None
    return tuple(wanted)


def op(name: str, other_names: Iterable[str] = ()) -> Op:
    """Return the op with this name, or the one that a public function of this name spells."""
    known = {spelling: found for found in ops for spelling in (found.name, *found.functions)}
    if name not in known:
        raise unknown("op", name, [*known, *other_names])
    return known[name]


def check_environment() -> None:
    """Refuse a bad `KITCHEN_` variable now. Otherwise the first call of an op would."""
    installed = [*(plugin.name for plugin in registry.plugins()), registry.TUNING]
    for name in registry.names_in("KITCHEN_DISABLE"):
        # One setting may serve several machines, so a name that is not installed is no error.
        if name not in installed:
            warnings.warn(f"KITCHEN_DISABLE: {unknown('plugin', name, installed)}", stacklevel=1)
    try:
        modes.parse("")
    except ValueError as error:
        raise UsageError(str(error)) from None
