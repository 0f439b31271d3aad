"""A GPU on the host. It stands in at the launch, so all of the backend above that runs too."""

import collections
import contextlib
import re

import kitchen
from cuda_backend.emulator import build
from kitchen import backend
from kitchen_cuda import kernels
from kitchen_cuda.runtime import function

NAME = "emulated"


class Emulator:
    """`reverse` runs blocks, warps and lanes from the last. `edits` plants bugs in the headers."""

    def __init__(self, *, reverse=False, multiprocessors=132, shared_bytes=64 * 1024, edits=()):
        self.reverse = reverse
        self.multiprocessors = multiprocessors
        self.shared_bytes = shared_bytes
        self.launched = collections.Counter()
        self._libraries = {}
        self._headers = dict(function.headers())
        for header, before, after in edits:
            assert self._headers[header].count(before) == 1
            self._headers[header] = self._headers[header].replace(before, after)

    def bind(self, entry, blocks, threads, shared_bytes):
        most_threads = min(1024, int(re.search(r"KITCHEN_BOUNDS\((\d+)", entry.definition)[1]))
        if entry.header not in self._libraries:
            self._libraries[entry.header] = build.kernels(entry.header, self._headers)
        library = self._libraries[entry.header]
        functions = (library[f"run_{entry.name}"], library.spoil_shared_memory)

        def launch(arguments):
            for what, count, least, most in (
                ("threads", threads, 1, most_threads),
                ("blocks", blocks, 1, 2**31 - 1),
                ("bytes of shared memory", shared_bytes, 0, self.shared_bytes),
            ):
                if not least <= count <= most:
                    raise RuntimeError(f"{entry.name} cannot have {count} {what}")
            self.launched[entry.name] += 1
            shape = (blocks, threads, shared_bytes)
            if fault := build.scheduler()(*functions, arguments, *shape, self.reverse):
                raise RuntimeError(f"{entry.name}: {fault.decode()}")

        return launch

    def never_launched(self):
        entries = [entry for f in function.FUNCTIONS for entry in f.entries.values()]
        return [entry.name for entry in entries if not self.launched[entry.name]]

    @contextlib.contextmanager
    def registered(self):
        """Offer the backend's own table of kernels for CPU tensors."""

        def table():
            return kernels.table(lambda device: self, untested=False)

        class Plugin:
            KITCHEN_API = 1

            @backend.hookimpl
            def kitchen_backend(self):
                return backend.Backend(NAME, devices=("cpu",), priority=-10, kernels=table)

        backend.register(Plugin(), NAME)
        try:
            yield self
        finally:
            backend.unregister(NAME)

    @contextlib.contextmanager
    def used(self):
        with self.registered(), kitchen.use(NAME):
            yield self
