"""The NEON kernels, cross-compiled and run under qemu. This checks their bits, not their speed."""

import ctypes
import math
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import kitchen
import kitchen.testing
from cpu import native, test_instruction_sets, test_numbers
from kitchen.integrations import demo

pytestmark = pytest.mark.slow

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


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    build = tmp_path_factory.mktemp("aarch64")
    settings = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "CXX_FLAGS=-O2 -Werror"]
    settings = [f"-DCMAKE_{s}" for s in (*settings, "CXX_COMPILER=aarch64-linux-gnu-g++")]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", build, *settings], check=True)
    subprocess.run(["cmake", "--build", build, "-j", str(os.cpu_count())], check=True)

    command = ["qemu-aarch64", build / "replay", "neon"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def launcher(name):
            def prepare(inputs, outputs, scalars):
                return lambda *tensors: replay(process, name, inputs + outputs, scalars, tensors)

            return prepare

        with native.registered("emulated_neon", launcher) as name:
            yield name


def test_the_kit_passes_and_the_recorded_digests_are_reproduced(neon):
    checks = ("memory", "values", "gradients", "portable")
    report = kitchen.testing.check(neon, checks=checks, require_samples=True)
    report.assert_passed()
    assert all(summary.passed for summary in report.kernels.values())


@pytest.mark.parametrize("count", [1, 2, 7])
def test_the_bits_are_the_hosts_at_any_number_of_threads(neon, count):
    with kitchen.use("cpu"):
        expected = list(test_instruction_sets.large_results())
    with kitchen.use(neon), native.threads(count):
        results = list(test_instruction_sets.large_results())
    assert all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize("dtype", test_numbers.HALVES, ids=str)
def test_conversions(neon, dtype):
    with kitchen.use(neon):
        test_numbers.test_rounding_to_16_bits_is_to_nearest_even(neon, dtype)
        test_numbers.test_every_16_bit_value_is_widened_exactly(neon, dtype, step=1)


@pytest.mark.network
def test_a_real_model_gives_the_hosts_logits(neon):
    try:
        model = demo.load(demo.DEFAULT_MODEL).model
    except demo.HubUnreachableError as problem:
        pytest.skip(str(problem))
    kitchen.patch(model, deterministic="portable")
    ids = torch.tensor([[504, 3575, 282, 4649, 314, 7042]])
    padded = torch.cat([torch.zeros(1, 2, dtype=torch.int64), ids], 1)
    mask = (padded != 0).long()
    with torch.inference_mode():
        expected = model(ids).logits
        with kitchen.use(neon), native.threads(3), kitchen.trace() as calls:
            prefill = model(padded[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
            last = model(padded[:, -1:], attention_mask=mask, cache=prefill.cache)
    assert {call.backend for call in calls} == {neon}
    assert torch.equal(torch.cat([prefill.logits[:, 2:], last.logits], 1), expected)
