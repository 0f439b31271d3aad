"""The emulator fails where a GPU would, and where a GPU might happen not to."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kitchen
import kitchen.testing
from cuda_backend.emulator import device
from devices import sanitized
from kitchen.backend import Call, TensorMeta, ops
from kitchen_cuda.families import activation
from kitchen_cuda.runtime import access
from kitchen_cuda.runtime.function import headers
from kitchen_cuda.runtime.program import Program

BARRIER = "__syncthreads();"
SLOW = pytest.mark.slow
#: The header, the number of a barrier in it, and the cases that need it.
BARRIERS = [
    ("teams.cuh", 0, "rms_norm/portable/qwen3*"),
    pytest.param("teams.cuh", 1, "rms_norm/portable/qwen3*", marks=SLOW),
    ("product.cuh", 0, "gemm/portable/smollm2*"),
    pytest.param("product.cuh", 1, "linear/portable/qwen3_decode*", marks=SLOW),
    pytest.param("attention_problem.cuh", 0, "attention/portable/padded.*", marks=SLOW),
    *(
        pytest.param("attention_tiles.cuh", number, "attention/portable/latent*", marks=SLOW)
        for number in range(4)
    ),
    *(
        pytest.param("attention_split.cuh", number, "paged_attention/portable/*", marks=SLOW)
        for number in range(4)
    ),
    pytest.param("quant_scales.cuh", 0, "dynamic_quant/portable/*", marks=SLOW),
    pytest.param("convrot.cuh", 0, "quantize_convrot_w4a4_weight/portable/*", marks=SLOW),
]


def test_every_barrier_is_listed():
    assert sum(text.count(BARRIER) for text in headers().values()) == len(BARRIERS)


def kit_without(header, number, cases):
    pieces = headers()[header].split(BARRIER)
    pieces[number : number + 2] = ["".join(pieces[number : number + 2])]
    edit = (header, headers()[header], BARRIER.join(pieces))
    for reverse in (True, False):
        with device.Emulator(reverse=reverse, edits=[edit]).registered():
            report = kitchen.testing.check(f"{device.NAME}/{cases}")
        if report.failures:
            return report.failures[0].detail
    return "it passed"


@pytest.mark.parametrize(("header", "number", "cases"), BARRIERS)
def test_a_removed_barrier_fails_the_kit(header, number, cases):
    # Where the numbers become addresses, wrong ones may end the launch or the process.
    call = f"t.kit_without{header, number, cases}"
    code = f"from cuda_backend import test_emulator as t; print({call})"
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=tests, capture_output=True, text=True)
    astray = done.returncode < 0 or "misaligned address" in done.stdout
    crashed = header in ("attention_problem.cuh", "attention_split.cuh") and astray
    assert crashed or "has the digest" in done.stdout, done.stdout + done.stderr


READ_PAST_THE_END = """
import torch, kitchen
from cuda_backend.emulator.device import Emulator

def run(*edits):
    with Emulator(edits=edits).used():
        print(kitchen.causal_softmax(torch.ones(1, 32)).sum().item(), flush=True)

run()
# No result shows it, so only the sanitizer can tell.
run(("softmax.cuh", "peak = largest(peak);", "peak = largest(x[seen] == 1.5f ? 2 : peak);"))
"""


def test_a_read_past_the_end_is_caught():
    result = sanitized.run("-c", READ_PAST_THE_END)
    assert result.stdout == "1.0\n", result.stderr[-3000:]
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("peak = largest(peak);", "if (threadIdx.x % 2) peak = largest(peak);", "a shuffle"),
        ("peak = largest(peak);", "if (row == 1) __syncthreads();", "a barrier"),
    ],
)
def test_threads_that_part_ways_are_a_deadlock(before, after, message, emulated):
    emulator = emulated.Emulator(edits=[("softmax.cuh", before, after)])
    with emulator.used(), pytest.raises(RuntimeError, match=f"deadlock: only some .* {message}"):
        kitchen.causal_softmax(torch.ones(2, 8))


def test_a_misaligned_vector_is_refused(emulated, monkeypatch):
    monkeypatch.setattr(access, "_is_wide", lambda view: True)
    with emulated.Emulator().used(), pytest.raises(RuntimeError, match="misaligned address"):
        kitchen.silu(torch.ones(9)[1:])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 257, 0), "257 threads"),
        ((1, 32, 64 * 1024 + 1), "65537 bytes of shared memory"),
        ((2**31, 32, 0), "2147483648 blocks"),
    ],
)
def test_a_launch_beyond_the_limits_is_refused(shape, message, emulated):
    launch = emulated.Emulator().bind(activation._ADD.entries["float",], *shape)
    with pytest.raises(RuntimeError, match=f"cannot have {message}"):
        launch(0)


def test_a_grid_that_is_too_large_is_never_launched(emulated):
    call = Call(ops.silu, (TensorMeta.contiguous([2**43], torch.float32),), ())
    program = Program(call, emulated.Emulator())
    with pytest.raises(ValueError, match="needs 4294967296 blocks"):
        activation.silu(program, *program.views)
