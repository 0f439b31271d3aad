"""The order of matrix products, written from docs/numerics.md."""

import numpy as np

from cpu.order_model import F, column_sum, fma


def product(a, b, parts=8):
    """`a @ b`, with leading axes that broadcast."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :]
    return np.broadcast_to(column_sum(left, right, parts), (*batch, a.shape[-2], b.shape[-1]))


def gemm(a, b, c, alpha, beta):
    if c is None or beta == 0:
        return product(a, b) * F(alpha)
    return fma(product(a, b), F(alpha), F(beta) * c)


def bf16(x):
    bits = x.view(np.uint32)
    nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(F)
    return np.where(np.isnan(x), x, nearest)


def det_gemm(a, b):
    """For two matrices whose values are those of bf16."""
    leaves = np.zeros((-(-len(b) // 32), len(a), b.shape[1]), F)
    for k in range(min(32, len(b))):
        # This is an fma: fp64 holds the product, and is too wide to round such a sum twice.
        terms = a.T[k::32, :, None].astype(np.float64) * b[k::32, None, :]
        leaves[: len(terms)] = leaves[: len(terms)] + terms

    def tree(nodes):
        half = len(nodes) // 2
        return bf16(tree(nodes[:half]) + tree(nodes[half:]) if half else nodes[0])

    return tree(leaves)
