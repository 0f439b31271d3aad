"""The order of log-probabilities and of an embedding's gradient, written from docs/numerics.md."""

import functools
import math

import numpy as np

from cpu import order_model as model
from cpu.order_model import LN2, LOWEST, F, exp2, fma, row_sum

LEAF = 1024


class LogProbabilities:
    """For rows of logits. A negative target marks a row that is ignored."""

    def __init__(self, x, targets, temperature):
        self.x, self.counts = x, (targets >= 0)[:, None]
        self.is_target = np.arange(x.shape[1]) == targets[:, None]
        self.c, self.temperature = F(math.log2(math.e) / temperature), F(temperature)

        parts, size = [], x.shape[1]
        empty = [np.full((len(x), 1), value, F) for value in (LOWEST, 0, 0)]
        for part in range(8):
            logits = x[:, part * size // 8 : (part + 1) * size // 8]
            leaves = [self._leaf(logits[:, i : i + LEAF]) for i in range(0, logits.shape[1], LEAF)]
            parts.append(functools.reduce(self._join, leaves or [empty]))
        while len(parts) > 1:
            parts = list(map(self._join, parts[::2], parts[1::2]))
        self.peak, self.total, moment = parts[0]

        self.log = model.log(self.total)
        chosen = np.take_along_axis(x, targets.clip(0)[:, None], 1)
        self.logp = np.where(self.counts, (chosen - self.peak) / self.temperature - self.log, F(0))
        self.entropy = np.where(self.counts, fma(moment / self.total, -LN2, self.log), F(0))

    def _exponent(self, x, peak):
        return np.maximum(F(-127), (x - peak) * self.c)

    def _leaf(self, x):
        peak = model.largest(x) + F(0)
        t = self._exponent(x, peak)
        return peak, row_sum(exp2(t)), row_sum(exp2(t), t)

    def _join(self, left, right):
        peak, sides = np.maximum(left[0], right[0]), []
        for own_peak, total, moment in (left, right):
            d = self._exponent(own_peak, peak)
            total = total * exp2(d)
            sides.append((total, fma(d, total, moment * exp2(d))))
        return peak, sides[0][0] + sides[1][0], sides[0][1] + sides[1][1]

    def backward(self, grad, grad_entropy=None):
        t, pull = self._exponent(self.x, self.peak), grad[:, None] / self.temperature
        factor = -pull / self.total
        if grad_entropy is not None:
            g = -(grad_entropy[:, None] / self.temperature) / self.total
            factor = fma(t, g * LN2, fma(g, self.entropy - self.log, factor))
        gradient = exp2(t) * factor
        return np.where(self.counts, np.where(self.is_target, gradient + pull, gradient), F(0))


def embedding_backward(grad, ids, rows):
    return np.stack([model.column_sum(grad[ids == row]) for row in range(rows)])
