"""The RMS norms."""

import torch

from torch_npu.operators.definition import operator, require, require_floats


def _normed_axes(x, gamma, ranks=range(2, 9)):
    require_floats(x, ranks=ranks)
    require(gamma.dtype in (x.dtype, torch.float32), "gamma in the input's dtype or float32")
    require(gamma.ndim and gamma.shape == x.shape[-gamma.ndim :], "gamma like the last axes")
    require(gamma.numel(), "gamma not empty")
    return tuple(range(-gamma.ndim, 0))


def _rstd(wide, axes, epsilon):
    return 1 / (wide.square().mean(axes, keepdim=True) + epsilon).sqrt()


@operator("(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x, gamma, epsilon=1e-6):
    wide = x.float().contiguous()
    rstd = _rstd(wide, _normed_axes(x, gamma), epsilon)
    return (wide * rstd * gamma.float()).to(x.dtype), rstd


@operator("(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    """Unlike npu_rms_norm, the vendor's kernel rounds before it multiplies by gamma."""
    require_floats(x1, x2, gamma, ranks=range(1, 9))
    require(x1.shape == x2.shape and x1.numel(), "x1 and x2 of one shape, and not empty")
    total = (x1 + x2).contiguous()
    rstd = _rstd(total.float(), _normed_axes(x1, gamma, range(1, 9)), epsilon)
    return (total.float() * rstd).to(x1.dtype) * gamma, rstd, total


@operator("(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
def npu_rms_norm_backward(dy, x, gamma, rstd):
    axes = _normed_axes(x, gamma)
    require_floats(dy, x)
    require(dy.shape == x.shape, "dy like the input")
    rows = x.shape[: -gamma.ndim]
    require(rstd.dtype == torch.float32, "rstd in float32")
    require(
        rstd.shape[: len(rows)] == rows and rstd.numel() == rows.numel(), "an rstd for each row"
    )
    rstd = rstd.reshape(*rows, *(1 for _ in axes))
    normed, upstream = x.float().contiguous() * rstd, dy.float().contiguous()
    scaled = upstream * gamma.float()
    dx = (scaled - normed * (scaled * normed).mean(axes, keepdim=True)) * rstd
    return dx.to(x.dtype), (upstream * normed).sum_to_size(gamma.shape)
