"""The native module keeps CPython's rules, and finds the threads of a torch older than 2.10."""

import sys

import pytest
import torch

import kitchen
from cpu import native, test_instruction_sets
from kitchen.backend import TensorMeta
from kitchen_cpu import _native, plugin, threads

META = TensorMeta.contiguous([4], torch.float32)
SILU = _native.find("generic", "silu")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None, (META,), (META,), ()), TypeError, "prepared from a kernel"),
        ((SILU, (META,)), TypeError, "prepared from a kernel"),
        ((SILU, [META], (META,), ()), TypeError, "prepared from tuples"),
        ((SILU, (META[:2],), (META,), ()), TypeError, "shape, strides and dtype"),
        ((SILU, (((1,), (1,), torch.float64),), (), ()), TypeError, "do not take this dtype"),
        ((SILU, (((1,) * 9, (1,) * 9, torch.float32),), (), ()), ValueError, "at most 8 axes"),
        ((SILU, (((1 << 64,), (1,), torch.float32),), (), ()), OverflowError, "too"),
        ((SILU, (META,) * 17, (), ()), ValueError, "too many arguments"),
        ((SILU, (META,), (META,), ("1",)), TypeError, "real number"),
    ],
)
def test_a_wrong_description_is_an_error(arguments, error, message):
    with pytest.raises(error, match=message):
        _native.Launch(*arguments)


def test_a_launch_takes_only_its_tensors():
    launch = _native.Launch(SILU, (META,), (META,), ())
    with pytest.raises(ValueError, match="another number of tensors"):
        launch(torch.ones(4))
    with pytest.raises(ValueError, match="takes tensors"):
        launch(torch.ones(4), None)


def test_no_reference_is_lost_or_kept():
    x, y = torch.ones(4), torch.empty(4)

    def references():
        return [sys.getrefcount(each) for each in (None, SILU, META, META[0], x, y)]

    before, blocks = references(), sys.getallocatedblocks()
    for _ in range(10_000):
        _native.Launch(SILU, (META,), (META,), ())(x, y)
    assert references() == pytest.approx(before, abs=1000)
    assert sys.getallocatedblocks() < blocks + 1000


@pytest.fixture
def older_torch(monkeypatch):
    monkeypatch.setattr(threads, "_use_stable_interface", lambda library: False)
    yield
    monkeypatch.undo()
    threads.share_torch_threads()


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_openmp_gives_the_bits_of_one_thread(older_torch):
    with kitchen.use("cpu"):
        with native.threads(1):
            expected = list(test_instruction_sets.large_results())
        assert threads.share_torch_threads() is None
        with native.threads(3):
            results = list(test_instruction_sets.large_results())
    assert all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


def test_without_either_the_probe_says_what_to_install(older_torch, monkeypatch):
    monkeypatch.setattr(torch.backends.openmp, "is_available", lambda: False)
    assert "install torch 2.10 or later" in plugin.kitchen_backend().probe()
