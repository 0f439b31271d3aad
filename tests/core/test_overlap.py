"""Overlap detection against brute force, and what in-place calls refuse."""

import collections
import itertools
import random

import pytest
import torch

import kitchen
from kitchen.backend import TensorMeta
from kitchen.dispatch.overlap import overlaps, overlaps_itself

TABLE = torch.linspace(-1, 1, 16).view(4, 2, 2)


def random_layout(generator):
    rank = generator.randint(0, 4)
    shape = tuple(generator.randint(1, 4) for _ in range(rank))
    strides = tuple(generator.randint(0, 24) for _ in range(rank))
    dtype = generator.choice([torch.int8, torch.float16, torch.float32, torch.float64])
    return TensorMeta(shape, strides, dtype, torch.device("cpu"))


def addresses(meta, start=0):
    """List every byte of every element."""
    size = meta.dtype.itemsize
    axes = [[i * stride for i in range(n)] for n, stride in zip(*meta[:2], strict=True)]
    offsets = map(sum, itertools.product(*axes))
    return [start + offset * size + byte for offset in offsets for byte in range(size)]


def test_internal_overlap_agrees_with_brute_force():
    generator, answers = random.Random(0), collections.Counter()
    for _ in range(3000):
        meta = random_layout(generator)
        touched = addresses(meta)
        expected = len(set(touched)) < len(touched)
        assert overlaps_itself(meta) == expected, tuple(meta)
        answers[expected] += 1
    assert min(answers[True], answers[False]) > 300


def test_overlap_of_two_tensors_agrees_with_brute_force():
    generator, answers = random.Random(1), collections.Counter()
    for _ in range(3000):
        first, second = random_layout(generator), random_layout(generator)
        distance = generator.randint(-60, 60)
        expected = not set(addresses(first)).isdisjoint(addresses(second, distance))
        assert overlaps(first, second, distance) == expected, (*first, *second, distance)
        answers[expected] += 1
    assert min(answers[True], answers[False]) > 300


def test_a_call_is_refused_exactly_when_its_views_share_an_element():
    generator, answers = random.Random(2), collections.Counter()
    for _ in range(300):
        layouts = [
            ((2, 8), (generator.randint(6, 40), generator.randint(1, 3)), generator.randint(0, 64))
            for _ in "qk"
        ]
        indices = torch.cat([torch.arange(128).as_strided(*layout) for layout in layouts])
        shared = indices.unique().numel() < indices.numel()
        memory = torch.randn(128)
        before = memory.clone()
        q, k = (memory.as_strided(*layout) for layout in layouts)
        if shared:
            with pytest.raises(ValueError, match="overlap"):
                kitchen.apply_rope_(q, k, TABLE)
            assert torch.equal(memory, before)
            assert memory._version == 0
        else:
            expected = kitchen.apply_rope(q, k, TABLE)
            torch.testing.assert_close(kitchen.apply_rope_(q, k, TABLE), expected)
        answers[shared] += 1
    assert min(answers[True], answers[False]) > 30


@pytest.mark.parametrize("shape", [(8, 4096, 3, 32, 128), (8, 4096, 32, 3, 128)])
def test_views_of_a_large_packed_buffer_are_found_disjoint(shape):
    packed = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    q, k, _ = packed.unbind(shape.index(3))
    distance = k.storage_offset() * 2
    assert not overlaps_itself(TensorMeta.of(q))
    assert not overlaps(TensorMeta.of(q), TensorMeta.of(k), distance)
    assert overlaps(TensorMeta.of(q), TensorMeta.of(k), distance - 2)


def test_addresses_are_checked_on_a_cache_hit(x):
    kitchen.apply_rope_(x, x.clone(), TABLE)
    with pytest.raises(ValueError, match="`xq` and `xk` share memory"):
        kitchen.apply_rope_(x, x, TABLE)


def test_a_target_may_not_overlap_an_input_but_inputs_may_overlap(x):
    with pytest.raises(ValueError, match="`x` and `scale` share memory"):
        kitchen.rms_rope1_(x, TABLE, x[1])
    assert kitchen.rms_rope1_(x, TABLE, TABLE.flatten()[:8]) is x


def test_an_expanded_target_is_refused(x):
    with pytest.raises(ValueError, match="`x` has internal overlap"):
        kitchen.apply_rope1_(x[:1].expand(3, 8), TABLE)
