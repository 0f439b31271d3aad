"""What is worked out once for each kind of call, and what tells two kinds apart."""

import collections
import gc
import weakref

import pytest
import torch

import kitchen
from kitchen.backend import Backend, Kernel, Predicate, aligned, ops
from kitchen.dispatch import plan, selection


@pytest.fixture
def counts(add_plugin):
    """How often each part of a plugin has run. It serves `rms_norm`."""
    counter = collections.Counter()

    def count(part):
        counter[part] += 1

    def prepare(call):
        count("prepare")
        return lambda x, weight, out: count("launch")

    def kernels():
        count("kernels")
        accepts = Predicate("counts", lambda call: count("predicate"))
        return [Kernel(ops.rms_norm, prepare=prepare, accepts=accepts)]

    add_plugin(
        "counting",
        kitchen_backend=lambda: Backend("counting", devices=None, priority=500, kernels=kernels),
        kitchen_select=lambda: count("select"),
    )
    return counter


def test_hooks_predicates_and_prepare_run_on_a_miss_only(counts):
    for _ in range(5):
        kitchen.rms_norm(torch.randn(3, 8))
    assert counts == {"kernels": 1, "predicate": 1, "select": 1, "prepare": 1, "launch": 5}
    kitchen.rms_norm(torch.randn(4, 8))
    assert counts == {"kernels": 1, "predicate": 2, "select": 2, "prepare": 2, "launch": 6}


def test_calls_with_and_without_a_gradient_share_an_entry(counts, x):
    kitchen.rms_norm(x)
    kitchen.rms_norm(x.requires_grad_())
    assert (counts["prepare"], counts["launch"]) == (1, 2)


def test_each_piece_of_metadata_is_part_of_the_key(counts):
    square = torch.ones(8, 8)
    calls = [
        (square,),
        (square[:4],),
        (square.T,),
        (square.half(),),
        (torch.ones(65)[1:].view(8, 8),),
        (square, torch.ones(8)),
        (square, torch.ones(8).half()),
        (square, None, 0.5),
    ]
    for arguments in calls * 2:
        kitchen.rms_norm(*arguments)
    assert counts["prepare"] == len(calls)


def test_a_hit_does_not_hand_a_misaligned_tensor_to_an_aligned_kernel(add_backend, served):
    add_backend("vendor", ops.silu, accepts=aligned(to=16))
    memory = torch.ones(32)
    chosen = [served(kitchen.silu, memory[start : start + 8]) == "vendor" for start in range(9)]
    assert chosen == [start % 4 == 0 for start in range(9)]


def test_the_cache_is_bounded_when_every_shape_is_new(counts):
    for rows in range(1, 2 * plan.MAX_PLANS + 2):
        kitchen.rms_norm(torch.empty(rows, 1))
        assert len(ops.rms_norm.plans) <= plan.MAX_PLANS
    assert counts["kernels"] == 1
    assert len(ops.rms_norm.routes) == 1


def test_the_cache_is_bounded_when_every_mode_is_new(counts, x):
    for repeats in range(1, selection._MAX_ROUTES + 10):
        with kitchen.use(*["counting"] * repeats):
            kitchen.rms_norm(x)
        assert len(ops.rms_norm.routes) <= selection._MAX_ROUTES


def test_neither_the_cache_nor_a_trace_keeps_a_tensor_alive():
    x = torch.randn(5, 11)
    with kitchen.trace() as calls:
        alive = [weakref.ref(x), weakref.ref(kitchen.rms_norm(x))]
    del x
    gc.collect()
    assert len(calls) == 1
    assert [reference() for reference in alive] == [None, None]


def test_a_hit_does_not_let_a_wrong_type_through(x):
    kitchen.rms_norm(x, eps=1.0)
    assert torch.equal(kitchen.rms_norm(x, eps=1), kitchen.rms_norm(x, eps=1.0))
    with pytest.raises(TypeError, match="`eps` must be a number, but is bool"):
        kitchen.rms_norm(x, eps=True)
