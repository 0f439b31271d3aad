"""Samples of attention over a cache."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import kitchen
from kitchen.dispatch.call import Call
from kitchen.testing.sample import Axis, Channels, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import attention_equivalents, digests_of
from kitchen.testing.samples.attention import (
    EVERY_OPTION,
    invalid_options,
    offsets_of,
    parted,
)
from kitchen.testing.samples.attention_accuracy import ACCURACY, unused
from kitchen.testing.samples.cache import HEAD_MAJOR
from kitchen.testing.samples.product import HALVES
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

_INT32, _INT64 = torch.int32, torch.int64
_BATCH, _WIDTH = Tokens("batch", 3), Channels("width", 16)


def _samples(valid: list[Sample], invalid: list[Invalid], room: Callable[[Call], int]) -> Samples:
    """The lengths are data, so the FLOPs are those of sequences that fill their `room`."""

    def flops(call: Call) -> int:
        out, keys = call.outputs[0], min(room(call), call["window"] or room(call))
        assert out is not None
        return 2 * keys * (call["q"].numel + out.numel)

    digests = digests_of(__name__)
    return Samples(valid, ACCURACY, invalid=invalid, flops=flops, digests=digests, unused=unused)


def _lengths(*lengths: int, dtype: torch.dtype = _INT32) -> Input:
    return Input((len(lengths),), dtype, values=lengths)


def _table(*rows: Sequence[int], dtype: torch.dtype = _INT32) -> Input:
    """The entries that no sequence uses are out of range, on either side."""
    width = max(map(len, rows)) + 1
    entries = [
        row[column] if column < len(row) else (-1, 2**30)[column % 2]
        for row in rows
        for column in range(width)
    ]
    return Input((len(rows), width), dtype, values=entries)


# paged_attention


def _paged(
    name: str,
    heads: tuple[int, int],
    block_size: int,
    keys: Sequence[int],
    queries: Sequence[int] | None = None,
    width: int = 16,
    value_width: int | None = None,
    *,
    order: tuple[int, ...] | None = None,
    index_dtype: torch.dtype = _INT32,
    **given: Any,
) -> Sample:
    options, flags = parted(given)
    counts = [-(-length // block_size) for length in keys]
    blocks = sum(counts) + 1
    shuffled = iter(sorted(range(blocks), key=lambda block: (block + 1) * 0.618 % 1))
    rows = [list(itertools.islice(shuffled, count)) for count in counts]
    arguments = {
        "q": Input((len(keys) if queries is None else sum(queries), heads[0], width)),
        "k_cache": Input((blocks, block_size, heads[1], width), order=order),
        "v_cache": Input((blocks, block_size, heads[1], value_width or width), order=order),
        "block_table": _table(*rows, dtype=index_dtype),
        "kv_lengths": _lengths(*keys, dtype=index_dtype),
        **options,
    }
    if queries is not None:
        arguments["cu_q_lens"] = offsets_of(*queries, dtype=index_dtype)
    equivalents = attention_equivalents.OF_PAGED
    return Sample(name, kitchen.paged_attention, arguments, equivalents=equivalents, **flags)


def _varied_paged() -> Sample:
    """Its table is random, so sequences share blocks."""
    arguments = {
        "q": Input((_BATCH, 4, _WIDTH)),
        "k_cache": Input((6, 5, 2, _WIDTH)),
        "v_cache": Input((6, 5, 2, 8)),
        "block_table": Input((_BATCH, 3), _INT32, below=6),
        "kv_lengths": Input((_BATCH,), _INT32, below=12, mean=4),
        "return_lse": True,
    }
    flags: dict[str, Any] = {"required": True, "varied": True}
    equivalents = attention_equivalents.OF_PAGED
    return Sample("small", kitchen.paged_attention, arguments, equivalents=equivalents, **flags)


def _paged_samples() -> list[Sample]:
    sample, required = _paged, functools.partial(_paged, required=True)
    mixed: dict[str, Any] = {"max_q_len": 35, "causal": True, "return_lse": True}
    return [
        _varied_paged(),
        required("qwen3", (4, 1), 16, (70, 9), None, 128, causal=True),
        required("head_major", (6, 2), 16, (33, 16), None, 64, order=HEAD_MAJOR),
        # Long enough for a kernel to share the keys among threads.
        required("long", (2, 1), 100, (517,), index_dtype=_INT64, return_lse=True),
        required("blocks_of_one", (2, 2), 1, (67, 0, 1), return_lse=True),
        # A chunk of a prefill, a step of decoding, a sequence that waits and a whole prompt.
        required("mixed", (2, 1), 16, (150, 65, 7, 5), (35, 1, 0, 5), **mixed),
        required("fp32_result", (2, 1), 16, (20,), out_dtype=torch.float32, dtypes=HALVES),
        sample("more_queries", (3, 1), 7, (4, 0), (9, 2), 19, 5, causal=True, index_dtype=_INT64),
        sample("every_option", (4, 2), 24, (100, 140), (11, 1), **EVERY_OPTION),
    ]


def _invalid_paged() -> list[Invalid]:
    cache = Input((3, 4, 2, 8))
    tensors = {"q": Input((2, 4, 8)), "k_cache": cache, "v_cache": cache}
    indices = {"block_table": _table((2, 0), (1,)), "kv_lengths": _lengths(5, 4)}
    refused = refuser(kitchen.paged_attention, **tensors, **indices)
    wrong = functools.partial(refused, reads_data=True)
    falling, bounded = offsets_of(3, -1), {"cu_q_lens": offsets_of(0, 2), "max_q_len": 1}
    return [
        *invalid_options(refused),
        refused("heads", ValueError, "`k_cache` has 3 heads", k_cache=Input((3, 4, 3, 8))),
        refused("v_shape", ValueError, "`v_cache` has shape [3, 5,", v_cache=Input((3, 5, 2, 8))),
        refused("block_size", ValueError, "must be at least 1", k_cache=Input((3, 0, 2, 8))),
        refused("table_dtype", TypeError, "`block_table` is fp32", block_table=Input((2, 3))),
        refused("lengths", ValueError, "`kv_lengths` has shape [1]", kv_lengths=_lengths(5)),
        refused("queries", ValueError, "since `cu_q_lens` is None", q=Input((3, 4, 8))),
        refused("offsets", ValueError, "`cu_q_lens` has shape [2]", cu_q_lens=offsets_of(2)),
        wrong("far_block", IndexError, "is 3 at [0, 1], but", block_table=_table((2, 3), (1,))),
        wrong("negative_block", IndexError, "is -1 at [0, 2], but", kv_lengths=_lengths(9, 4)),
        wrong("too_long", ValueError, "13 at [1], but must be from 0", kv_lengths=_lengths(5, 13)),
        wrong("negative", ValueError, "`kv_lengths` is -1 at [0]", kv_lengths=_lengths(-1, 4)),
        wrong("falling", ValueError, "`cu_q_lens` falls from 3 to 2", cu_q_lens=falling),
        wrong("small_bound", ValueError, "`max_q_len` is 1, but must be at least 2", **bounded),
    ]


paged_attention = _samples(
    _paged_samples(),
    _invalid_paged(),
    lambda call: call["block_table"].shape[1] * call["k_cache"].shape[1],
)


# decode_attention


def _decode(
    name: str,
    heads: tuple[int, int],
    queries: int,
    room: int,
    kv_lengths: Input,
    width: int | Axis = 16,
    value_width: int | None = None,
    *,
    order: tuple[int, ...] | None = None,
    **given: Any,
) -> Sample:
    options, flags = parted(given)
    batch = kv_lengths.shape[0]
    arguments = {
        "q": Input((batch, heads[0], queries, width), order=order),
        "k": Input((batch, heads[1], room, width), order=order),
        "v": Input((batch, heads[1], room, value_width or width), order=order),
        "kv_lengths": kv_lengths,
        **options,
    }
    equivalents = attention_equivalents.OF_DECODE
    return Sample(name, kitchen.decode_attention, arguments, equivalents=equivalents, **flags)


def _decode_samples() -> list[Sample]:
    sample, required = _decode, functools.partial(_decode, required=True)
    any_lengths, token_major = Input((_BATCH,), _INT32, below=12, mean=4), (0, 2, 1, 3)
    return [
        required("small", (4, 2), 1, 15, any_lengths, _WIDTH, 8, varied=True, return_lse=True),
        required("qwen3", (4, 1), 1, 80, _lengths(70, 9), 128, order=token_major, causal=True),
        required("long", (2, 1), 1, 600, _lengths(517, dtype=_INT64), return_lse=True),
        required("drafted", (2, 1), 5, 70, _lengths(66, 3, 0, 70), causal=True, return_lse=True),
        required("fp32_result", (2, 1), 1, 9, _lengths(7), out_dtype=torch.float32, dtypes=HALVES),
        sample("many_queries", (2, 2), 19, 70, _lengths(65, 1), 19, 5),
        sample("every_option", (4, 2), 11, 150, _lengths(100, 140), **EVERY_OPTION),
    ]


def _invalid_decode() -> list[Invalid]:
    keys = Input((2, 2, 5, 8))
    tensors = {"q": Input((2, 4, 1, 8)), "k": keys, "v": keys, "kv_lengths": _lengths(5, 2)}
    refused = refuser(kitchen.decode_attention, **tensors)
    wrong = functools.partial(refused, reads_data=True)
    return [
        *invalid_options(refused),
        refused("heads", ValueError, "`k` has 3 heads, but", k=Input((2, 3, 5, 8))),
        refused("lengths_dtype", TypeError, "`kv_lengths` is fp32", kv_lengths=Input((2,))),
        refused("lengths", ValueError, "`kv_lengths` has shape [1]", kv_lengths=_lengths(5)),
        wrong("too_long", ValueError, "6 at [1], but must be from 0", kv_lengths=_lengths(5, 6)),
        wrong("negative", ValueError, "`kv_lengths` is -1 at [0]", kv_lengths=_lengths(-1, 4)),
    ]


decode_attention = _samples(_decode_samples(), _invalid_decode(), lambda call: call["k"].shape[2])
