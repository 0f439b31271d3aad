"""Samples of the sums that do not depend on the order of their addends."""

from __future__ import annotations

import math
from typing import Any

import torch

from kitchen.ops import binned
from kitchen.testing.accuracy import Accuracy
from kitchen.testing.sample import Axis, Channels, Input, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

_FP32 = (torch.float32,)
_SUMS = Tokens("sums", 70)


def _sums(count: int | Axis, least_bin: int = 3, bins: int = 4) -> dict[str, Any]:
    totals = Input((count,), torch.int64, below=2**31, mean=-(2**30))
    return {
        "highs": totals,
        "lows": totals,
        "bins": Input((count,), torch.int8, below=bins, mean=least_bin),
    }


def _add(name: str, addends: Input, least_bin: int = 2, **flags: Any) -> Sample:
    arguments = {"addends": addends, **_sums(addends.shape[1], least_bin)}
    return Sample(name, binned.binned_add_, arguments, dtypes=_FP32, required=True, **flags)


def _total(name: str, sums: dict[str, Any], out_dtype: torch.dtype, **flags: Any) -> Sample:
    arguments = {**sums, "out_dtype": out_dtype}
    return Sample(name, binned.binned_total, arguments, dtypes=_FP32, required=True, **flags)


_refused = refuser(binned.binned_add_, addends=Input((2, 5)), **_sums(5))

binned_add_ = Samples(
    [
        _add("small", Input((Channels("addends", 3), _SUMS), spread=2.0**9), varied=True),
        _add("one_addend", Input((1, 9001), spread=2.0**-18)),
        _add("subnormal", Input((4, 37), spread=2.0**-128), least_bin=0),
        _add("huge", Input((4, 37), spread=2.0**125, holes=(11, -math.inf)), least_bin=7),
    ],
    Accuracy(forward=0, floor=0.0),
    invalid=[
        _refused("width", ValueError, "`addends` has shape [2, 4], but", addends=Input((2, 4))),
        _refused("bins", TypeError, "`bins` is fp32, but must be int8", bins=Input((5,))),
        _refused("narrow", TypeError, "`addends` is bf16", addends=Input((2, 5), torch.bfloat16)),
    ],
    digests=digests_of(__name__),
)
binned_total = Samples(
    [
        _total("small", _sums(_SUMS), torch.float32, varied=True),
        _total("every_bin", _sums(9001, 0, 11), torch.bfloat16),
        _total("half", _sums(37, 3, 2), torch.float16),
    ],
    Accuracy(forward=0, floor=0.0),
    invalid=[
        refuser(binned.binned_total, **_sums(5))(
            "lows", ValueError, "`lows` has shape [4], but", lows=_sums(4)["lows"]
        )
    ],
    digests=digests_of(__name__),
)
