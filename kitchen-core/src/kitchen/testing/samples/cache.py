"""Samples of the store into a paged cache."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

import kitchen
from kitchen.testing.accuracy import Accuracy, Arguments, Marks
from kitchen.testing.sample import Axis, Channels, Input, Invalid, Packed, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

HEAD_MAJOR = (0, 2, 1, 3)


def _slots(*slots: int, dtype: torch.dtype = torch.int64) -> Input:
    return Input((len(slots),), dtype, values=slots)


def _store(
    name: str,
    slots: Input,
    pages: Sequence[int],
    heads: int | Axis,
    width: int | Axis,
    value_width: int | None = None,
    *,
    order: tuple[int, ...] | None = None,
    **flags: Any,
) -> Sample:
    arguments = {
        "k": Input((*slots.shape, heads, width)),
        "v": Input((*slots.shape, heads, value_width or width)),
        "k_cache": Input((*pages, heads, width), order=order),
        "v_cache": Input((*pages, heads, value_width or width), order=order),
        "slots": slots,
    }
    return Sample(name, kitchen.store_kv_, arguments, **flags)


def _valid() -> list[Sample]:
    required = functools.partial(_store, required=True)
    heads, width, fused = Tokens("heads", 2), Channels("width", 16), Packed(("k", "v"), axis=1)
    decoded = _slots(47, 0, 21, dtype=torch.int32)
    return [
        required("small", _slots(7, -1, 14, 2, -5), (5, 3), heads, width, varied=True),
        required("qwen3", decoded, (3, 16), 2, 128, packed=fused),
        required("prefill", _slots(*range(37, 48), *range(16), 16), (3, 16), 3, 64),
        required("head_major", _slots(5, 31, -1, 16), (2, 16), 3, 64, order=HEAD_MAJOR),
        required("all_skipped", _slots(-1, -1, dtype=torch.int32), (2, 16), 2, 16),
        _store("latent", _slots(3, 0), (4, 1), 1, 40, 19),
        _store("no_tokens", _slots(), (2, 3), 2, 8),
    ]


def _invalid() -> list[Invalid]:
    new, cache = Input((3, 2, 8)), Input((2, 4, 2, 8))
    refused = refuser(
        kitchen.store_kv_, k=new, v=new, k_cache=cache, v_cache=cache, slots=_slots(0, 1, 2)
    )
    wrong = functools.partial(refused, reads_data=True)
    narrow, empty = Input(cache.shape, torch.bfloat16), Input((2, 0, 2, 8))
    return [
        refused("k_axes", ValueError, "`k` has shape [3, 16], but must be [", k=Input((3, 16))),
        refused("v_shape", ValueError, "`v` has shape [2, 2, 8], but", v=Input((2, 2, 8))),
        refused("cache_dtype", TypeError, "`v_cache` is bf16, but must be", v_cache=narrow),
        refused("heads", ValueError, "must be [2, 4, 2, 8], to hold", k_cache=Input((2, 4, 1, 8))),
        refused("blocks", ValueError, "`v_cache` has shape [1, 4,", v_cache=Input((1, 4, 2, 8))),
        refused("block_size", ValueError, "block size must be at least 1", k_cache=empty),
        refused("slots_dtype", TypeError, "`slots` is fp32, but", slots=Input((3,))),
        refused("slots_shape", ValueError, "`slots` has shape [2], but", slots=_slots(0, 1)),
        wrong("too_far", IndexError, "is 8 at [2], but must be below 8", slots=_slots(0, -1, 8)),
        wrong("twice", ValueError, "`slots` is 5 at both [0] and [2]", slots=_slots(5, 1, 5)),
    ]


def _skipped(given: Arguments) -> Marks:
    return dict.fromkeys("kv", (given.slots < 0)[:, None, None])


store_kv_ = Samples(
    _valid(),
    Accuracy(forward=0, floor=0.0),
    invalid=_invalid(),
    digests=digests_of(__name__),
    unused=_skipped,
)
