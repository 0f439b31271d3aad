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


def run(kernels, op, *arguments):
    call = describe_call(op, *arguments)
    results = [meta and torch.empty(meta.shape, dtype=meta.dtype) for meta in call.outputs]
    (kernel,) = [kernel for kernel in kernels if kernel.op is op]
    kernel.prepare(call)(*arguments[: len(call.tensors)], *results)
