"""Samples of the three forms of attention."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import kitchen
from kitchen.dispatch.call import Call
from kitchen.testing.sample import Axis, Channels, Input, Invalid, Packed, Sample, Tokens
from kitchen.testing.samples import attention_equivalents, digests_of
from kitchen.testing.samples.attention_accuracy import ACCURACY, unused
from kitchen.testing.samples.product import HALVES
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

_Size = int | Axis
_FP32, _BF16 = torch.float32, torch.bfloat16
_BATCH = Tokens("batch", 2)
_WIDTH, _VALUE_WIDTH = Channels("width", 16), Channels("value_width", 24)
_FLAGS = ("dtypes", "required", "varied", "packed")
EVERY_OPTION: dict[str, Any] = {
    "causal": True,
    "window": 20,
    "softcap": 1.5,
    "scale": 0.4,
    "return_lse": True,
}


def parted(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Part the options of the call from those of the sample."""
    options = {name: value for name, value in given.items() if name not in _FLAGS}
    return options, {name: value for name, value in given.items() if name in _FLAGS}


def _samples(
    valid: list[Sample], invalid: list[Invalid], keys: Callable[[Call], float], values: str = "v"
) -> Samples:
    """`keys` counts those of a sequence. FLOPs leave out what `causal` and `window` hide."""

    def flops(call: Call) -> int:
        q = call["q"]
        count = keys(call)
        if call["causal"]:
            packed = call.op.name == "attention_varlen"
            queries = q.shape[0] / max(call["cu_q_lens"].numel - 1, 1) if packed else q.shape[-2]
            seeing = min(queries, count)
            count = seeing * (count - (seeing - 1) / 2) / queries if queries else 0
        count = min(count, call["window"] or count)
        return round(2 * math.prod(q.shape[:-1]) * count * (q.shape[-1] + call[values].shape[-1]))

    return Samples(
        valid,
        ACCURACY,
        invalid=invalid,
        flops=flops,
        digests=digests_of(__name__),
        unused=unused,
        idle="q",
    )


def invalid_options(refused: Callable[..., Invalid]) -> list[Invalid]:
    return [
        refused("integers", TypeError, "`q` is int32", q=Input((2, 8), torch.int32, below=9)),
        refused("q_axes", ValueError, "`q` has shape [2, 8], but must be [", q=Input((2, 8))),
        refused("scale", ValueError, "`scale` is nan, but must be finite", scale=math.nan),
        refused("softcap", ValueError, "`softcap` is 0.0, but must be above 0", softcap=0.0),
        refused("window_alone", ValueError, "must be None unless `causal` is True", window=4),
        refused("window", ValueError, "`window` is 0, but must be at least", window=0, causal=True),
        refused("out_dtype", TypeError, "`out_dtype` is int32", out_dtype=torch.int32),
    ]


# attention


def _attention(
    name: str,
    heads: tuple[int, int],
    queries: _Size,
    keys: _Size,
    width: _Size = 16,
    value_width: _Size | None = None,
    *,
    batch: _Size = 1,
    spread: float = 1.0,
    order: tuple[int, ...] | None = None,
    **given: Any,
) -> Sample:
    options, flags = parted(given)
    arguments = {
        "q": Input((batch, heads[0], queries, width), spread=spread, order=order),
        "k": Input((batch, heads[1], keys, width), order=order),
        "v": Input((batch, heads[1], keys, value_width or width), order=order),
        **options,
    }
    equivalents = attention_equivalents.of_attention(arguments)
    return Sample(name, kitchen.attention, arguments, equivalents=equivalents, **flags)


def _padding(keys: int, *gaps: Sequence[int]) -> Input:
    """Return a mask that lacks these keys of each sequence."""
    kept = [key not in gap for gap in gaps for key in range(keys)]
    return Input((Tokens("batch", len(gaps)), keys), torch.bool, values=kept)


def _padded(name: str, queries: int, keys: int, *gaps: Sequence[int], **given: Any) -> Sample:
    mask = _padding(keys, *gaps)
    return _attention(
        name, (2, 1), queries, keys, batch=mask.shape[0], key_padding_mask=mask, **given
    )


def _varied_attention() -> list[Sample]:
    sample = functools.partial(_attention, batch=_BATCH, required=True, varied=True)
    tokens, keys, queries = Channels("tokens", 7), Channels("keys", 70), Tokens("queries", 5)
    added = Input((_BATCH, 2, queries, 19), holes=(4, -math.inf))
    kept = Input((_BATCH, keys), torch.bool, below=2, holes=(2, 1))
    options: dict[str, Any] = {"causal": True, "key_padding_mask": kept, "return_lse": True}
    return [
        sample("small", (4, 2), tokens, tokens, _WIDTH, causal=True),
        sample("cached", (2, 1), 5, keys, 8, _VALUE_WIDTH, **options),
        sample("additive", (2, 2), queries, 19, 8, attn_mask=added),
    ]


def _attention_samples() -> list[Sample]:
    sample, required = _attention, functools.partial(_attention, required=True)
    projected = (0, 2, 1, 3)
    qkv = Packed(("q", "k", "v"), axis=1)
    gaps = (range(65), range(70, 131), [*range(3, 9), 63, 64, *range(90, 97)], range(131))
    boolean = Input((_BATCH, 1, 9, 70), torch.bool, below=2)
    lowest = Input((9, 70), _FP32, holes=(3, torch.finfo(_FP32).min))
    by_query = Input((9, 1), torch.bool, below=2, holes=(4, 0))
    by_key = Input((1, 2, 1, 70), holes=(3, -math.inf))
    return [
        *_varied_attention(),
        required("qwen3", (4, 1), 19, 19, 128, order=projected, causal=True),
        required("qwen3_decode", (4, 1), 1, 203, 128, causal=True),
        required("smollm2", (6, 2), 13, 13, 64, batch=_BATCH, order=projected, causal=True),
        required("gpt2", (2, 2), 21, 21, 64, order=projected, packed=qkv, causal=True),
        required("encoder", (2, 2), Tokens("queries", 37), 77, 40),
        required("prefill", (2, 1), 133, 133, causal=True),
        required("chunk", (2, 1), 35, 150, causal=True),
        required("decode", (3, 3), 1, 517, batch=_BATCH, return_lse=True),
        required("more_queries", (2, 1), 75, 9, return_lse=True, causal=True),
        required("tail", (3, 1), 17, 67, 19, 5, causal=True),
        required("latent", (2, 2), 5, 9, 192, 128, causal=True),
        required("window", (2, 1), 70, 150, window=67, causal=True),
        required("gemma", (2, 1), 9, 9, 256, spread=20.0, softcap=50.0, window=4, causal=True),
        required("fp32_result", (2, 1), 9, 70, out_dtype=_FP32, dtypes=HALVES, causal=True),
        required("boolean", (4, 2), 9, 70, batch=_BATCH, attn_mask=boolean),
        # On the left, on the right, in the middle, and all over.
        _padded("padded", 9, 131, *gaps, required=True),
        _padded("padded_prefill", 70, 70, range(5), range(65, 70), required=True, causal=True),
        _padded("padded_decode", 1, 131, *gaps, required=True, causal=True),
        _padded("padded_window", 45, 131, *gaps[:3], **EVERY_OPTION),
        sample("window_decode", (2, 1), 1, 200, window=70, causal=True),
        sample("window_of_one", (2, 1), 9, 70, window=1, causal=True),
        sample("long_window", (2, 1), 9, 9, window=4096, causal=True),
        sample("every_option", (4, 2), 9, 70, attn_mask=Input((9, 70)), **EVERY_OPTION),
        sample("other_scale", (2, 1), 9, 9, scale=-0.11, causal=True),
        sample("narrowed", (2, 1), 9, 70, out_dtype=_BF16, dtypes=(_FP32, HALVES[0])),
        sample("hidden_queries", (2, 1), 9, 70, attn_mask=by_query, return_lse=True),
        sample("hidden_keys", (2, 1), 9, 70, attn_mask=by_key, causal=True),
        sample("lowest_mask", (2, 1), 9, 70, attn_mask=lowest),
        # Scores are as large as a trained model's, so that rounding one to 16 bits shows.
        sample("sharp", (2, 1), 35, 70, spread=6.0, causal=True),
        # Blocks differ in their largest score by more than exp can span.
        sample("loud", (2, 1), 9, 200, spread=100.0, return_lse=True),
        sample("no_keys", (2, 1), 3, 0, return_lse=True),
        sample("many_queries", (1, 1), Tokens("queries", 600), 5, 8),
    ]


def _invalid_attention() -> list[Invalid]:
    keys = Input((2, 2, 5, 8))
    refused = refuser(kitchen.attention, q=Input((2, 4, 3, 8)), k=keys, v=keys)

    def mask(*shape: int, dtype: torch.dtype = torch.bool) -> Input:
        return Input(shape, dtype, below=2)

    padding = "`key_padding_mask`"
    return [
        *invalid_options(refused),
        refused("batch", ValueError, "but must be [2, ...] like `q`", k=Input((1, 2, 5, 8))),
        refused("heads", ValueError, "`k` has 3 heads, but", k=Input((2, 3, 5, 8))),
        refused("head_size", ValueError, "`k` has the head size 4", k=Input((2, 2, 5, 4))),
        refused("k_dtype", TypeError, "`k` is bf16, but must be", k=Input(keys.shape, _BF16)),
        refused("v_shape", ValueError, "`v` has shape [2, 2, 4, 8]", v=Input((2, 2, 4, 8))),
        refused("padding_shape", ValueError, f"{padding} has shape [5]", key_padding_mask=mask(5)),
        refused("padding_dtype", TypeError, f"{padding} is fp32", key_padding_mask=Input((2, 5))),
        refused("mask_shape", ValueError, "`attn_mask` has shape [5, 3]", attn_mask=mask(5, 3)),
        refused("mask_dtype", TypeError, "is int64, but", attn_mask=mask(5, dtype=torch.int64)),
    ]


attention = _samples(_attention_samples(), _invalid_attention(), lambda call: call["k"].shape[2])


# attention_varlen


def offsets_of(*lengths: int, dtype: torch.dtype = torch.int32) -> Input:
    return Input((len(lengths) + 1,), dtype, values=[0, *itertools.accumulate(lengths)])


def _varlen(
    name: str,
    heads: tuple[int, int],
    queries: Sequence[int],
    keys: Sequence[int] | None = None,
    width: _Size = 16,
    value_width: _Size | None = None,
    *,
    index_dtype: torch.dtype = torch.int32,
    **given: Any,
) -> Sample:
    options, flags = parted(given)
    keys = queries if keys is None else keys
    arguments = {
        "q": Input((sum(queries), heads[0], width)),
        "k": Input((sum(keys), heads[1], width)),
        "v": Input((sum(keys), heads[1], value_width or width)),
        "cu_q_lens": offsets_of(*queries, dtype=index_dtype),
        "cu_kv_lens": offsets_of(*keys, dtype=index_dtype),
        **options,
    }
    equivalents = attention_equivalents.OF_VARLEN
    return Sample(name, kitchen.attention_varlen, arguments, equivalents=equivalents, **flags)


def _varlen_samples() -> list[Sample]:
    sample, required = _varlen, functools.partial(_varlen, required=True)
    qkv = Packed(("q", "k", "v"), axis=1)
    small: dict[str, Any] = {"varied": True, "return_lse": True, "causal": True}
    return [
        required("small", (4, 2), (3, 0, 4, 2), (9, 0, 3, 2), _WIDTH, 8, **small),
        required("qwen3", (4, 1), (11, 6), None, 128, packed=qkv, causal=True),
        required("smollm2", (6, 2), (5, 1, 9), None, 64, index_dtype=torch.int64, causal=True),
        required("prefill", (2, 1), (63, 65, 1, 64), max_q_len=65, max_kv_len=100, causal=True),
        required("decode", (4, 2), (1, 1, 1), (130, 1, 67), causal=True),
        required("encoder", (2, 2), (7, 20), (77, 5), 19, 40),
        required("empty", (2, 1), (0, 3, 0, 4, 0), (0, 0, 5, 70, 2), return_lse=True),
        required("fp32_result", (2, 1), (4, 9), out_dtype=_FP32, dtypes=HALVES, causal=True),
        sample("every_option", (4, 2), (30, 1, 5), (100, 70, 5), **EVERY_OPTION),
        sample("many_sequences", (1, 1), [1 + index % 3 for index in range(40)], causal=True),
        sample("no_keys", (2, 1), (2, 1), (0, 0), return_lse=True),
    ]


def _invalid_varlen() -> list[Invalid]:
    keys, offsets = (
        Input((5, 2, 8)),
        {"cu_q_lens": offsets_of(1, 2), "cu_kv_lens": offsets_of(3, 2)},
    )
    refused = refuser(kitchen.attention_varlen, q=Input((3, 4, 8)), k=keys, v=keys, **offsets)
    wrong = functools.partial(refused, reads_data=True)
    return [
        *invalid_options(refused),
        refused("heads", ValueError, "`k` has 3 heads, but", k=Input((5, 3, 8))),
        refused("offsets_dtype", TypeError, "`cu_q_lens` is fp32, but", cu_q_lens=Input((3,))),
        refused("sequences", ValueError, "`cu_kv_lens` has shape [2]", cu_kv_lens=offsets_of(5)),
        refused("negative_bound", ValueError, "`max_q_len` is -1, but", max_q_len=-1),
        wrong("too_far", ValueError, "`cu_kv_lens` runs from 0 to 6", cu_kv_lens=offsets_of(3, 3)),
        wrong("falling", ValueError, "`cu_q_lens` falls from 4 to 3", cu_q_lens=offsets_of(4, -1)),
        wrong("small_bound", ValueError, "`max_kv_len` is 2, but must be at least 3", max_kv_len=2),
    ]


attention_varlen = _samples(
    _varlen_samples(),
    _invalid_varlen(),
    # The lengths are data, so this takes them to be equal.
    lambda call: call["k"].shape[0] / max(call["cu_kv_lens"].numel - 1, 1),
)


# prefix_shared_attention


def _shared(
    name: str,
    heads: tuple[int, int],
    queries: _Size,
    prefix: _Size,
    own: _Size | None,
    width: _Size = 16,
    value_width: _Size | None = None,
    *,
    batch: _Size = 1,
    **given: Any,
) -> Sample:
    options, flags = parted(given)
    responses, value_width = Tokens("responses", 3), value_width or width
    arguments = {
        "q": Input((batch, responses, heads[0], queries, width)),
        "k_prefix": Input((batch, heads[1], prefix, width)),
        "v_prefix": Input((batch, heads[1], prefix, value_width)),
    }
    if own is not None:
        arguments["k"] = Input((batch, responses, heads[1], own, width))
        arguments["v"] = Input((batch, responses, heads[1], own, value_width))
    function, equivalents = kitchen.prefix_shared_attention, attention_equivalents.OF_PREFIX
    return Sample(name, function, {**arguments, **options}, equivalents=equivalents, **flags)


def _shared_samples() -> list[Sample]:
    sample, required = _shared, functools.partial(_shared, required=True)
    small: dict[str, Any] = {"batch": _BATCH, "varied": True, "return_lse": True, "causal": True}
    return [
        required("small", (4, 2), 3, Channels("prefix", 11), 3, 16, 8, **small),
        required("qwen3", (4, 1), 5, 21, 5, 128, causal=True),
        required("smollm2", (6, 2), 4, 9, 4, 64, batch=_BATCH, causal=True),
        # A block of 64 keys holds the end of the prefix and the start of a response.
        required("prefill", (2, 1), 35, 100, 35, causal=True),
        required("decode", (4, 2), 1, 64, 67, causal=True),
        required("prefix_alone", (2, 2), Tokens("queries", 7), 77, None, 19, 40),
        required("fp32_result", (2, 1), 4, 9, 4, out_dtype=_FP32, dtypes=HALVES, causal=True),
        sample("causal_prefix", (2, 1), 9, 5, None, return_lse=True, causal=True),
        sample("into_the_prefix", (2, 1), 9, 70, 4, causal=True),
        sample("no_own_keys", (2, 1), 3, 9, 0),
        sample("every_option", (4, 2), 25, 70, 25, **EVERY_OPTION),
    ]


def _invalid_shared() -> list[Invalid]:
    prefix, own = Input((2, 2, 5, 8)), Input((2, 3, 2, 4, 8))
    tensors = {"q": Input((2, 3, 4, 4, 8)), "k_prefix": prefix, "v_prefix": prefix}
    refused = refuser(kitchen.prefix_shared_attention, **tensors, k=own, v=own)
    return [
        *invalid_options(refused),
        refused("heads", ValueError, "`k_prefix` has 3 heads", k_prefix=Input((2, 3, 5, 8))),
        refused("batch", ValueError, "must be [2, ...] like `q`", k_prefix=Input((1, 2, 5, 8))),
        refused("k_alone", ValueError, "`v` is None, but is needed with `k`", v=None),
        refused("responses", ValueError, "`k` has shape [2, 1, 2,", k=Input((2, 1, 2, 4, 8))),
        refused("v_dtype", TypeError, "`v` is bf16, but must be", v=Input(own.shape, _BF16)),
    ]


prefix_shared_attention = _samples(
    _shared_samples(),
    _invalid_shared(),
    lambda call: call["k_prefix"].shape[2] + (call["k"].shape[3] if call["k"] else 0),
    "v_prefix",
)
