"""Registers the native kernels of one instruction set as a backend of their own."""

import contextlib
import functools

import kitchen
from kitchen import backend
from kitchen.testing import thread_count
from kitchen_cpu import _native, kernels

INSTRUCTION_SETS = _native.instruction_sets()

threads = thread_count.set_to


@contextlib.contextmanager
def registered(name, launcher):
    class Plugin:
        KITCHEN_API = 1

        @backend.hookimpl
        def kitchen_backend(self):
            table = functools.partial(kernels.table, launcher)
            return backend.Backend(name, devices=("cpu",), priority=-10, kernels=table)

    kitchen.backends()  # The probe of `cpu` hands PyTorch's threads to the library.
    backend.register(Plugin(), name)
    try:
        yield name
    finally:
        backend.unregister(name)


def instruction_set(name):
    return registered(name, lambda op: functools.partial(_native.Launch, _native.find(name, op)))
