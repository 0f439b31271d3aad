"""The portable order of the integer formats, in NumPy, written from docs/quantization.md."""

import numpy as np

from cpu import order_model

F = np.float32


def mixed(word):
    word = np.atleast_1d(word).astype(np.uint32)
    word = (word ^ word >> 16) * np.uint32(0x21F0AAAD)
    word = (word ^ word >> 15) * np.uint32(0x735A2D97)
    return word ^ word >> 15


def noise(shape, seed):
    keys = mixed(mixed(seed) + np.arange(shape[0], dtype=np.uint32))
    return (mixed(keys[:, None] ^ mixed(np.arange(shape[1]))) >> 16).astype(F) / F(65536)


def quantized(values, bits=8, seed=0):
    size = np.abs(values).max(-1, keepdims=True)
    scale = np.maximum(size / F(127), F(1e-30)) if bits == 8 else np.maximum(size, F(1e-10)) / F(7)
    ratios = values / scale
    codes = np.floor(ratios + noise(values.shape, seed)) if seed else np.rint(ratios)
    return codes.clip(*((-128, 127) if bits == 8 else (-7, 7))).astype(np.int64), scale


def rotated(values, group):
    i, s = np.arange(values.shape[-1]), 1
    while s < group:
        values = (values + values[:, i ^ s]) + (values[:, i ^ 2 * s] - values[:, i ^ 3 * s])
        s *= 4
    return values * F(group**-0.5)


def product(codes, weight, scale, weight_scale, bias=None):
    result = (codes @ weight.astype(np.int64).T).astype(F) * (scale * weight_scale)
    return result if bias is None else result + bias


def situ(hidden, gate):
    sigmoid = F(1) / (order_model.exp(-gate) + F(1))
    bounded = order_model.tanh(gate * F(0.25)) * F(4) * sigmoid
    return order_model.tanh(hidden / F(25)) * F(25) * bounded
