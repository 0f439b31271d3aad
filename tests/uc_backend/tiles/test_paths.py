"""Paths that the kit's samples are too small or too tidy to take, or to tell apart."""

import math
import random

import pytest
import torch

import kitchen
from cpu.bits import same_bits
from kitchen.backend import ops
from kitchen_uc.tiles import program
from kitchen_uc.tiles.families import linear_logp
from kitchen_uc.tiles.source import product


def randn(target, *shape, dtype=torch.bfloat16):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(target.device, dtype)


def with_gradients(function, inputs, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    return [t.cpu() for t in (result, *torch.autograd.grad(result, inputs, upstream))]


@pytest.fixture
def launched(monkeypatch):
    """The kernels that `prepare` adds."""
    kernels, launch = [], program.Program.launch

    def recording(self, kernel, *arguments, **options):
        kernels.append(kernel)
        launch(self, kernel, *arguments, **options)

    monkeypatch.setattr(program.Program, "launch", recording)
    return kernels


@pytest.mark.parametrize("parts", [2, 4, 8])
def test_parts_give_the_same_bits_apart_as_in_one_program(parts, target, launched):
    x, weight, bias = randn(target, 70, 523), randn(target, 70, 523).flip(0), randn(target, 70)
    with target.used():
        together = ops.linear.call(x, weight, bias, torch.float32, parts)
        assert product.join_parts not in launched
        apart = ops.linear.call(x[-2:], weight, bias, torch.float32, parts)
        assert product.join_parts in launched
    assert same_bits(apart.cpu(), together[-2:].cpu())


def test_slabs_of_the_vocabulary_change_no_bit(target, monkeypatch):
    monkeypatch.setattr(linear_logp, "LOGITS_AT_A_TIME", 1)
    hidden, weight = randn(target, 4, 8), randn(target, 1100, 8)
    targets = torch.tensor([0, 1023, 1024, 1099], device=target.device)
    with target.used():
        fused = kitchen.linear_logp(hidden, weight, targets, return_entropy=True)
        logits = kitchen.linear(hidden, weight, out_dtype=torch.float32)
        unfused = kitchen.logp(logits, targets, return_entropy=True)
    assert same_bits(torch.stack(fused).cpu(), torch.stack(unfused).cpu())


@pytest.mark.parametrize("pull", [2.0**-15, 2.0**17], ids=["a mean", "a scaled loss"])
def test_fp16_keeps_the_small_probabilities_of_linear_logp(pull, target):
    hidden = randn(target, 3, 8, dtype=torch.float16) / 4
    weight = randn(target, 4200, 8, dtype=torch.float16) / 8 + 0.25
    bias = torch.zeros(4200, device=target.device)
    targets = torch.tensor([1, 900, 4199], device=target.device)

    def gradients(hidden, weight, bias):
        def run(hidden, bias):
            return kitchen.linear_logp(hidden, weight, targets, bias)

        return with_gradients(run, (hidden, bias), bias.new_full((3,), pull))[1:]

    with target.used():
        of_hidden, of_bias = gradients(hidden, weight, bias)
    with kitchen.use("reference"):
        exact = gradients(hidden.double(), weight.double(), bias.double())
    torch.testing.assert_close(of_hidden.double(), exact[0], rtol=2**-10, atol=2**-24)
    torch.testing.assert_close(of_bias.double(), exact[1], rtol=1e-5, atol=0)


def test_a_grid_beyond_the_limit_is_launched_in_pieces(target, monkeypatch):
    q, k = randn(target, 3, 2, 5, 16), randn(target, 3, 1, 9, 16)

    def run(scale):  # Another scale is another entry of the cache.
        with target.used():
            return with_gradients(
                lambda *qkv: kitchen.attention(*qkv, causal=True, scale=scale), (q, k, k), q
            )

    whole, chip_of = run(0.25), program.chip_of
    monkeypatch.setattr(program, "chip_of", lambda *at: chip_of(*at)._replace(most_programs=2))
    assert all(map(same_bits, run(None), whole))


def test_a_hidden_nan_changes_no_bit_of_the_queries_that_share_its_tile(target):
    q, k = randn(target, 1, 1, 90, 16), randn(target, 1, 1, 90, 16).flip(2)
    spoiled = k.clone()
    spoiled[0, 0, 80, 3] = math.nan
    with target.used():
        clean, found = (
            with_gradients(lambda *qkv: kitchen.attention(*qkv, causal=True), (q, k, v), q)
            for v in (k, spoiled)
        )
    for before, after in zip(clean[:2], found[:2], strict=True):
        assert same_bits(before[:, :, :80], after[:, :, :80])
    assert found[0][0, 0, 80:].isnan().sum(0).tolist() == [0, 0, 0, 10] + [0] * 12
    assert same_bits(clean[3], found[3])


@pytest.mark.parametrize("idle", [range(3), range(40, 47), range(69, 70)], ids=str)
def test_idle_queries_move_no_edge_of_a_keys_sum(idle, target):
    """fp16 keeps more of a sum's last bits than bf16 does."""
    q, k = (randn(target, 1, 1, count, 128, dtype=torch.float16) for count in (70, 128))
    upstream, kept = q.flip(3), [row for row in range(70) if row not in idle]
    upstream[:, :, idle] = 0
    with target.used():
        padded = with_gradients(kitchen.attention, (q, k, k), upstream)
        packed = with_gradients(kitchen.attention, (q[:, :, kept], k, k), upstream[:, :, kept])
    assert all(map(same_bits, padded[2:], packed[2:]))


def test_responses_need_not_follow_their_batch_in_memory(target):
    q = randn(target, 3, 2, 2, 4, 16).transpose(0, 1)
    own, prefix = randn(target, 3, 2, 1, 4, 16).transpose(0, 1), randn(target, 2, 1, 9, 16)

    def run(q, own):
        def attend(*tensors):
            return kitchen.prefix_shared_attention(*tensors, causal=True)

        with target.used():
            return with_gradients(attend, (q, prefix, prefix, own, own), q)

    assert all(map(same_bits, run(q, own), run(q.contiguous(), own.contiguous())))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_the_edges_of_tiles_windows_and_padding_fall_anywhere(seed, target):
    """fp32 has the smallest tiles, so these calls span several in each direction."""
    choose = random.Random(seed).choice
    lengths = [1, 31, 32, 33, 64, 65, 97, 130]
    queries, keys, group = choose(lengths), choose(lengths), choose([1, 2, 3])
    window = choose([None, None, 1, 31, 33, 70])
    options = {"causal": window is not None or choose([False, True, True]), "window": window}
    if choose([False, True]):
        start, stop = sorted(choose(range(keys + 1)) for _ in "ab")
        kept = (torch.arange(keys) < start) | (torch.arange(keys) >= stop)
        options["key_padding_mask"] = kept[None].to(target.device)
    q = randn(target, 1, group, queries, 8, dtype=torch.float32)
    k, v = randn(target, 2, 1, 1, keys, 8, dtype=torch.float32)
    upstream = q.flip(3)
    upstream[:, choose(range(group)), choose(range(queries)) :][:, : choose([0, 1, 40])] = 0

    def run(*tensors):
        return with_gradients(
            lambda *qkv: kitchen.attention(*qkv, **options), tensors[:3], tensors[3]
        )

    with target.used():
        found = run(q, k, v, upstream)
    with kitchen.use("reference"):
        exact = run(*(tensor.double() for tensor in (q, k, v, upstream)))
    torch.testing.assert_close([t.double() for t in found], exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("ignore_index", [2**31, 2**32 + 1, -(2**63)])
def test_a_large_ignore_index_does_not_wrap(ignore_index, target):
    targets = torch.tensor([0, 1], dtype=torch.int32, device=target.device)
    with target.used():
        found = kitchen.logp(targets.new_ones(2, 3).float(), targets, ignore_index=ignore_index)
    torch.testing.assert_close(found.cpu(), torch.full((2,), -math.log(3)))
