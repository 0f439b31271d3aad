"""A Triton driver for a chip that is not there, and a backend that gives it CPU tensors.

Calls take their real way through `prepare` and Triton's JIT, which specialises and compiles each
kernel and checks its shared memory. Only the launch itself is recorded instead.
"""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

import kitchen
from kitchen import backend
from kitchen_uc.tiles import kernels

NAME = "tiles"

#: Each chip, with the bytes of shared memory that a program may have there.
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
    "910B": (GPUTarget("npu", "Ascend910B3", 0), 1),
}


class Launch(NamedTuple):
    name: str
    metadata: object
    binary: bytes
    programs: int
    arguments: dict

    def text(self, stage):
        """Return what a stage of the compiler made, such as "ptx"."""
        folder = get_cache_manager(self.metadata.hash)
        return Path(folder.get_file(f"{self.name}.{stage}")).read_text()


class Driver:
    def __init__(self, chip):
        self.target, self.shared_bytes = CHIPS[chip]
        self.chip = chip
        self.utils = self
        self.launches = []

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        """Triton keeps its loaded kernels by device, so each chip is one."""
        return self.chip

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_bytes}

    def load_binary(self, name, binary, shared_bytes, device):
        """Return the module, the function, registers, spills and the most threads."""
        return (name, binary, 0, 0, 1024)[: 4 if self.target.backend == "npu" else 5]

    def launcher_cls(self, source, metadata):
        names = list(source.signature)

        def launch(x, y, z, stream, binary, packed, described, on_entry, on_exit, *arguments):
            named = dict(zip(names, arguments, strict=True))
            driver.active.launches.append(Launch(source.name, metadata, binary, x, named))

        return launch


@contextlib.contextmanager
def standing_in(chip):
    """Yield the list of launches, with the backend registered and Triton's driver replaced."""

    def table():
        return [dataclasses.replace(k, untested=False) for k in kernels.table(("cpu",))]

    class Plugin:
        KITCHEN_API = 1

        @backend.hookimpl
        def kitchen_backend(self):
            return backend.Backend(NAME, devices=("cpu",), priority=-10, kernels=table)

    before = vars(driver).copy()
    driver.set_active(Driver(chip))
    backend.register(Plugin(), NAME)
    try:
        yield driver.active.launches
    finally:
        backend.unregister(NAME)
        vars(driver).update(before)


def launches_of(chip, run):
    """The reference serves the other ops of a backward pass, such as a bias's gradient."""
    with standing_in(chip) as launches, kitchen.use(NAME, "reference"):
        run()
    return launches
