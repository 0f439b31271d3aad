"""Real launches, through Ascend's compiler as far as it goes without CANN. Nothing is run."""

import subprocess

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import MLIRCompilationError

import kitchen
from kitchen_uc.tiles.program import _Launch
from uc_backend.tiles import calls
from uc_backend.tiles.ascend.planner import planning
from uc_backend.tiles.stand_in import launches_of


@pytest.fixture(scope="module", autouse=True)
def planner():
    with planning():
        yield


def test_every_kernel_fits_the_memory_of_a_910b():
    compiled = set()
    for name, call in (calls.COMMON | calls.SERVED | calls.OTHERS).items():
        for launch in launches_of("910B", call):
            compiled.add(launch.name)
            rotates = launch.name == "quantize_rows" and name in calls.ROTATING
            is_product = rotates or launch.name in calls.ON_MATRIX_UNITS
            assert (b"@mma_tile" in launch.binary) == is_product, name
    assert compiled == calls.every_kernel()


@pytest.mark.parametrize("name", calls.WITHIN_AN_NPU)
def test_the_widest_gathered_values_fit(name):
    function, arguments, options = calls.WITHIN_AN_NPU[name]
    assert launches_of("910B", lambda: function(*arguments, **options))


@pytest.mark.parametrize("name", calls.BEYOND_AN_NPU)
def test_what_an_npu_declines_would_not_fit(name):
    """The predicate lets these through here, since their tensors are on the CPU."""
    function, arguments, options = calls.BEYOND_AN_NPU[name]
    with pytest.raises(MLIRCompilationError, match="ub overflow"):
        launches_of("910B", lambda: function(*arguments, **options))


def test_no_launch_has_more_programs_than_a_910b_takes():
    launches = launches_of("910B", lambda: calls.linear(2**16 + 1))
    assert [launch.programs for launch in launches[:2]] == [65535, 65]


@pytest.mark.parametrize("printing", [False, True])
def test_asserts_are_compiled_only_if_the_launcher_passes_their_buffer(printing, monkeypatch):
    monkeypatch.setenv("TRITON_DEVICE_PRINT", str(printing))
    launches = launches_of("910B", lambda: kitchen.logp(calls.empty(3, 40), calls.zeros(3)))
    assert (b"@assert" in launches[0].binary) == printing


@triton.jit
def _gather(given, places, out, count, SIZE: tl.constexpr, GATHERS: tl.constexpr):
    index = tl.arange(0, SIZE)
    place = tl.load(places + index) if GATHERS else index
    tl.store(out + index, tl.exp(tl.load(given + place, index < count, 0.0)))


@pytest.mark.parametrize(
    ("size", "gathers", "fault"), [(2**16, False, "ub overflow"), (64, True, "lost their masks")]
)
def test_a_planted_fault_is_found(size, gathers, fault):
    tensors = torch.ones(size), torch.zeros(size, dtype=torch.int32), torch.ones(size)
    with pytest.raises(MLIRCompilationError, match=fault):
        launches_of("910B", lambda: _gather[(1,)](*tensors, 9, size, gathers))


@triton.jit
def _copy(given, out):
    index = tl.arange(0, 32)
    tl.store(out + index, tl.load(given + index))


def test_only_a_compiler_that_a_signal_kills_is_tried_again(monkeypatch):
    run, faults = subprocess.run, []

    def faulty(command, **options):
        if faults and "-o" in command and str(command[0]).endswith("triton-adapter-opt"):
            command = ["sh", "-c", f"echo planted >&2; {faults.pop()}"]
        return run(command, **options)

    def launches():
        """So plain a kernel sets off no real crash, which would spoil the count."""
        arguments = [torch.ones(32), torch.ones(32)]
        launch = _Launch(_copy, 1, arguments, {}, direct=False)
        return launches_of("910B", lambda: launch([]))

    monkeypatch.setattr(subprocess, "run", faulty)
    for fault, tries in [("exit 1", 1), ("kill -SEGV $$", 4)]:
        faults[:] = [fault] * 9
        with pytest.raises(MLIRCompilationError, match="planted"):
            launches()
        assert len(faults) == 9 - tries

    faults[:] = ["kill -SEGV $$"] * 3
    assert len(launches()) == 1
    assert not faults
