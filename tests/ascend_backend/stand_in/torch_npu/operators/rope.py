"""npu_rotary_mul, with `jit_compile=False`."""

import torch

from torch_npu.operators.definition import operator, require, require_floats

# For each layout of the input, the shapes that its tables may have.
_TABLES = {
    "half": {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
    },
    "interleave": {"BNSD": ("11SD",), "BSND": ("1S1D",), "SBND": ("S11D",)},
}


def _readings(shape, table_shape, mode):
    """Yield the sizes by letter, for each layout in which the table has a documented shape."""
    for layout, tables in _TABLES[mode].items():
        sizes = dict(zip(layout, shape, strict=True)) | {"1": 1}
        if any(tuple(sizes[letter] for letter in table) == table_shape for table in tables):
            yield sizes | {"layout": layout}


def _has_room(sizes, item_size, cores=48):
    if sizes["layout"] != "BNSD":
        return True
    if sizes["D"] // 2 * item_size % 32 == 0:
        return sizes["B"] * sizes["N"] <= sizes["S"] * 8
    return sizes["B"] * sizes["N"] * 2 <= (sizes["S"] + cores - 1) // cores or sizes["D"] >= 80


@operator(
    '(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None) -> Tensor'
)
def npu_rotary_mul(x, r1, r2, rotary_mode="half", rotate=None):
    """The docs also ask for tables within [-1, 1], which the vendor's kernel does not rely on."""
    if rotate is not None:
        raise NotImplementedError("the stand-in has no `rotate`")
    require(rotary_mode in _TABLES, "half or interleave")
    for tensor in (x, r1, r2):
        require_floats(tensor, ranks=[4])
    require(x.shape[3] % 2 == 0 and x.shape[3] < 896, "D even and below 896")
    require(r1.shape == r2.shape, "r1 and r2 of one shape")
    readings = list(_readings(x.shape, r1.shape, rotary_mode))
    require(readings, f"no table {list(r1.shape)} for {list(x.shape)} in {rotary_mode} mode")
    wide = x.float()
    if rotary_mode == "half":
        readings = [s for s in readings if s["B"] < 1000 and s["N"] < 1000]
        require(readings, "B and N below 1000")
        require(any(_has_room(s, x.itemsize) for s in readings), "in BNSD, few heads for S")
        first, second = wide.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        require(any(s["B"] * s["N"] < 1000 for s in readings), "B * N below 1000")
        turned = torch.stack((-wide[..., 1::2], wide[..., ::2]), -1).flatten(-2)
    # torch_npu rounds the tables to the input's dtype, and does not say so.
    cos, sin = (table.to(x.dtype).float() for table in (r1, r2))
    return (cos * wide + sin * turned).to(x.dtype)
