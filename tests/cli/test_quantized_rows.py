"""The rows of the quantized ops, at small shapes."""

import dataclasses
import functools
import sys

import pytest
import torch

from kitchen import quant
from kitchen.backend import Kernel, ops
from kitchen.testing import benchmark
from kitchen.testing.benchmark import MemoryWorkload, Tensors, machine
from kitchen.testing.benchmark.case import close

BRIEF = benchmark.Settings(threads=1, rounds=1, seconds=0)
ROWS = {row.name: row for row in benchmark.rows() if row.name.split()[0] in quant.__all__}


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(machine, "beyond_the_caches", lambda device: 128 << 10)


def measure(name, **changes):
    row = dataclasses.replace(ROWS[name], **{"shape": ROWS[name].small, **changes})
    (result,) = benchmark.run([row], BRIEF).results
    return result


@pytest.mark.parametrize(
    "name", [n for n, r in ROWS.items() if r.small and not isinstance(r, MemoryWorkload)]
)
def test_each_row_runs_with_all_the_peers_that_its_target_needs(name):
    pytest.importorskip("comfy_kitchen")
    result = measure(name)
    assert not result.failed, result.notes
    assert {peer for limit in result.target.limits for peer in limit.peers} <= set(result.peers)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn], ids=str)
def test_codes_agree_if_few_differ(dtype):
    ours = Tensors(torch.bfloat16, BRIEF.device).codes(10, 64, dtype)
    assert ours.float().isfinite().all()
    theirs = ours.clone()
    theirs.view(torch.uint8)[:2] ^= 1
    assert close(theirs, ours)
    assert not close(ours.T.reshape(10, 64), ours)


def test_wrong_codes_fail_their_row(add_backend):
    pytest.importorskip("comfy_kitchen")

    def negated(x, smooth, token_counts, seed):
        return ops.dynamic_quant.reference(-x, smooth, token_counts, seed)

    add_backend("wrong", Kernel(ops.dynamic_quant, negated))
    assert measure("quantize_int8_rowwise 4096x4096").status == "failed"


def test_one_row_streams_its_weights_and_so_does_the_bf16_peer(add_backend):
    seen = {ops.int8_linear: set(), ops.linear: set()}

    def spy(op):
        @functools.wraps(op.reference)
        def function(x, weight, *rest):
            seen[op].add((weight.data_ptr(), weight.nbytes))
            return op.reference(x, weight, *rest)

        return Kernel(op, function)

    add_backend("spy", *map(spy, seen))
    row = ROWS["int8_linear 1x4096x12288"]
    benchmark.run([dataclasses.replace(row, shape=row.small)], dataclasses.replace(BRIEF, rounds=8))
    assert [sum(size for _, size in weights) for weights in seen.values()] == [128 << 10] * 2


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("quantize_int8_rowwise 4096x4096 memory", (1024, 2048)),
        ("convrot_w4a4_linear 16x4096x12288 memory", (2, 1024, 2048)),
    ],
)
def test_a_full_size_temporary_misses_the_memory_target(monkeypatch, name, shape):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    row = dataclasses.replace(ROWS[name], shape=shape)
    (result,) = benchmark.run([row], dataclasses.replace(BRIEF, backends=("reference",))).results
    if result.kitchen is None:
        pytest.skip(result.notes["Kitchen"])
    assert result.status == "missed"
