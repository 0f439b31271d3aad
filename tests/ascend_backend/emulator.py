"""An NPU on the CPU model. It stands in at the launch, so the backend above that runs too."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import functools
import os
from typing import NamedTuple
from unittest import mock

import torch

import kitchen
from ascend_backend.model import build
from kitchen import backend
from kitchen_ascend import kernels, plugin
from kitchen_ascend.runtime import arenas, function, npu

NAME = "emulated"


def source(header):
    """Return a header's kernels. The build fails if a field is not where the host puts it."""
    lines = ['#pragma GCC diagnostic ignored "-Winvalid-offsetof"', "#include <cstddef>"]
    lines += [function.kernels_source(header)]
    for declared in function.functions_in(header):
        name, struct = declared.name, f"kitchen::npu::{declared.parameters.__name__}"
        call = f"kitchen_{name}(*static_cast<const Words_{name}*>(given))"
        lines += [f'extern "C" void run_{name}(const void* given) {{ {call}; }}']
        for path, offset in backend.Program.layout(declared.parameters)[1].items():
            lines += [f"static_assert(offsetof({struct}, {path}) == {offset});"]
    return "\n".join(lines)


def _included(header, headers):
    """Return a header and those that it needs, so that an edit rebuilds no more than it must."""
    needed = [name for name in headers if f'#include "{name}"' in headers[header]]
    return functools.reduce(
        dict.__or__, (_included(name, headers) for name in needed), {header: headers[header]}
    )


@functools.cache
def library(header, edits=()):
    headers = dict(function.headers())
    for name, before, after in edits:
        assert headers[name].count(before) == 1
        headers[name] = headers[name].replace(before, after)
    return build.library(source(header), _included(header, headers))


def build_everything():
    headers = sorted({declared.header for declared in function.FUNCTIONS})
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda header: library(header, ()), headers))


class Launch(NamedTuple):
    function: str
    blocks: int
    counts: build.Counts


@dataclasses.dataclass
class Emulator:
    """`reverse` and `fused` are as in the model. `edits` plants bugs in the headers."""

    vector_cores: int = 48
    cube_cores: int = 24
    reverse: bool = False
    fused: bool = True
    edits: tuple = ()
    launches: list[Launch] = dataclasses.field(default_factory=list, repr=False)

    def bind(self, declared, blocks):
        kernel = library(declared.header, self.edits)[f"run_{declared.name}"]

        def launch(pointer):
            parameters = ctypes.c_void_p.from_address(pointer).value
            options = {"cube": declared.cube, "reverse": self.reverse, "fused": self.fused}
            try:
                counts = build.run(kernel, parameters, blocks, **options)
            except build.Fault as fault:
                raise build.Fault(f"{declared.name}: {fault}") from None
            self.launches.append(Launch(declared.name, blocks, counts))

        return launch

    def current(self):
        return contextlib.nullcontext()

    def private_format(self, tensor):
        return None

    def pool(self):
        """New arenas end with their memory, so that a sanitizer sees a stray access."""
        return _PoisonedPool()

    def never_launched(self):
        launched = {launch.function for launch in self.launches}
        return [declared.name for declared in function.FUNCTIONS if declared.name not in launched]

    @contextlib.contextmanager
    def registered(self, device_type="cpu", **changes):
        """Offer the backend's own table of kernels, with these changes to each."""

        def table():
            own = kernels.table(lambda device: self)
            return [dataclasses.replace(kernel, untested=False, **changes) for kernel in own]

        class Plugin:
            KITCHEN_API = 1

            @backend.hookimpl
            def kitchen_backend(self):
                return backend.Backend(NAME, devices=(device_type,), priority=0, kernels=table)

        backend.register(Plugin(), NAME)
        try:
            yield self
        finally:
            backend.unregister(NAME)

    @contextlib.contextmanager
    def in_place_of_the_npu(self):
        """Let the installed backend launch its Ascend C kernels here."""

        def load_again():
            backend.unregister("ascend")
            backend.register(plugin, "ascend")

        try:
            with mock.patch.multiple(npu, of=lambda device: self, obstacle=lambda: None):
                load_again()
                yield self
        finally:
            load_again()

    @contextlib.contextmanager
    def used(self, device_type="cpu"):
        with self.registered(device_type), kitchen.use(NAME):
            yield self


class _PoisonedPool(arenas.Pool):
    def arena(self, name, size, device):
        return torch.full((size,), 255, dtype=torch.uint8, device=device)
