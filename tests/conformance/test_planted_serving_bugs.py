"""Serving kernels with one bug each, which the kit must find."""

import math

import pytest
import torch

from conformance.test_planted_bugs import altered, failures, in_each_dtype, names, variants
from kitchen.backend import ops
from kitchen.ops.attention import int8


@pytest.mark.parametrize(
    ("change", "sample"),
    [
        (lambda right, slots, **_: right(slots=slots.clamp(min=0)), "all_skipped"),
        (lambda right, slots, **_: right(slots=slots.where(slots >= 0, 30)), "head_major"),
        (lambda right, k, **_: right(v=k), "qwen3"),
        (lambda right, k_cache, **_: right(k_cache=k_cache.contiguous()), "head_major"),
    ],
    ids=["skipped_to_slot_zero", "skipped_to_a_spare_slot", "keys_as_values", "into_a_copy"],
)
def test_a_wrong_store(vendor, change, sample):
    vendor(altered("store_kv_", change))
    assert names(failures("values", case=f"{sample}.????")) == in_each_dtype(sample)


def whole_blocks(right, kv_lengths, k_cache, **others):
    return right(kv_lengths=-(-kv_lengths // k_cache.shape[1]) * k_cache.shape[1])


def blocks_in_order(right, block_table, **others):
    return right(block_table=torch.arange(block_table.shape[1]).expand_as(block_table))


@pytest.mark.parametrize(
    ("op", "change", "sample"),
    [
        ("paged_attention", whole_blocks, "long"),
        ("paged_attention", blocks_in_order, "long"),
        ("paged_attention", lambda f, kv_lengths, **_: f(kv_lengths=kv_lengths - 1), "long"),
        ("paged_attention", lambda right, **_: right(causal=False), "mixed"),
        ("paged_attention", lambda f, window, **_: f(window=window + 1), "every_option"),
        ("decode_attention", lambda f, kv_lengths, **_: f(kv_lengths=kv_lengths + 1), "long"),
        ("decode_attention", lambda right, **_: right(causal=False), "drafted"),
    ],
)
def test_wrong_keys(vendor, op, change, sample):
    vendor(altered(op, change))
    assert names(failures("values", case=f"{sample}.????")) == in_each_dtype(sample)


@pytest.mark.parametrize(
    ("op", "values"), [("paged_attention", "v_cache"), ("decode_attention", "v")]
)
def test_unused_memory_multiplied_by_zero(vendor, op, values):
    def change(right, **given):
        out, lse = right()
        return out + (given[values] * 0).sum(), lse

    vendor(altered(op, change))
    assert variants(failures("values", "nonfinite", case="qwen3.*")) == {"unused_nan"}


def planted(monkeypatch, name, function):
    """Return a change that runs the reference with one of its parts replaced."""

    def change(right, **given):
        with monkeypatch.context() as patch:
            patch.setattr(int8, name, function)
            return right()

    return change


def truncated(rows):
    scales = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / scales).to(torch.int8), scales


def one_scale(rows):
    scales = (rows.abs().amax((-1, -2), keepdim=True) / 127).expand(*rows.shape[:-1], 1)
    return (rows / scales).round().to(torch.int8), scales


def all_keys(q, k, mask):
    return torch.ones(*k.shape[:3], 1, dtype=torch.bool)


def keys_of_the_first_head(q, k, mask, right=int8.used_keys):
    return right(q, k, mask[:, :1] | mask[:, 1:2])


@pytest.mark.parametrize(
    ("name", "function", "sample"),
    [
        ("centred", lambda k, used: k, "offset"),
        ("centred", lambda k, used: k - k[:, :, :-1].mean(2, keepdim=True), "blocks"),
        ("int8_rows", truncated, "flux"),
        ("int8_rows", one_scale, "flux"),
        ("used_keys", all_keys, "padded"),
        ("used_keys", keys_of_the_first_head, "boolean"),
    ],
)
def test_a_wrong_quantization(vendor, monkeypatch, name, function, sample):
    vendor(altered("int8_attention", planted(monkeypatch, name, function)))
    assert names(failures("values", case=f"{sample}.????")) == in_each_dtype(sample)


def without_the_last_key(right, k, **others):
    return right(attn_mask=torch.zeros(k.shape[2]).index_fill(0, torch.tensor(-1), -math.inf))


def not_quantized(right, q, k, v, **others):
    return ops.attention.reference(q, k, v, None, None, False, *[None] * 4, False)[0]


@pytest.mark.parametrize("change", [without_the_last_key, not_quantized])
def test_int8_attention_with_other_terms(vendor, change):
    vendor(altered("int8_attention", change))
    assert names(failures("values", case="blocks.????")) == in_each_dtype("blocks")


def test_codes_may_round_either_way_at_a_tie(vendor, monkeypatch):
    flipped = []

    def nudged(rows, right=int8.int8_rows):
        codes, scales = right(rows)
        other = (rows / scales * (1 - 2**-22)).round().to(torch.int8)
        flipped.append(not torch.equal(other, codes))
        return other, scales

    vendor(altered("int8_attention", planted(monkeypatch, "int8_rows", nudged)))
    assert failures("values", case="flux.????") == []
    assert any(flipped)
