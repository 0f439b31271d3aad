"""GELU and SwiGLU. Each computes in float32 and rounds once."""

import math

import torch

from torch_npu.operators.definition import operator, require, require_floats

_TANH_FACTOR = 2 * math.sqrt(2 / math.pi)


def _halves(x, dim, ranks=range(1, 9)):
    require_floats(x, ranks=ranks)
    require(x.shape[dim] % 2 == 0, "an even size on the axis that is split")
    return x.float().chunk(2, dim)


@operator("(Tensor input, int dim=-1) -> Tensor")
def npu_swiglu(x, dim=-1):
    a, b = _halves(x, dim)
    return (a / (1 + torch.exp(-a)) * b).to(x.dtype)


@operator(
    "(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.,"
    " float bias=1., bool interleaved=True) -> Tensor"
)
def npu_clipped_swiglu(
    x, *, group_index=None, dim=-1, alpha=1.702, limit=7.0, bias=1.0, interleaved=True
):
    if group_index is not None or (interleaved and dim != -1):
        raise NotImplementedError("the stand-in has no groups, and interleaves only the last axis")
    a, b = _halves(x, dim, range(2, 9))
    require(x.is_contiguous(), "a contiguous input")
    if interleaved:
        a, b = x[..., ::2].float(), x[..., 1::2].float()
    a, b = a.clamp(max=limit), b.clamp(-limit, limit)
    return (a / (1 + torch.exp(-alpha * a)) * (b + bias)).to(x.dtype)


@operator("(Tensor grad_output, Tensor input, int dim=-1) -> Tensor")
def npu_swiglu_backward(grad, x, dim=-1):
    a, b = _halves(x, dim)
    require_floats(grad, x)
    require(grad.shape == a.shape and x.numel(), "a gradient like one half, and not empty")
    require(x.shape[-1] * x.element_size() % 64 == 0, "rows of a multiple of 64 bytes")
    sigmoid = torch.sigmoid(a)
    slope = sigmoid + sigmoid * (1 - sigmoid) * a
    return torch.cat((slope * grad.float() * b, sigmoid * a * grad.float()), dim).to(x.dtype)


def _distribution(x, approximate):
    """Return the factor of x in GELU, and its derivative."""
    require(approximate in ("none", "tanh"), "none or tanh")
    if approximate == "none":
        return torch.erfc(-x / math.sqrt(2)) / 2, torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    sigmoid = torch.sigmoid(_TANH_FACTOR * (x + 0.044715 * x**3))
    return sigmoid, sigmoid * (1 - sigmoid) * _TANH_FACTOR * (1 + 3 * 0.044715 * x * x)


@operator('(Tensor input, *, str approximate="none") -> Tensor')
def npu_gelu(x, *, approximate="none"):
    require_floats(x)
    return (x.float() * _distribution(x.float(), approximate)[0]).to(x.dtype)


@operator('(Tensor grad_output, Tensor input, *, str approximate="none") -> Tensor')
def npu_gelu_backward(grad, x, *, approximate="none"):
    require_floats(grad, x)
    factor, density = _distribution(x.float(), approximate)
    return (grad.float() * (factor + x.float() * density)).to(x.dtype)


@operator(None, name="aten::gelu")
def gelu(x, *, approximate="none"):
    """The vendor documents that PyTorch's own operator takes tanh, whatever it is asked for."""
    return torch.nn.functional.gelu(x, approximate="tanh")
