"""The order of attention and of the causal softmax, written from docs/numerics.md."""

import math

import numpy as np

from cpu import order_model as model
from cpu.order_model import LN2, LOG2E, LOWEST, F, exp2, fma, row_sum

BLOCK = 64


def chain(a, b, present=None):
    """`a @ b` as one chain of fma from +0. It leaves out the terms of a that are not present."""
    total = np.zeros((*a.shape[:-1], b.shape[-1]), F)
    for i in range(a.shape[-1]):
        added = fma(a[..., :, i, None], b[..., None, i, :], total)
        total = added if present is None else np.where(present[..., :, i, None], added, total)
    return total


def causally_seen(queries, keys):
    return np.arange(keys) <= np.arange(queries)[:, None] + keys - queries


class Attention:
    """One sequence. q is (heads, queries, d), and k and v are (key heads, keys, d).

    `kept` marks the keys that are no padding. `mask` is boolean or additive.
    """

    def __init__(
        self, q, k, v, kept=None, mask=None, causal=False, scale=None, window=None, softcap=None
    ):
        heads, queries, size = q.shape
        self.keys, self.group = k.shape[1], heads // len(k)
        self.kept = np.arange(self.keys) if kept is None else np.flatnonzero(kept)
        self.q, self.k, self.v = q, *(np.repeat(x[:, self.kept], self.group, 0) for x in (k, v))
        self.scale = 1 / math.sqrt(size) if scale is None else scale
        self.blocks = [slice(start, start + BLOCK) for start in range(0, len(self.kept), BLOCK)]

        s, self.h = chain(q, self.k.swapaxes(1, 2)), None
        if softcap is None:
            self.t = s * F(self.scale * math.log2(math.e))
        else:
            self.h = model.tanh(s * F(self.scale / softcap))
            self.t = self.h * F(softcap * math.log2(math.e))

        self.seen = np.ones(s.shape, bool)
        if causal:
            self.seen &= causally_seen(queries, self.keys)[:, self.kept]
        if window is not None:
            self.seen &= np.arange(len(self.kept)) >= self.seen.sum(-1, keepdims=True) - window
        if mask is not None:
            mask = np.broadcast_to(mask, (heads, queries, self.keys))[..., self.kept]
            if mask.dtype == bool:
                self.seen &= mask
            else:
                self.seen &= mask != -np.inf
                self.t = np.maximum(LOWEST, fma(mask, LOG2E, self.t))

    def forward(self):
        """Return the output and the LSE."""
        m, total, o = LOWEST, F(0), F(0)
        for block in self.blocks:
            t, seen = self.t[..., block], self.seen[..., block]
            peak = np.ceil(model.largest(np.where(seen, t, LOWEST)))
            p = np.where(seen, exp2(t - peak), F(0))
            n = np.maximum(m, peak)
            old, new = exp2(m - n), exp2(peak - n)
            total = fma(row_sum(p), new, total * old)
            o = fma(chain(p, self.v[:, block], seen), new, o * old)
            m = n
        total = total + np.zeros((*self.q.shape[:2], 1), F)
        out = np.where(total == 0, np.zeros(self.v.shape[-1], F), o / total + F(0))
        return out, np.where(total == 0, F(-np.inf), fma(m, LN2, model.log(total)))[..., 0]

    def backward(self, grad, grad_lse, out, lse):
        """Return the gradient of q, the sums of each head for k and for v, and ds."""
        grad_lse = np.zeros_like(lse) if grad_lse is None else grad_lse
        active = ((lse != -np.inf) & ((grad != 0).any(-1) | (grad_lse != 0)))[..., None]
        seen = self.seen & active
        delta = row_sum(grad, out) - grad_lse[..., None]
        p = exp2(np.minimum(F(0), fma(lse[..., None], -LOG2E, self.t)))
        of_mask = p * (chain(grad, self.v.swapaxes(1, 2)) - delta)
        ds = of_mask if self.h is None else of_mask * fma(-self.h, self.h, 1)

        of_q = np.zeros_like(self.q)
        for block in self.blocks:
            of_q = of_q + chain(ds[..., block], self.k[:, block], seen[..., block])
        of_k = chain(ds.swapaxes(1, 2), self.q, seen.swapaxes(1, 2))
        of_v = chain(p.swapaxes(1, 2), grad, seen.swapaxes(1, 2))
        return (
            np.where(active, of_q * F(self.scale) + F(0), F(0)),
            self._padded(of_k),
            self._padded(of_v),
            self._padded(np.where(seen, of_mask, F(0)).swapaxes(1, 2)).swapaxes(1, 2),
        )

    def _padded(self, rows):
        result = np.zeros((len(rows), self.keys, rows.shape[-1]), F)
        result[:, self.kept] = rows
        return result

    def shared(self, of_k, of_v):
        """Return the gradients of k and v, from lists of each response's sums for each head."""

        def added(responses):
            total = F(0)
            for heads in responses:
                for member in range(self.group):
                    total = total + heads[member :: self.group]
            return total

        return added(of_k) * F(self.scale) + F(0), added(of_v) + F(0)


def causal_softmax(x):
    seen = causally_seen(*x.shape[-2:])
    e = np.where(seen, model.exp(x - model.largest(np.where(seen, x, LOWEST))), F(0))
    return np.where(seen, e / row_sum(e), F(0))


def causal_softmax_backward(grad, y):
    seen = causally_seen(*y.shape[-2:])
    return np.where(seen, y * (grad - row_sum(np.where(seen, grad, F(0)), y)), F(0))
