"""A backend of untested kernels. A child process must find the same, so variables describe it."""

import ctypes
import functools
import json
import os
import signal
import time

import torch

from kitchen.backend import INVARIANT, PORTABLE, Backend, Kernel, Predicate, hookimpl, ops

KITCHEN_API = 1


def _raise(error):
    raise error


def _poison():
    """After a fault on a GPU, every later call in the process fails too."""
    torch.ones = lambda *size, **options: _raise(RuntimeError("illegal instruction"))
    torch.ones(1)


_FAULTS = {
    "crashes": lambda: ctypes.string_at(0),
    "hangs": lambda: time.sleep(600),
    "poisons": _poison,
    "starves": lambda: _raise(torch.OutOfMemoryError("CUDA out of memory")),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGUSR1": lambda: os.kill(os.getpid(), signal.SIGUSR1),
}

_PREDICATES = {
    "declines": lambda call: "too small" if call.tensors[0].numel < 2**24 else None,
    "wrong if wide": lambda call: "too narrow" if call.tensors[0].shape[-1] < 4096 else None,
}


def _kernel(op, behaviour):
    @functools.wraps(op.reference)
    def function(*arguments):
        with open(os.environ["VENDOR_LOG"], "a") as log:
            print(os.getpid(), op.name, file=log)
        print("a vendor's chatter, with no end of line", end="", flush=True)
        _FAULTS.get(behaviour, lambda: None)()
        result = op.reference(*arguments)
        if behaviour == "saves wrongly":
            return result[0], None if result[1] is None else result[1] * 2
        if behaviour == "wrong with tf32" and torch.backends.cuda.matmul.allow_tf32:
            return result * 1.01
        if behaviour == "writes too far":
            result = torch.empty_like(result).copy_(result)
            if result.untyped_storage().nbytes() > result.nbytes:  # Only where it does no harm.
                ctypes.memset(result.data_ptr() + result.nbytes, 0, 1)
        in_its_dtype = behaviour == "wrong in fp16" and arguments[0].dtype == torch.float16
        return result * 1.01 if behaviour in ("wrong", "wrong if wide") or in_its_dtype else result

    return Kernel(
        op,
        function,
        accepts=Predicate("any", _PREDICATES.get(behaviour, lambda call: None)),
        guarantee=PORTABLE if behaviour == "other bits" else INVARIANT,
        untested=behaviour != "tested",
    )


@hookimpl
def kitchen_backend():
    behaviours = json.loads(os.environ["VENDOR_KERNELS"])
    return Backend(
        "vendor",
        devices=("cpu",),
        priority=900,
        kernels=lambda: [_kernel(ops[op], behaviour) for op, behaviour in behaviours.items()],
        probe=lambda: os.environ.get("VENDOR_MISSING"),
        fingerprint=lambda device: os.environ["VENDOR_DRIVER"],
    )
