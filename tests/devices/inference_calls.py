"""Seeded calls of the quantizers and of the serving ops, in the form of those in `calls`."""

import torch

import kitchen
from kitchen import quant

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _with(function, **options):
    """These ops have no backward pass."""
    return lambda *tensors: function(*map(torch.detach, tensors), **options)


def codes(make, dtype, *shape):
    """Return any bytes, in one of the maker's layouts."""
    floats = make(*shape)
    stored = make.below(256, floats.untyped_storage().nbytes()).to(torch.uint8).view(dtype)
    return stored.as_strided(shape, floats.stride(), floats.storage_offset())


def spoiled(make, *shape):
    """Return floats whose first rows hold zeros, subnormals, a NaN and an infinity."""
    x = make(*shape)
    rows = x[(0,) * (x.ndim - 2)]
    rows[0], rows[2, -1], rows[3, 0] = -0.0, torch.nan, -torch.inf
    rows[1] *= torch.finfo(x.dtype).smallest_normal / 4
    return x


def integers(make):
    def with_experts(x, smooth, counts):
        return quant.dynamic_quant(x, smooth, token_counts=counts)

    seeded = {"stochastic_rounding": make.choose([7, 2**32 - 1])}
    for width in (make.size(1, 32), make.size(33, 1024), make.size(1025, 9000)):
        yield _with(quant.dynamic_quant), spoiled(make, 2, 5, width), make(width)
        yield _with(quant.quantize_int8_rowwise, **seeded), make(2, 3, width)
        yield _with(quant.quantize_int8_tensorwise), make(2, 3, width)
    width, counts = make.size(1, 90), make.below(3, 70)
    rows = make(int(counts.sum()), width)
    yield _with(with_experts), rows, make(70, width, dtype=torch.float32), counts
    yield _with(quant.quantize_int8_tensorwise, scale=0.01, **seeded), spoiled(make, 2, 5, width)
    yield _with(quant.quantize_int8_tensorwise), make(2, 5, width), make(1, 1)
    for shape in ((2, 5, 1), (width,), (1,)):
        yield (
            _with(quant.dequantize_int8_simple),
            codes(make, torch.int8, 2, 5, width),
            make(*shape),
        )


def small_floats(make):
    shape, back = (2, 5, make.size(1, 90)), {"output_type": make.dtype}
    for dtype in FP8:
        to = {"output_type": dtype}
        yield _with(quant.quantize_per_tensor_fp8, **to), spoiled(make, *shape), make(1) / 99
        noise = codes(make, torch.uint8, *shape)
        yield _with(quant.stochastic_rounding_fp8, **to), spoiled(make, *shape), noise
        yield _with(quant.dequantize_per_tensor_fp8, **back), codes(make, dtype, *shape), make(1)

    rows, width = make.choose([(5, make.size(1030, 2100)), (130, make.size(1, 150))])
    order = {"hi_first": make.choose([False, True])}
    nvfp4 = _with(quant.quantize_nvfp4, pad_16x=True, **order)
    yield nvfp4, spoiled(make, rows, width), make(1) / 99
    yield _with(quant.quantize_mxfp8, pad_32x=True), spoiled(make, rows, width)
    scales = codes(make, torch.uint8, -(-rows // 128) * 128, 8)
    nvfp4 = _with(quant.dequantize_nvfp4, **back, **order)
    yield nvfp4, codes(make, torch.uint8, rows, 5 * 8), make(1), scales
    yield _with(quant.dequantize_mxfp8, **back), codes(make, FP8[0], rows, 5 * 32), scales


def rotations(make, rows, width, group):
    options = {"convrot_groupsize": group, "stochastic_rounding": make.choose([0, 5])}
    weight = spoiled(make, rows, width) if rows > 4 else make(rows, width)
    yield _with(quant.quantize_convrot_w4a4_weight, **options), weight
    options = {"convrot_groupsize": group, "output_dtype": make.dtype}
    stored = codes(make, torch.int8, rows, width // 2), make(*make.choose([(rows,), (1, 1)]))
    yield _with(quant.dequantize_convrot_w4a4_weight, **options), *stored


def convrot(make):
    for group in (make.choose([4, 16, 64]), 256, make.choose([1024, 4096])):
        yield from rotations(make, 5, max(group, 64) * make.choose([1, 3]), group)


def shuffled(make, count):
    return torch.randperm(count, generator=make.generator)


def serving(make):
    depth, value_depth, page = make.size(1, 70), make.size(1, 140), make.choose([1, 16, 100])
    heads, width = 2 * make.choose([1, 3, 5]), -(-200 // page)
    caches = make(3 * width, page, 2, depth), make(3 * width, page, 2, value_depth)
    slots = shuffled(make, 3 * width * page)[:9].masked_fill(make.below(3, 9) == 0, -1)
    yield (
        _with(kitchen.store_kv_),
        spoiled(make, 9, 4, depth)[:, 2:],
        make(9, 2, value_depth),
        *caches,
        slots,
    )

    options = make.choose([{}, {"causal": True}, {"causal": True, "window": 70, "softcap": 2.0}])
    options["return_lse"] = True

    def packed(*tensors):
        return kitchen.paged_attention(*tensors[:-1], cu_q_lens=tensors[-1], **options)

    table, lengths = shuffled(make, 3 * width).view(3, width), make.below(201, 3)
    yield _with(kitchen.paged_attention, **options), make(3, heads, depth), *caches, table, lengths
    starts = torch.tensor([0, 0, 1, make.choose([3, 35])])
    yield _with(packed), make(int(starts[-1]), heads, depth), *caches, table.int(), lengths, starts
    q = make(2, heads, make.choose([1, 2, 33]), depth)
    k, v = make(2, 2, 200, depth), make(2, 2, 200, value_depth)
    yield _with(kitchen.decode_attention, **options), q, k, v, lengths[:2].int()

    def masked(q, k, v, mask):
        return kitchen.int8_attention(q, k, v, attn_mask=mask)

    keys, depth = make.choose(range(1, 140)), make.size(1, 140)
    q, k, v = make(1, 4, 9, depth), make(1, 2, keys, depth).add_(3), v[:1, :, :keys]
    yield _with(kitchen.int8_attention, scale=0.3), q, k, v
    hidden = make.below(9, *make.choose([(4, 9, keys), (keys,), (4, 1, keys)])) > 0
    mask = make.choose([~hidden, make(*hidden.shape).masked_fill(hidden, -torch.inf)])
    yield _with(masked), q, k, v, mask


FAMILIES = [integers, small_floats, convrot, serving]
