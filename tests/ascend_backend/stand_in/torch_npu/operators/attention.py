"""npu_fusion_attention and its gradient, in the layouts BNSD and BSND.

A hidden score becomes the lowest float32, so a row that is all hidden gets the mean of the values.
The weights and the gradient of the scores are rounded to the inputs' dtype for the cube unit.
"""

import functools

import torch

from torch_npu.operators.definition import operator, require, require_floats

_ALL = 2147483647
_MEGA = 1 << 20
_DEFAULTS = {
    "pse": None,
    "padding_mask": None,
    "keep_prob": 1.0,
    "inner_precise": 0,
    "prefix": None,
    "actual_seq_qlen": None,
    "actual_seq_kvlen": None,
    "softmax_layout": "",
    "sink": None,
}


@functools.cache
def _triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def require_triangle(mask):
    require(mask.shape == (2048, 2048), "the compressed mask is 2048 by 2048")
    same = torch.equal(mask.contiguous().view(torch.int64), _triangle().view(torch.int64))
    require(same, "the compressed mask hides all above the diagonal")


def _to_bnsd(layout, *tensors):
    """It is its own inverse."""
    if layout not in ("BNSD", "BSND"):
        raise NotImplementedError(f"the stand-in has no layout {layout}")
    return [tensor.transpose(1, 2) if layout == "BSND" else tensor for tensor in tensors]


def _check(q, k, v, head_num, others):
    for name, value in others.items():
        if name not in _DEFAULTS or value != _DEFAULTS[name]:
            raise NotImplementedError(f"the stand-in has no `{name}`")
    require_floats(q, k, v, ranks=[4])
    require(k.shape[:3] == v.shape[:3], "key and value of one shape but for D")
    require(q.shape[0] == k.shape[0] and 1 <= q.shape[0] <= 2 * _MEGA, "one B, from 1 to 2M")
    require(head_num == q.shape[1] and 1 <= head_num <= 256, "head_num is Nq, from 1 to 256")
    require(k.shape[1] and head_num % k.shape[1] == 0, "Nq a multiple of Nkv")
    require(all(1 <= tensor.shape[2] <= _MEGA for tensor in (q, k)), "S from 1 to 1M")
    require(768 >= q.shape[3] == k.shape[3] >= v.shape[3] >= 1, "768 >= Dq = Dk >= Dv >= 1")


def _hidden(shape, mask, sparse_mode, before, after):
    """Mark the pairs of a query and a key that take no part."""
    batch, heads, queries, keys = shape
    if mask is None:  # Then the mode is ignored.
        return torch.zeros(queries, keys, dtype=torch.bool)
    require(mask.dtype in (torch.bool, torch.uint8), "atten_mask in bool or uint8")
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    if sparse_mode in (0, 1):
        leading = [(), (1, 1), (batch, 1), (batch, heads)]
        shapes = [(*axes, queries, keys) for axes in leading]
        require(mask.shape in shapes, "atten_mask as SS, 11SS, B1SS or BNSS")
        skipped = (ahead < -before) | (ahead > after)
        require(sparse_mode or (mask.bool() | ~skipped).all(), "a mask that agrees with the band")
        return mask.bool()
    if sparse_mode not in (2, 3, 4):
        raise NotImplementedError(f"the stand-in has no sparse_mode {sparse_mode}")
    require_triangle(mask)
    if sparse_mode == 2:
        return ahead > 0
    ahead -= keys - queries
    if sparse_mode == 3:
        return ahead > 0
    require(before + after >= 0, "a band that is not empty")
    return (ahead < -before) | (ahead > after)


def _for_each_head(tensor, heads):
    return tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1)


def _scores(q, k, scale, *masking):
    scores = q.float() @ _for_each_head(k, q.shape[1]).mT * scale
    return scores.masked_fill(_hidden(scores.shape, *masking), torch.finfo(torch.float32).min)


_FORWARD = (
    "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None,"
    " Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0,"
    " int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    ' int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="",'
    " Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0)"
    " -> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
_NAMES = [argument.name for argument in torch._C.parse_schema("f" + _FORWARD).arguments]


@operator(_FORWARD)
def npu_fusion_attention(*arguments):
    """The dispatcher passes everything by position, and leaves out the defaults at the end."""
    return _forward(**dict(zip(_NAMES, arguments, strict=False)))


def _forward(
    query,
    key,
    value,
    head_num,
    input_layout,
    atten_mask=None,
    scale=1.0,
    pre_tockens=_ALL,
    next_tockens=_ALL,
    sparse_mode=0,
    **others,
):
    q, k, v = _to_bnsd(input_layout, query, key, value)
    _check(q, k, v, head_num, others)
    scores = _scores(q, k, scale, atten_mask, sparse_mode, pre_tockens, next_tockens)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    out = weights.to(q.dtype).float() @ _for_each_head(v, head_num) / total
    (out,) = _to_bnsd(input_layout, out.to(q.dtype))
    statistics = [statistic.repeat(1, 1, 1, 8) for statistic in (peak, total)]
    return out, *statistics, q.new_empty(0), 0, 0, scores.numel()


@operator(
    "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *,"
    " Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    " Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None, float scale_value=1., float keep_prob=1.,"
    " int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int seed=0,"
    " int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None)'
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    head_num,
    input_layout,
    *,
    softmax_max,
    softmax_sum,
    attention_in,
    atten_mask=None,
    scale_value=1.0,
    pre_tockens=_ALL,
    next_tockens=_ALL,
    sparse_mode=0,
    **others,
):
    q, k, v, dy, out = _to_bnsd(input_layout, query, key, value, dy, attention_in)
    _check(q, k, v, head_num, others)
    require_floats(q, dy, out)
    require(dy.shape == out.shape == (*q.shape[:3], v.shape[3]), "dy like the result")
    for statistic in (softmax_max, softmax_sum):
        require(statistic.dtype == torch.float32, "statistics in float32")
        require(statistic.shape == (*q.shape[:3], 8), "statistics as [B, N, S, 8]")
    scores = _scores(q, k, scale_value, atten_mask, sparse_mode, pre_tockens, next_tockens)
    # Each of the eight copies serves an eighth of the keys.
    lane = torch.arange(k.shape[2]) % 8
    weights = (scores - softmax_max[..., lane]).exp() / softmax_sum[..., lane]
    delta = (dy.float() * out.float()).sum(-1, keepdim=True)
    of_scores = weights * (dy.float() @ _for_each_head(v, head_num).mT - delta)
    weights, of_scores = (tensor.to(q.dtype).float() for tensor in (weights, of_scores))

    def for_each_key_head(gradient):
        return gradient.unflatten(1, (k.shape[1], -1)).sum(2)

    gradients = (
        of_scores @ _for_each_head(k, head_num) * scale_value,
        for_each_key_head(of_scores.mT @ q.float()) * scale_value,
        for_each_key_head(weights.mT @ dy.float()),
    )
    narrow = _to_bnsd(input_layout, *(gradient.to(q.dtype) for gradient in gradients))
    return *narrow, q.new_empty(0), q.new_empty(0)
