"""Another build of the kernels as a backend. Its calls go to replay.cpp, in another process."""

import contextlib
import ctypes
import math
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import torch

from cpu import native

RANK, TENSORS, SCALARS = 8, 16, 8
DTYPES = [None, torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool]
DTYPES += [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]


def memory_of(tensor):
    """Return the bytes from a tensor's first element to its last, writable."""
    if tensor is None or tensor.numel() == 0:
        return np.empty(0, np.uint8)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = ctypes.c_uint8 * ((last + 1) * tensor.element_size())
    return np.ctypeslib.as_array(span.from_address(tensor.data_ptr()))


def descriptor(meta, size):
    shape, strides, dtype = meta[:3] if meta else ((), (), None)
    padding = RANK - len(shape)
    strides = [stride * (n != 1) for n, stride in zip(shape, strides, strict=True)]
    fields = [*[1] * padding, *shape, *[0] * padding, *strides, DTYPES.index(dtype), size]
    return struct.pack(f"{len(fields)}q", *fields)


def padded(values, length, filler=None):
    return [*values, *[filler] * (length - len(values))]


def replay(process, name, metas, scalars, tensors):
    scalars = [math.nan if value is None else value for value in padded(scalars, SCALARS, 0)]
    spans = [memory_of(tensor) for tensor in padded(tensors, TENSORS)]
    before = [span.copy() for span in spans]
    header = struct.pack(f"48sq{SCALARS}d", name.encode(), torch.get_num_threads(), *scalars)
    descriptors = map(descriptor, padded(metas, TENSORS), map(len, spans))
    process.stdin.write(b"".join([header, *descriptors, *before]))
    process.stdin.flush()
    for span, sent in zip(spans, before, strict=True):
        received = np.frombuffer(process.stdout.read(len(span)), np.uint8)
        assert len(received) == len(span), f"the emulated kernel died with {process.wait()}"
        # Spans may interleave, as q and k do in a packed buffer, so only changes are copied back.
        np.copyto(span, received, where=received != sent)


def build(folder, *settings):
    """Return the program. Each setting is one of CMake's, without the prefix."""
    flags = [f"-DCMAKE_{setting}" for setting in settings]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, *flags], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    return folder / "replay"


@contextlib.contextmanager
def backend(name, command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def launcher(kernel):
            def prepare(inputs, outputs, scalars):
                return lambda *tensors: replay(process, kernel, inputs + outputs, scalars, tensors)

            return prepare

        with native.registered(name, launcher):
            yield name
