"""npu_fused_infer_attention_score, in the layouts BNSD, BSND and TND, with pages or without.

Where the docs of op-plugin and of CANN differ on a limit, the stricter holds. The exception is the
head size in TND, for which op-plugin's name 128 alone. Like the vendor's kernels, it reads no key
past a sequence's length. A row that sees no key gets 0, and an LSE of plus infinity.
"""

import itertools

import torch

from torch_npu.operators.attention import require_triangle
from torch_npu.operators.definition import (
    HALVES,
    operator,
    refuse_unmodelled,
    require,
    require_dense,
)

_ALL = 2147483647


def _queries(query, layout, ends):
    """Return the queries of each sequence, as `(N, S, D)`."""
    if layout == "TND":
        require(query.ndim == 3 and ends, "in TND, 3 axes and actual_seq_lengths")
        require(len(ends) <= 4096, "in TND, at most 4096 sequences")
        spans = list(itertools.pairwise([0, *ends]))
        require(all(a < b for a, b in spans) and ends[-1] == len(query), "sums that rise to T")
        return [query[start:end].transpose(0, 1) for start, end in spans]
    if layout not in ("BNSD", "BSND") or ends is not None:
        raise NotImplementedError(f"the stand-in has no layout {layout} with these lengths")
    require(query.ndim == 4 and 1 <= len(query) <= 65536, "4 axes, and B up to 65536")
    return list(query.transpose(1, 2) if layout == "BSND" else query)


def _from_rows(cache, layout, heads, lengths):
    """Return the keys or values of each sequence, as `(N, S, D)`."""
    if layout == "TND":
        raise NotImplementedError("the stand-in has TND only with pages")
    cache = cache.transpose(1, 2) if layout == "BSND" else cache
    require(cache.shape[:2] == (len(lengths), heads), "B and num_key_value_heads like the key's")
    require(all(0 <= length <= cache.shape[2] for length in lengths), "lengths from 0 to KV_S")
    return [row[:, :length] for row, length in zip(cache, lengths, strict=True)]


def _from_pages(cache, layout, heads, lengths, table, block_size):
    if cache.ndim == 3:
        require(cache.shape[2] <= 65535, "in BnBsH, H up to 65535")
        cache = cache.unflatten(2, (heads, -1))
    else:
        require(layout == "BNSD", "BnNBsD only with BNSD")
        cache = cache.transpose(1, 2)
    require(cache.shape[1:3] == (block_size, heads), "blocks of block_size, with all KV heads")
    require(table.dtype == torch.int32 and table.ndim == 2, "block_table as a matrix of int32")
    counts = [-(-length // block_size) for length in lengths]
    require(min(lengths) >= 0 and max(lengths) > 0, "lengths of at least 0, and not all 0")
    require(len(table) == len(counts) and table.shape[1] >= max(counts), "a table for all blocks")
    require(sum(counts) <= len(cache), "at least as many blocks as all sequences use together")
    found = []
    for row, count, length in zip(table, counts, lengths, strict=True):
        # The real one does not look, and reads outside the cache.
        require(all(0 <= block < len(cache) for block in row[:count].tolist()), "valid block ids")
        found.append(cache[row[:count]].flatten(0, 1)[:length].transpose(0, 1))
    return found


def _check_packed(query, kv_heads, sparse_mode, mask, block_size):
    width = query.shape[2]
    require(width <= 256 and width != 192, "in TND with pages, D up to 256, and not 192")
    require(block_size == 128, "in TND, blocks of 128")
    require(sparse_mode in (3, 4) or (sparse_mode == 0 and mask is None), "in TND, no other mask")
    if query.dtype == torch.float16:
        require(query.shape[1] > kv_heads, "in TND with pages, float16 only for GQA")
        require(sparse_mode != 4, "in TND, no band in float16")


def _band(mask, sparse_mode, before, after):
    """Return how far a query sees back and ahead. With a single query the mode is ignored."""
    if sparse_mode == 0 and mask is None:
        return _ALL, _ALL
    if sparse_mode not in (3, 4):
        raise NotImplementedError("the stand-in has masks only for several queries, in mode 3 or 4")
    require(mask is not None, "a mask with this sparse_mode")
    require_triangle(mask)
    require(before <= _ALL and before + after >= 0, "a band that is not empty, and fits int32")
    return (_ALL, 0) if sparse_mode == 3 else (before, after)


def _attend(q, k, v, scale, band):
    k, v = (tensor.float().repeat_interleave(len(q) // len(tensor), 0) for tensor in (k, v))
    ahead = torch.arange(-k.shape[1], 0) - torch.arange(-q.shape[1], 0)[:, None]
    hidden = (ahead < -band[0]) | (ahead > band[1])
    scores = (q.float() @ k.mT * scale).masked_fill(hidden, torch.finfo(torch.float32).min)
    peak = scores.amax(-1, keepdim=True) if k.shape[1] else scores.sum(-1, keepdim=True)
    weights = (scores - peak).exp()
    total, blind = weights.sum(-1, keepdim=True), hidden.all(-1, keepdim=True)
    out = weights.to(q.dtype).float() @ v / total
    return out.masked_fill(blind, 0).to(q.dtype), (peak + total.log()).masked_fill(blind, torch.inf)


@operator(
    "(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None,"
    " SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,"
    " Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None,"
    " Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None,"
    " Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None,"
    " Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None,"
    " Tensor? value_antiquant_offset=None, Tensor? block_table=None,"
    " Tensor? query_padding_size=None, Tensor? kv_padding_size=None,"
    " Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None,"
    " SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    " Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.,"
    ' int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",'
    " int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0,"
    " int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,"
    " bool softmax_lse_flag=False) -> (Tensor, Tensor)"
)
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    actual_seq_lengths_kv,
    atten_mask=None,
    actual_seq_lengths=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=_ALL,
    next_tokens=_ALL,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
    softmax_lse_flag=False,
    **others,
):
    refuse_unmodelled(others)
    require_dense(query, key, value, atten_mask, block_table)
    require(query.dtype in HALVES and query.dtype == key.dtype == value.dtype, "16 bits, all alike")
    require(key.shape == value.shape, "key and value of one shape")
    queries = _queries(query, input_layout, actual_seq_lengths)
    lengths, heads = actual_seq_lengths_kv, num_key_value_heads or num_heads
    require(len(lengths) == len(queries), "a length for each sequence")
    require(len(queries[0]) == num_heads <= 256, "num_heads is Q_N, up to 256")
    require(num_heads % heads == 0 and num_heads <= 64 * heads, "up to 64 heads for each KV head")
    require(query.shape[-1] % 16 == 0 and query.shape[-1] <= 512, "D a multiple of 16, up to 512")

    decoding = input_layout != "TND" and queries[0].shape[1] == 1
    if block_table is None:
        room = key.shape[input_layout.index("S")]
        keys, values = (_from_rows(cache, input_layout, heads, lengths) for cache in (key, value))
    else:
        unit, room = 16 if decoding else 128, block_table.shape[-1] * block_size
        require(block_size in range(unit, 513, unit), f"blocks of a multiple of {unit}, up to 512")
        pages = (input_layout, heads, lengths, block_table, block_size)
        keys, values = _from_pages(key, *pages), _from_pages(value, *pages)
    require(keys[0].shape[2] == query.shape[-1], "one D")
    require(room <= (262144 if decoding else 20971520), "KV_S up to 262144 in decoding, or 20M")
    if input_layout == "TND":
        _check_packed(query, heads, sparse_mode, atten_mask, block_size)
        fits = all(q.shape[1] <= length for q, length in zip(queries, lengths, strict=True))
        require(fits or sparse_mode != 3, "in TND and mode 3, no more queries than keys")
    band = _band(atten_mask, 0 if decoding else sparse_mode, pre_tokens, next_tokens)

    sequences = zip(queries, keys, values, strict=True)
    outs, lses = zip(*(_attend(*each, scale, band) for each in sequences), strict=True)
    if input_layout == "TND":
        out, lse = (torch.cat(parts, 1).transpose(0, 1) for parts in (outs, lses))
    else:
        out, lse = torch.stack(outs, 0), torch.stack(lses, 0)
        out = out.transpose(1, 2) if input_layout == "BSND" else out
    return out, lse if softmax_lse_flag else lse.new_empty(0)
