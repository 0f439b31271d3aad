"""`Int8Linear`: a linear layer for inference, with int8 weights and activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from kitchen.dispatch.meta import dtype_name
from kitchen.nn import int8_format
from kitchen.nn.linear import Linear
from kitchen.ops.checks import FLOATS, check_float_choice, result_dtype
from kitchen.ops.precision import is_autocasting, lowered
from kitchen.ops.quant.checks import check_int8_sum, check_rotation
from kitchen.ops.quant.convrot import rotated
from kitchen.ops.quant.int8 import dynamic_quant
from kitchen.ops.quant.int8_product import int8_linear_op

_GROUPS = (256, 64, 16, 4)
# A weight is rotated in pieces of this size, so that no fp32 copy of it is ever whole.
_PIECE_ELEMENTS = 1 << 18

_product = int8_linear_op.call


def widest_group(in_features: int) -> int | None:
    return next((group for group in _GROUPS if in_features % group == 0), None)


class Int8Linear(torch.nn.Module):
    """A linear layer on `kitchen.quant.int8_linear`, with no backward pass.

    Make one with `from_float`, or load a state dict into a new one, whose weights are zero. Only
    the bias follows `.to(dtype)`: the scales stay fp32.

    Args:
        dtype: That of the bias.
        convrot: The weight is stored rotated, and each input is rotated to match. That spreads
            the outliers of an input, which would otherwise set its scale.
        convrot_groupsize: How many features rotate together. It defaults to the largest power of
            4, up to 256, that divides `in_features`.
        out_dtype: It defaults to the input's dtype, or to autocast's.
    """

    weight: Tensor
    weight_scale: Tensor
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        convrot: bool = False,
        convrot_groupsize: int | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        result_dtype(out_dtype, torch.float32)
        check_float_choice("dtype", dtype or torch.float32)
        check_int8_sum("in_features", in_features)
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.convrot_groupsize = _group(in_features, convrot, convrot_groupsize)
        self.out_dtype = out_dtype
        codes = torch.zeros(out_features, in_features, dtype=torch.int8, device=device)
        self.register_buffer("weight", codes)
        self.register_buffer("weight_scale", codes.new_ones(out_features, 1, dtype=torch.float32))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(zeros, False) if bias else None)

    @classmethod
    def from_float(
        cls, linear: torch.nn.Linear, *, convrot: bool = False, convrot_groupsize: int | None = None
    ) -> Self:
        """Return a layer with the weight of `linear`, quantized with a scale for each row."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"`linear` must be a torch.nn.Linear, but is {type(linear).__name__}")
        if type(linear).forward not in (torch.nn.Linear.forward, Linear.forward):
            raise TypeError(
                f"`linear` is a {type(linear).__name__}, whose own `forward` would be lost: give"
                " its model to `kitchen.patch`, which checks what it computes"
            )
        if linear.weight.dtype not in FLOATS:
            came = dtype_name(linear.weight.dtype)
            raise TypeError(f"`linear` has a weight of {came}, but needs fp32, fp16, bf16 or fp64")
        if torch.nn.parameter.is_lazy(linear.weight):
            raise ValueError("`linear` is lazy, and needs to be called once first")
        rotation: dict[str, Any] = {"convrot": convrot, "convrot_groupsize": convrot_groupsize}
        out_dtype = getattr(linear, "out_dtype", None)
        outputs, inputs = linear.weight.shape
        layer = cls(inputs, outputs, False, "meta", out_dtype=out_dtype, **rotation)
        layer.weight, layer.weight_scale = quantized(linear.weight, layer.convrot_groupsize)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        return project(self, input, self.out_dtype)

    def extra_repr(self) -> str:
        options = {name: vars(self)[name] for name in ("convrot_groupsize", "out_dtype")}
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        given = "".join(f", {name}={value}" for name, value in options.items() if value)
        return f"{sizes}, bias={self.bias is not None}{given}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "weight_scale") and isinstance(value, Tensor):
            needed = torch.int8 if name == "weight" else torch.float32
            if value.dtype != needed:
                came, must = dtype_name(value.dtype), dtype_name(needed)
                raise TypeError(f"`{name}` of an Int8Linear is {came}, but must be {must}")
            if isinstance(value, torch.nn.Parameter):  # It would stop being a buffer.
                value = value.detach()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        stored = {"weight": self.weight, "weight_scale": self.weight_scale}
        super()._apply(fn, recurse)
        for name, before in stored.items():
            if (after := getattr(self, name)).dtype != before.dtype:
                setattr(self, name, before.to(after.device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        stored = int8_format.description(self.convrot_groupsize)
        destination[prefix + int8_format.DESCRIPTION] = stored

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:
        shape, errors = (self.out_features, self.in_features), more[-1]
        if faults := list(int8_format.faults(state_dict, prefix, shape, self.convrot_groupsize)):
            errors += faults
            return
        # PyTorch has copied the dictionary, so that a module may change it.
        state_dict.pop(prefix + int8_format.DESCRIPTION, None)
        if isinstance(scale := state_dict.get(prefix + "weight_scale"), Tensor):
            column = scale.float().reshape(scale.numel(), 1).expand(self.out_features, 1)
            state_dict[prefix + "weight_scale"] = column.contiguous()
        super()._load_from_state_dict(state_dict, prefix, *more)


def _group(in_features: int, convrot: bool, group: int | None) -> int | None:
    if not isinstance(convrot, bool):
        raise TypeError(f"`convrot` must be a bool, but is {convrot!r}")
    if not convrot:
        if group is not None:
            raise ValueError(f"`convrot_groupsize` is {group}, but must be None without `convrot`")
        return None
    group = widest_group(in_features) if group is None else group
    if group is None:
        raise ValueError(f"`in_features` is {in_features}, but `convrot` needs a multiple of 4")
    check_rotation(group, "weight", in_features)
    return int(group)


def project(layer: Int8Linear, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    buffers, parameters = layer._buffers, layer._parameters  # Far quicker than attributes.
    if out_dtype is None and isinstance(x, Tensor):
        # Only the result is lowered, since the input is about to lose more than that.
        out_dtype = lowered(x.new_empty(0))[0].dtype if is_autocasting() else x.dtype
    return _product(
        x,
        buffers["weight"],
        buffers["weight_scale"],
        parameters["bias"] if "bias" in parameters else layer.bias,  # noqa: SIM401
        None,
        None,
        None,
        out_dtype or torch.float32,
        layer.convrot_groupsize,
        "none",
        0.0,
    )


def quantized(weight: Tensor, group: int | None) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of an `(N, K)` weight, the same ones on any device."""
    codes = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    scales = codes.new_empty(len(weight), 1, dtype=torch.float32)
    rows = max(1, _PIECE_ELEMENTS // max(1, weight.shape[1]))
    for start in range(0, 0 if weight.is_meta else len(weight), rows):
        piece = slice(start, start + rows)
        values = weight.detach()[piece].contiguous()
        values = rotated(values.float(), group) if group else values
        codes[piece], scales[piece] = dynamic_quant(values)
    return codes, scales
