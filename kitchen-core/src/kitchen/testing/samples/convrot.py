"""Samples of ConvRot's 4-bit weights. The order of the rotation is defined, so codes are exact."""

from __future__ import annotations

from typing import Any

import torch

from kitchen import quant
from kitchen.testing.accuracy import Accuracy
from kitchen.testing.sample import Channels, Input, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.int8 import BF16, FP32, INTEGERS, codes, scales
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

_ROWS, _WIDTH = Tokens("rows", 3), Channels("width", 128, multiple=64)


def _weight(name: str, weight: Input, group: int, seed: int = 0, **flags: Any) -> Sample:
    arguments = {"weight": weight, "convrot_groupsize": group, "stochastic_rounding": seed}
    return Sample(name, quant.quantize_convrot_w4a4_weight, arguments, **flags)


_refused = refuser(quant.quantize_convrot_w4a4_weight, weight=Input((3, 256)))

quantize = Samples(
    [
        _weight("small", Input((_ROWS, _WIDTH)), 64, required=True, varied=True),
        _weight("flux", Input((_ROWS, 3072), spread=0.02), 256, required=True),
        *(_weight(f"group{g}", Input((_ROWS, 1024)), g, dtypes=(BF16,)) for g in (4, 16, 1024)),
        _weight("zeros", Input((1, 64), values=[0] * 64), 64),
        _weight("seeded", Input((3, 192)), 16, seed=11),
    ],
    Accuracy(0),
    invalid=[
        _refused("integers", TypeError, "`weight` is int32", weight=INTEGERS),
        _refused("axes", ValueError, "but must be [N, K]", weight=Input((256,))),
        _refused("group", ValueError, "must be a power of 4", convrot_groupsize=128),
        _refused("width", ValueError, "is 256, but must divide 64", weight=Input((3, 64))),
        _refused("tile", ValueError, "multiple of 64", weight=Input((3, 16)), convrot_groupsize=4),
        _refused("quant_group", ValueError, "`quant_group_size` is 32", quant_group_size=32),
    ],
    digests=digests_of(__name__),
    row_major=True,
)


def _stored(name: str, width: Any, group: int, dtype: torch.dtype, **flags: Any) -> Sample:
    tensors = {"qdata": codes(_ROWS, width // 2), "scales": scales(_ROWS, dtype=None)}
    arguments = {**tensors, "convrot_groupsize": group, "output_dtype": dtype}
    return Sample(name, quant.dequantize_convrot_w4a4_weight, arguments, **flags)


_refused = refuser(quant.dequantize_convrot_w4a4_weight, qdata=codes(3, 128), scales=scales(3))

dequantize = Samples(
    [
        _stored("small", _WIDTH, 64, FP32, required=True, varied=True, dtypes=(FP32,)),
        _stored("flux", 3072, 256, BF16, required=True),
        _stored("fp16_result", 192, 16, torch.float16, dtypes=(FP32,)),
        *(_stored(f"group{g}", 1024, g, FP32, dtypes=(FP32,)) for g in (4, 1024)),
    ],
    Accuracy(1),
    invalid=[
        _refused("floats", TypeError, "`qdata` is fp32, but must be int8", qdata=Input((3, 128))),
        _refused("scale_size", ValueError, "must have one element, or 3", scales=scales(4)),
        _refused("output_dtype", TypeError, "`output_dtype` is int8", output_dtype=torch.int8),
    ],
    digests=digests_of(__name__),
    row_major=True,
)
