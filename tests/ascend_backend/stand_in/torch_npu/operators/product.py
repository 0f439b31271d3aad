"""The product that torch_npu has and the CPU lacks."""

import torch

from torch_npu.operators.definition import operator, require, require_floats


@operator(None, name="aten::mm.dtype")
def mm(a, b, out_dtype):
    require_floats(a, b, ranks=[2])
    require(out_dtype in (a.dtype, torch.float32), "a result in the inputs' dtype or float32")
    return (a.float() @ b.float()).to(out_dtype)
