"""Vocabulary-parallel log-probabilities on real processes, against one rank and float64."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch.nn import functional

import kitchen
from cpu.bits import same_bits
from kitchen.backend import INVARIANT, Backend, Kernel, hookimpl, ops, register, unregister
from kitchen.distributed import (
    vocabulary,
    vocabulary_parallel_linear_logp,
    vocabulary_parallel_logp,
)

pytest.importorskip("kitchen_cpu")

OPTIONS = {"temperature": 0.7, "return_entropy": True}
PARALLEL = {
    kitchen.logp: vocabulary_parallel_logp,
    kitchen.linear_logp: vocabulary_parallel_linear_logp,
}
SHARDED_AXIS = {"logits": -1, "weight": 0, "bias": 0}


def own(name, tensor, group):
    if name not in SHARDED_AXIS:
        return tensor
    return tensor.chunk(group.size(), SHARDED_AXIS[name])[group.rank()]


def problems(size, dtype, rows=(3, 7), depth=19):
    """Yield both functions, with some ignored rows of NaN and some logits of minus infinity."""
    torch.manual_seed(size)
    targets = torch.randint(size, rows)
    hidden, logits = torch.randn(*rows, depth), 3 * torch.randn(*rows, size)
    bias = torch.randn(size)
    if targets.numel() > 4:
        targets.view(-1)[:2] = torch.tensor([0, size - 1])
        targets.view(-1)[2::3] = -100
        hidden[targets == -100] = logits[targets == -100] = math.nan
        logits[0, 0, size // 2 :] = -math.inf  # Whole shards hold nothing else.
        bias[~torch.isin(torch.arange(size), targets) & (torch.arange(size) % 3 == 0)] = -math.inf
    yield kitchen.logp, {"logits": logits.to(dtype), "targets": targets}
    head = {"hidden": hidden, "weight": torch.randn(size, depth) / 2, "bias": bias}
    yield kitchen.linear_logp, {**{k: v.to(dtype) for k, v in head.items()}, "targets": targets}


def run(function, tensors, block=contextlib.nullcontext, used=(0, 1), frozen=(), **options):
    """Return the results and the gradients by name. The backward pass runs outside `block`."""
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in tensors.items()
        if tensor.is_floating_point() and name not in frozen
    }
    with block():
        results = function(**{**tensors, **leaves}, **options)
    results = results if isinstance(results, tuple) else (results,)
    chosen = [result for index, result in enumerate(results) if index in used]
    torch.manual_seed(0)
    upstream = [torch.randn(result.shape).to(result.dtype) for result in chosen]
    gradients = torch.autograd.grad(chosen, list(leaves.values()), upstream)
    return dict(zip(("logp", "entropy"), results, strict=False)) | dict(
        zip(leaves, gradients, strict=True)
    )


def in_shards(group, function, tensors, *settings, **options):
    shards = {name: own(name, tensor, group) for name, tensor in tensors.items()}
    return run(PARALLEL[function], shards, *settings, group=group, **options)


def assert_bits_of_one(group, function, tensors, block=kitchen.deterministic, **options):
    expected = run(function, tensors, block, **options)
    with kitchen.trace() as calls:
        found = in_shards(group, function, tensors, block, **options)
    assert list(found) == list(expected)
    wrong = [name for name in found if not same_bits(found[name], own(name, expected[name], group))]
    assert wrong == [], (function.__name__, options)
    return calls


def few_logits(count):
    return mock.patch.object(vocabulary, "_LOGITS_AT_A_TIME", count)


def bits_of_one(group):
    # Parts have several leaves and uneven lengths, a few ids, or none.
    for width, dtype in ((9301, torch.float32), (201, torch.bfloat16), (3, torch.float16)):
        size = width if width < 1000 else width // group.size()
        for function, tensors in problems(size * group.size(), dtype):
            assert_bits_of_one(group, function, tensors)
            with few_logits(21 * 512):
                assert_bits_of_one(group, function, tensors, **OPTIONS)


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_results_and_gradients_have_the_bits_of_one_rank(ranks, size):
    ranks.run(size, bits_of_one)


@contextlib.contextmanager
def autocast():
    with kitchen.deterministic(), torch.autocast("cpu", torch.bfloat16):
        yield


def other_calls(group):
    for rows in ((), (0,), (2, 0), (2, 1100)):
        for function, tensors in problems(26, torch.float32, rows):
            assert_bits_of_one(group, function, tensors, **OPTIONS)
    for function, tensors in problems(600, torch.float32):
        assert_bits_of_one(group, function, tensors, autocast, **OPTIONS)
        for used in ((0,), (1,)):
            assert_bits_of_one(group, function, tensors, used=used, **OPTIONS)
        renamed = tensors["targets"].where(tensors["targets"] != -100, 301).int()
        assert_bits_of_one(group, function, {**tensors, "targets": renamed}, ignore_index=301)
        shifted = {k: v if k in ("weight", "bias") else v[:, 1:] for k, v in tensors.items()}
        assert_bits_of_one(group, function, shifted)
    for frozen in (("hidden",), ("weight", "bias")):
        calls = assert_bits_of_one(group, function, tensors, frozen=frozen)
        assert any(call.op == "linear_weight_backward" for call in calls) == ("hidden" in frozen)
    del tensors["bias"]
    tensors["weight"] = tensors["weight"].T.contiguous().T
    assert_bits_of_one(group, function, {**tensors, "hidden": tensors["hidden"].bfloat16()})


def test_so_have_other_shapes_layouts_and_options(ranks):
    ranks.run(2, other_calls)


def in_float64(targets, temperature, return_entropy, logits=None, **head):
    counts = targets != -100
    if logits is None:
        hidden = head["hidden"].where(counts[..., None], 0)
        logits = functional.linear(hidden, head["weight"], head["bias"])
    logs = (logits.where(counts[..., None], 0) / temperature).log_softmax(-1)
    entropy = -(logs.exp() * logs.masked_fill(logs.isneginf(), 0)).sum(-1)
    return logs.gather(-1, targets.clamp(min=0)[..., None])[..., 0] * counts, entropy * counts


def within_tolerance(group):
    for function, tensors in problems(700 * group.size(), torch.float32):
        wide = {k: v.double() if v.is_floating_point() else v for k, v in tensors.items()}
        expected = run(in_float64, wide, **OPTIONS)
        for given, backend, tolerance in ((tensors, "cpu", 2e-5), (wide, "reference", 1e-12)):
            with few_logits(21 * 256), kitchen.trace() as calls:
                found = in_shards(
                    group, function, given, lambda b=backend: kitchen.use(b), **OPTIONS
                )
            assert {call.backend for call in calls} == {backend}
            for name, tensor in found.items():
                exact = own(name, expected[name], group)
                torch.testing.assert_close(tensor.double(), exact, rtol=tolerance, atol=tolerance)
        if group.size() == 3:
            with pytest.raises(kitchen.NoKernelError, match="has 3 ranks"):
                in_shards(group, function, tensors, kitchen.deterministic)


@pytest.mark.parametrize("size", [2, 3])
def test_any_number_of_ranks_is_right_outside_deterministic_mode(ranks, size):
    ranks.run(size, within_tolerance)


def narrowed(group):
    for function, tensors in problems(40, torch.float32):
        block = kitchen.use("reference", ops=[function])
        with kitchen.trace() as calls:
            in_shards(group, function, tensors, lambda b=block: b)
        assert {call.backend for call in calls} == {"reference"}
        assert "logp_shard_gradient" in {call.op for call in calls}


def test_a_block_for_the_op_of_one_rank_binds_both_passes(ranks):
    ranks.run(2, narrowed)


def costs(group):
    for function, tensors in problems(4000, torch.float32, (4, 10)):
        gathered = mock.patch.object(vocabulary, "gathered", wraps=vocabulary.gathered)
        summed = mock.patch.object(vocabulary, "tree_sum", wraps=vocabulary.tree_sum)
        with few_logits(40 * 256), gathered as gathers, summed as sums:
            calls = assert_bits_of_one(group, function, tensors)
        assert [call.args[0].shape for call in gathers.call_args_list] == [(40, 4)]
        is_linear = function is kitchen.linear_logp
        assert [call.args[0].shape for call in sums.call_args_list] == [(40, 19)] * is_linear
    assert max(meta.numel for record in calls for meta in record.call.outputs) <= 40 * 256


def test_ranks_exchange_little_and_hold_few_logits(ranks):
    ranks.run(2, costs)


class OtherOrder:
    """It serves the products alone, in PyTorch's order."""

    KITCHEN_API = 1

    @hookimpl
    def kitchen_backend(self):
        products = [op for op in ops if op.family == "product"]
        kernels = [Kernel(op, op.reference, guarantee=INVARIANT, order="other") for op in products]
        return Backend("other", devices=("cpu",), priority=200, kernels=lambda: kernels)


def other_order(group):
    register(OtherOrder(), "other")
    try:
        for function, tensors in problems(600, torch.float32):
            for options in ({}, OPTIONS):
                with few_logits(5 * 600):
                    calls = assert_bits_of_one(group, function, tensors, **options)
                assert {call.backend for call in calls} == {"other"}
    finally:
        unregister("other")


def test_an_order_without_the_steps_keeps_its_family_and_gives_its_own_bits(ranks):
    ranks.run(4, other_order)


def refusals(group):
    for function, tensors in problems(40, torch.float32):
        for bad in (40, -1):
            targets = tensors["targets"].clone()
            targets[2, 1] = bad
            message = rf"`targets` is {bad} at \[2, 1\], but must be at least 0 and below 40"
            with few_logits(50), pytest.raises(IndexError, match=message):
                in_shards(group, function, {**tensors, "targets": targets})
        with pytest.raises(ValueError, match=r"`temperature` is 0\.0"):
            in_shards(group, function, tensors, temperature=0.0)
        with pytest.raises(TypeError, match="`targets`"):
            PARALLEL[function](**{**tensors, "targets": [1, 2]}, group=group)
        results = in_shards(group, function, tensors)
        assert results["logp"].isfinite().all()
    for function, tensors in problems(41, torch.float32):
        with pytest.raises(ValueError, match=r"rank 0 has .* 21 ids .* rank 1 has .* 20 ids"):
            in_shards(group, function, tensors)


def test_bad_arguments_raise_on_every_rank_and_leave_the_group_usable(ranks):
    ranks.run(2, refusals)
