"""The portable order, written from docs/numerics.md in NumPy. It is slow, and shares no code with
the kernels. Every array is fp32."""

import numpy as np

F = np.float32


def constants(text):
    return [F(float.fromhex(word)) for word in text.split()]


LOWEST = np.finfo(F).min
LOG2E, LN2 = constants("0x1.715476p0 0x1.62e43p-1")


def fma(a, b, c):
    """The product is exact in fp64. The sum is rounded to odd there, so it rounds once to fp32."""
    product = np.asarray(a, np.float64) * np.asarray(b, np.float64)
    c = np.asarray(c, np.float64)
    total = np.asarray(product + c)
    virtual = total - product
    error = (product - (total - virtual)) + (c - virtual)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total).astype(F)


def row_sum(a, b=None):
    b = np.ones_like(a) if b is None else b
    lanes = np.zeros((*a.shape[:-1], 32), F)
    for start in range(0, a.shape[-1], 32):
        count = min(32, a.shape[-1] - start)
        piece = slice(start, start + count)
        lanes[..., :count] = fma(a[..., piece], b[..., piece], lanes[..., :count])
    while lanes.shape[-1] > 1:
        lanes = sum_of(*np.split(lanes, 2, axis=-1))
    return lanes


def sum_of(left, right):
    return left + right


def column_sum(a, b=None, count=8):
    """Sum a * b over the first axis, in `count` parts."""
    b = np.ones_like(a) if b is None else b
    parts = []
    for part in range(count):
        begin, end = part * len(a) // count, (part + 1) * len(a) // count
        total = np.zeros(a.shape[1:], F)
        for first in range(begin, end, 256):
            leaf = np.zeros(a.shape[1:], F)
            for row in range(first, min(first + 256, end)):
                leaf = fma(a[row], b[row], leaf)
            total = total + leaf
        parts.append(total)
    while len(parts) > 1:
        parts = list(map(sum_of, parts[::2], parts[1::2]))
    return parts[0] + F(0)


def polynomial(x, coefficients):
    *rest, result = constants(coefficients)
    for coefficient in reversed(rest):
        result = fma(result, x, coefficient)
    return result


def nearest(x, factor=1.0):
    """Round the exact product to an integer, as adding a large odd constant does."""
    return (np.rint(np.float64(x) * np.float64(factor) + 127) - 127).astype(F)


def power_of_two(n):
    return np.where(n == -127, F(0), np.ldexp(F(1), np.nan_to_num(n).astype(np.int32)))


def exp(x):
    x = np.clip(x, F(-88), F(89))
    log2e, high, low = constants("0x1.715476p0 -0x1.62e43p-1 0x1.05c61p-29")
    n = nearest(x, log2e)
    r = fma(n, low, fma(n, high, x))
    terms = "1 1 0x1.fffffcp-2 0x1.555492p-3 0x1.5558b6p-5 0x1.1239a6p-7 0x1.6a47a2p-10"
    return polynomial(r, terms) * power_of_two(n)


def exp2(x):
    x = np.maximum(x, F(-127))
    n = nearest(x)
    terms = "1 0x1.62e42ap-1 0x1.ebf9c2p-3 0x1.c6b6dap-5 0x1.3ce8b6p-7 0x1.5bd9aap-10"
    return polynomial(x - n, terms) * power_of_two(n)


def log(x):
    m, n = np.frexp(x)
    low = m < constants("0x1.6a09e6p-1")[0]
    m, n = np.where(low, m + m, m), (n - low).astype(F)
    s = (m - 1) / (m + 1)
    z = s * s
    series = polynomial(z, "0x1.555556p-1 0x1.99999ap-2 0x1.24924ap-2 0x1.c71c72p-3")
    return np.where(x == 0, F(-np.inf), fma(n, LN2, fma(s * z, series, s + s)))


def tanh(x):
    z, size = x * x, np.abs(x)
    terms = "-0x1.555532p-2 0x1.1106fap-3 -0x1.b8367cp-5 0x1.51ffcep-6 -0x1.753152p-8"
    far = np.copysign(1 - 2 / (exp(size + size) + 1), x)
    return np.where(size <= 0.625, fma(x * z, polynomial(z, terms), x), far)


def largest(x):
    """Along the last axis, ignoring NaN, and at least `LOWEST`."""
    return np.fmax.reduce(x, axis=-1, keepdims=True, initial=LOWEST)


def times_sigmoid(x, minus_u, x_times_slope):
    denominator = 1 + exp(minus_u)
    sigmoid = 1 / denominator
    return x / denominator, sigmoid * fma(x_times_slope, 1 - sigmoid, 1)


def silu(x):
    return times_sigmoid(x, -x, x)


def gelu_tanh(x):
    minus_u = x * polynomial(x * x, "-0x1.988454p0 -0x1.2444f2p-4")
    return times_sigmoid(x, minus_u, x * polynomial(x * x, "0x1.988454p0 0x1.b6676cp-3"))


def gelu(x):
    terms = """-1 -0x1.26af0ap0 -0x1.d6319ap-2 -0x1.af0636p-5 0x1.dab88p-8 -0x1.1ac11cp-12
        -0x1.2674e2p-13 0x1.22d4dp-15 -0x1.fd8f74p-19 0x1.bdc1ccp-23 -0x1.3864ap-28"""
    tail = exp2(polynomial(np.abs(x), terms))
    cdf = np.where(x <= 0, tail, 1 - tail)
    half_log2e, peak = constants("-0x1.715476p-1 0x1.988454p-2")
    return x * cdf, fma(x, exp2(x * x * half_log2e) * peak, cdf)


def sincos(x):
    """For |x| < 2^21."""
    factor, *pieces = constants("0x1.45f306p-1 -0x1.921fb6p0 0x1.777a5cp-25 0x1.ee59dap-50")
    n, r = nearest(x, factor), x
    for piece in pieces:
        r = fma(n, piece, r)
    sine_terms = "-0x1.555556p-3 0x1.11114ep-7 -0x1.a02de6p-13 0x1.70b3eap-19"
    sine = fma(polynomial(r * r, sine_terms), r * (r * r), r)
    cosine = polynomial(r * r, "1 -0x1p-1 0x1.555536p-5 -0x1.6c01eap-10 0x1.976d12p-16")
    quarter = n.astype(np.int64) % 4
    turns = [sine, cosine, -sine, -cosine]
    return np.choose(quarter, turns), np.choose((quarter + 1) % 4, turns)


def statistics(x, eps, centred):
    n = F(x.shape[-1])
    d = x - row_sum(x) / n if centred else x
    variance, rest = row_sum(d, d) / n, F(0)
    if centred:
        rest = row_sum(d) / n
        variance = np.maximum(fma(-rest, rest, variance), F(0))
    return d, rest, 1 / np.sqrt(variance + F(eps))


def norm(x, weight, bias, eps, centred):
    d, rest, rstd = statistics(x, eps, centred)
    normed = (d - rest) * rstd
    return normed * weight if bias is None else fma(normed, weight, bias)


def norm_backward(grad, x, weight, eps, centred, grad_sum=None):
    """For rows on the first axis. Returns the gradients of x and of the weight."""
    n = F(x.shape[-1])
    d, rest, rstd = statistics(x, eps, centred)
    normed, s = (d - rest) * rstd, grad * weight
    product = fma(-rest, row_sum(s), row_sum(s, d)) if centred else row_sum(s, d)
    across = fma(normed, -(product * rstd / n), s - row_sum(s) / n if centred else s)
    grad_x = across * rstd if grad_sum is None else fma(across, rstd, grad_sum)
    return grad_x, column_sum(grad, normed)


def pairs(x, interleaved):
    return (x[..., 0::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)


def rotate(x, m, interleaved):
    a, b = pairs(x, interleaved)
    first = fma(m[..., 0, 1], b, m[..., 0, 0] * a)
    if interleaved:
        return np.stack((first, fma(m[..., 1, 1], b, m[..., 1, 0] * a)), -1).reshape(x.shape)
    return np.concatenate((first, fma(m[..., 1, 0], a, m[..., 1, 1] * b)), -1)
