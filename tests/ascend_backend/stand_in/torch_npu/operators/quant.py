"""The quantizers, and the product of their codes."""

import torch

from torch_npu.operators.definition import (
    HALVES,
    operator,
    refuse_unmodelled,
    require,
    require_dense,
    require_floats,
)

# A dtype arrives as PyTorch's number for it.
_INT32, _QINT8 = 3, 12
_RESULTS = {5: torch.float16, 15: torch.bfloat16}


def _to_int8(values):
    """The chip's cast rounds ties to even, saturates, and makes 0 of NaN."""
    return torch.nan_to_num(values, 0.0).round().clamp(-128, 127).to(torch.int8)


def _for_each_row(smooth, ends, rows):
    require(ends.dtype == torch.int32 and ends.ndim == 1, "group_index as a vector of int32")
    require(len(ends) <= 1024, "at most 1024 experts")
    require(smooth.ndim == 2 and len(smooth) == len(ends), "a row of smooth_scales for each")
    sizes = ends.diff(prepend=ends.new_zeros(1))
    # The real one does not look, and reads past the end of smooth_scales.
    require((sizes >= 0).all() and ends[-1] == rows, "a group_index that rises to the rows")
    return smooth.repeat_interleave(sizes, 0)


@operator(
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None,"
    ' str quant_mode="pertoken", float dst_type_max=0.) -> (Tensor, Tensor)'
)
def npu_dynamic_quant(x, *, smooth_scales=None, group_index=None, **others):
    """The vendor's kernels multiply by inverses, and give a row of zeros the scale 0."""
    refuse_unmodelled(others)
    require(x.dtype in HALVES, "float16 or bfloat16")
    require(x.ndim >= 2 and x.shape[-1], "at least 2 axes, and rows that are not empty")
    wide = x.float()
    if smooth_scales is not None:
        require(smooth_scales.dtype == x.dtype, "smooth_scales in the input's dtype")
        require(smooth_scales.shape[-1] == x.shape[-1], "smooth_scales as long as a row")
        if group_index is None:
            require(smooth_scales.ndim == 1, "smooth_scales as a vector")
        else:
            rows = x.shape[:-1].numel()
            smooth_scales = _for_each_row(smooth_scales, group_index, rows).view(x.shape)
        wide = wide * smooth_scales.float()
    require(group_index is None or smooth_scales is not None, "smooth_scales with group_index")
    peak = wide.abs().amax(-1)
    factor = torch.full_like(peak, 127) / peak
    return _to_int8(wide * factor[..., None]), peak * torch.tensor(1 / 127)


@operator(
    "(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True)"
    " -> Tensor"
)
def npu_quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    if zero_points is not None or dtype != _QINT8 or not div_mode:
        raise NotImplementedError("the stand-in only divides, to qint8")
    require_floats(x)
    is_bf16 = scales.dtype == x.dtype == torch.bfloat16
    require(scales.dtype == torch.float32 or is_bf16, "scales in float32, or all in bfloat16")
    require(scales.ndim == 1, "scales as a vector")
    if len(scales) == 1:
        return _to_int8(x.float() / scales.float()[0])
    require(len(scales) == x.shape[axis], "one scale, or one for each index of the axis")
    return _to_int8(x.float().movedim(axis, -1) / scales.float()).movedim(-1, axis)


def _is_transposed(matrix):
    return matrix.stride() == (1, len(matrix)) and matrix.numel() > 1


def _nibbles(words):
    """Return the eight signed codes of each int32, along the last axis."""
    return ((words[..., None] << torch.arange(28, -4, -4, dtype=torch.int32)) >> 28).flatten(-2)


def _factors(x1, x2):
    if (x1.ndim, x2.ndim) != (2, 2):
        raise NotImplementedError("the stand-in has no batches")
    require(x1.dtype == x2.dtype and x1.dtype in (torch.int8, torch.int32), "int8 or int4 factors")
    require(x1.numel() and x2.numel(), "factors that are not empty")
    stored = [matrix.T if _is_transposed(matrix) else matrix for matrix in (x1, x2)]
    require_dense(*stored)
    if x1.dtype == torch.int32:
        require(x1.is_contiguous(), "in int4, x1 not transposed")
        x1, x2 = _nibbles(x1), _nibbles(x2.T).T if _is_transposed(x2) else _nibbles(x2)
        require(x2.shape[1] % 8 == 0, "in int4, n a multiple of 8")
        stored = [_nibbles(matrix[:1]) for matrix in stored]
    require(all(matrix.shape[1] <= 65535 for matrix in stored), "last axes of at most 65535")
    require(x1.shape[1] == x2.shape[0], "one k")
    return x1.double(), x2.double()


@operator(
    "(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None,"
    " Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None,"
    " int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None,"
    " Tensor? y_scale=None) -> Tensor"
)
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None, **others):
    refuse_unmodelled(others)
    left, right = _factors(x1, x2)
    sums = (left @ right).int()
    require_dense(scale, pertoken_scale, bias)
    require(scale.shape in ((1,), sums.shape[1:]), "scale as (1,) or (n,)")
    if output_dtype == _INT32:
        require(x1.dtype == torch.int8, "no int32 from int4")
        require(scale.dtype in (torch.float32, torch.bfloat16), "scale in float32 or bfloat16")
        require(pertoken_scale is None and bias is None, "for int32, no float scales or bias")
        if (scale != 1).any():
            raise NotImplementedError("the docs do not say how an int32 result is scaled")
        return sums
    require(output_dtype in (None, 1, *_RESULTS), "a result in int8, int32, float16 or bfloat16")
    if pertoken_scale is None or output_dtype not in _RESULTS:
        raise NotImplementedError("the stand-in has no scales that are shortened to 19 bits")
    dtype = _RESULTS[output_dtype]
    require(scale.dtype in {torch.float32, dtype} - {torch.float16}, "scale in float32")
    require(pertoken_scale.dtype == torch.float32, "pertoken_scale in float32")
    require(pertoken_scale.shape == sums.shape[:1], "pertoken_scale as (m,)")
    wide = sums.float() * scale.float() * pertoken_scale[:, None]
    if bias is not None:
        require(bias.dtype in (torch.float32, dtype), "bias in float32 or the result's dtype")
        require(bias.shape == sums.shape[1:], "bias as (n,)")
        wide += bias.float()
    return wide.to(dtype)
