"""Calls with a bad index in their data, by what is wrong with it.

The core checks such data for CPU tensors, so `run` goes round it, straight to a kernel.
"""

import torch
from torch import tensor

from kitchen.backend import ops
from kitchen.dispatch.explain import describe_call

FAR = 2**40
TABLE, PACKED, GOOD = torch.ones(5, 8), torch.ones(5, 1, 8), tensor([0, 2, 5])


def varlen(queries, keys, longest=None):
    options = (longest, None, False, None, None, None, None, False)
    return ops.attention_varlen, PACKED, PACKED, PACKED, queries, keys, *options


def targets(bad):
    return tensor([0, -100, bad, 0, 0])


FAULTS = {
    "`ids` must name rows": [
        *((ops.embedding, tensor([0, bad]), TABLE, None) for bad in (5, -1, FAR)),
        *((ops.embedding_backward, TABLE[:2], tensor([bad, 0]), 5, None) for bad in (5, -1, FAR)),
    ],
    "`targets` must lie within": [
        *((ops.logp, TABLE, targets(bad), 1.0, -100, False, False) for bad in (8, -1, FAR)),
        (ops.logp_backward, TABLE[:, 0], None, TABLE, targets(8), None, TABLE[:, :2], 1.0, -100),
        (ops.linear_logp, TABLE, TABLE, targets(5), None, 1.0, -100, False, False),
    ],
    "must rise from 0": [
        call
        for bad in map(tensor, ([1, 2, 5], [0, 2, 4], [0, FAR, 5], [0, -FAR, 5], [0, 2, FAR]))
        for call in (varlen(bad, GOOD), varlen(GOOD, bad), (ops.varlen_positions, bad, None, 5))
    ],
    "no sequence may be longer": [varlen(GOOD, GOOD, 2)],
    "`total_seq_lens` must be": [
        (ops.varlen_positions, GOOD, tensor([2, 2]), 5),
        (ops.varlen_positions, GOOD.int(), tensor([2, FAR]), 5),
    ],
}

PAGES, BLOCKS, LENGTHS = torch.ones(4, 3, 1, 8), tensor([[0, 1], [2, 3]]), tensor([4, 6])
OPTIONS = (True, None, None, None, None, False)


def paged(table=BLOCKS, lengths=LENGTHS, starts=None, longest=None, heads=1):
    q = torch.ones(2 if starts is None else 5, heads, 8)
    return ops.paged_attention, q, PAGES, PAGES, table, lengths, starts, longest, *OPTIONS


def decode(lengths, queries=1):
    keys = torch.ones(2, 1, 6, 8)
    return ops.decode_attention, torch.ones(2, 1, queries, 8), keys, keys, lengths, *OPTIONS


def store(slots, step=1):
    new = torch.ones(2, 1, 8 * step)[..., ::step]
    return ops.store_kv_, new, new, PAGES.clone(), PAGES.clone(), slots


#: Those of the quantized and serving ops. Many heads or queries may take another kernel.
INFERENCE_FAULTS = {
    "`slots` must lie within": [
        store(tensor([0, bad]), step) for bad in (12, FAR, 2**63 - 1) for step in (1, 2)
    ],
    "`block_table` must name": [
        *(
            call
            for table in (tensor([[0, 1], [2, bad]]) for bad in (4, -1, FAR))
            for call in (paged(table), paged(table, starts=GOOD, heads=40))
        ),
        paged(tensor([[0] * 2100, [0] * 2099 + [4]]).int(), tensor([0, 6298])),
    ],
    "`kv_lengths` must be": [
        call
        for lengths in (tensor([4, bad]) for bad in (7, -1, FAR, 2**63 - 1, -(2**63)))
        for call in (paged(lengths=lengths), decode(lengths), decode(lengths, 40))
    ],
    "must rise from 0": [
        paged(starts=tensor(bad)) for bad in ([1, 2, 5], [0, 2, 4], [0, 6, 5], [0, -FAR, 5])
    ],
    "no sequence may be longer": [paged(starts=GOOD, longest=2)],
    "`token_counts` must add up": [
        (ops.dynamic_quant, TABLE, TABLE[:3], tensor(bad), 0)
        for bad in ([1, 2, 1], [1, 2, 3], [3, -1, 3], [2**63 - 1, 2**63 - 1, 7])
    ],
}


def run(kernels, op, *arguments):
    call = describe_call(op, *arguments)
    results = [meta and torch.empty(meta.shape, dtype=meta.dtype) for meta in call.outputs]
    (kernel,) = [kernel for kernel in kernels if kernel.op is op]
    kernel.prepare(call)(*arguments[: len(call.tensors)], *results)
