"""Products of fp16 or bf16 factors with an fp32 result, such as an LM head.

For all others, PyTorch's own operators reach the vendor's, so the `torch` backend serves them.
"""

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, dtypes, floats, max_rank, ops, same_dtype
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.routes import direct


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _times_matrix(rows: Tensor, matrix: Tensor) -> Tensor:
    product = vendor.WIDE_PRODUCT(_rows(rows), matrix, torch.float32)
    return product.view(*rows.shape[:-1], matrix.shape[1])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, parts: int
) -> Tensor:
    product = _times_matrix(x, weight.T)
    return product if bias is None else product.add_(bias)


def linear_weight_backward(grad: Tensor, x: Tensor, out_dtype: torch.dtype) -> Tensor:
    return _times_matrix(_rows(grad).T, _rows(x))


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> Tensor:
    product = _times_matrix(a, b)
    if alpha != 1:
        product.mul_(alpha)
    return product if c is None or beta == 0 else product.add_(c, alpha=beta)


def _wide_product(*factors: str) -> Predicate:
    def decline(call: Call) -> str | None:
        if call["out_dtype"] != torch.float32:
            return "out_dtype is not fp32, and mm.dtype only widens"
        return next((f"{name} is empty" for name in factors if not call[name].numel), None)

    halves = dtypes(*factors, among=(torch.float16, torch.bfloat16)) & same_dtype(*factors)
    wide = Predicate("an fp32 result; no empty factor", decline, factors)
    return wide & halves & floats() & vendor.has(vendor.WIDE_PRODUCT)


def kernels() -> list[Kernel]:
    return [
        direct(ops.linear, linear, _wide_product("x", "weight")),
        direct(ops.linear_weight_backward, linear_weight_backward, _wide_product("grad", "x")),
        direct(ops.gemm, gemm, _wide_product("a", "b") & max_rank("b", rank=2)),
    ]
