"""Registers the native kernels of one instruction set as a backend of their own."""

import contextlib
import functools

import torch

import kitchen
from kitchen import backend
from kitchen_cpu import _native, kernels

INSTRUCTION_SETS = _native.instruction_sets()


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


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
