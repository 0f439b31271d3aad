"""The emulator fails where a GPU would, and where a GPU might happen not to."""

import pytest
import torch

import kitchen
import kitchen.testing
from cuda_backend import sanitized
from kitchen_cuda.families import activation
from kitchen_cuda.runtime.program import Program
from kitchen_cuda.runtime.view import View

BARRIER = "__syncthreads();"
#: The op that shows it, the header, and the text before and after the barrier.
BARRIERS = {
    "rows are complete": ("rms_norm", "teams.cuh", "", "  // The rows are complete"),
    "totals are written": ("rms_norm", "teams.cuh", "", "\n    return Lanes<K>::of"),
    "panels are filled": ("gemm", "product.cuh", "b.put(right[buffer]);\n    ", ""),
}


@pytest.mark.parametrize("name", BARRIERS)
def test_a_removed_barrier_fails_the_kit(name, emulated):
    op, header, before, after = BARRIERS[name]
    edit = (header, before + BARRIER + after, before + after)
    failed = []
    for reverse in (False, True):
        with emulated.Emulator(reverse=reverse, edits=[edit]).registered():
            report = kitchen.testing.check(f"{emulated.NAME}/{op}/portable/qwen3*")
        failed += [outcome for outcome in report.outcomes if outcome.status == "failed"]
    assert failed and all("digest" in outcome.detail for outcome in failed)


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
    monkeypatch.setattr(View, "wide", True)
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
    huge = View(0, (2**43,), (1,), torch.float32, aligned=True)
    with pytest.raises(ValueError, match="needs 4294967296 blocks"):
        activation.silu(Program(emulated.Emulator(), torch.device("cpu")), huge, huge)
