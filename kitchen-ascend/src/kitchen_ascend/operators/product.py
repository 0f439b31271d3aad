"""Products of fp16 or bf16 factors that must leave the cube unit in fp32, such as an LM head.

In one dtype, PyTorch's own product is the vendor's, and the `torch` backend calls it.
"""

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, floats, ops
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
    if bias is not None:
        product.add_(bias)
    return product.to(out_dtype or x.dtype)


def linear_weight_backward(grad: Tensor, x: Tensor, out_dtype: torch.dtype) -> Tensor:
    return _times_matrix(_rows(grad).T, _rows(x)).to(out_dtype)


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> Tensor:
    product = _times_matrix(a, b)
    if alpha != 1:
        product.mul_(alpha)
    if c is not None and beta != 0:
        product.add_(c, alpha=beta)
    return product.to(out_dtype or a.dtype)


def _mixed_product(left: str, right: str) -> Predicate:
    def decline(call: Call) -> str | None:
        if len({meta.dtype for meta in (*call.tensors, *call.outputs) if meta}) == 1:
            return (
                "all is in one dtype, and for that the `torch` backend calls the vendor's product"
            )
        if call[left].dtype != call[right].dtype or call[left].dtype == torch.float32:
            return "mm.dtype takes two fp16 or two bf16 factors"
        return next((f"{name} is empty" for name in (left, right) if not call[name].numel), None)

    description = "two fp16 or two bf16 factors, with a result or an addend in another dtype"
    return (
        floats() & Predicate(description, decline, (left, right)) & vendor.has(vendor.WIDE_PRODUCT)
    )


def _decline_batch(call: Call) -> str | None:
    return None if call["b"].ndim == 2 else "mm.dtype takes one matrix b, not a batch of them"


def kernels() -> list[Kernel]:
    return [
        direct(ops.linear, linear, _mixed_product("x", "weight")),
        direct(ops.linear_weight_backward, linear_weight_backward, _mixed_product("grad", "x")),
        direct(ops.gemm, gemm, _mixed_product("a", "b") & Predicate("b: a matrix", _decline_batch)),
    ]
