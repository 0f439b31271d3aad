"""The public spellings of the RoPE ops.

The sixteen `apply_rope` and `rms_rope` functions have comfy-kitchen's signatures. A name with
`split_half` pairs channel i with `i + D/2`, and the others pair 2i with `2i + 1`. A name with `1`
takes one tensor. A trailing `_` writes in place, and returns the tensors that it was given.
"""

from __future__ import annotations

from torch import Tensor

from kitchen.ops.rope import (
    rms_rope_in_place_op,
    rms_rope_op,
    rope_in_place_op,
    rope_op,
    rotary_in_place_op,
    rotary_op,
)

_rope = rope_op.caller(q="xq", k="xk")
_rope1 = rope_op.caller(q="x")
_rope_ = rope_in_place_op.caller(q="xq", k="xk")
_rope1_ = rope_in_place_op.caller(q="x")
_rms_rope1 = rms_rope_op.caller(q="x", q_scale="scale")
_rms_rope1_ = rms_rope_in_place_op.caller(q="x", q_scale="scale")


@rope_op.function
def apply_rope(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the pairs `(x[2i], x[2i + 1])` of q and k.

    `freqs_cis` is real and `(..., D/2, 2, 2)`, with any matrix M for each pair (a, b). The result
    is `(M00 * a + M01 * b, M10 * a + M11 * b)`. Its leading axes broadcast against those of q and
    k, so BNSD and BSND both work, and the head counts may differ. If it is too long on axis 2 to
    broadcast, it is cut to fit.
    """
    return _rope(xq, xk, freqs_cis, True)


@rope_in_place_op.function
def apply_rope_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """`apply_rope` in place."""
    _rope_(xq, xk, freqs_cis, True)
    return xq, xk


@rope_op.function
def apply_rope1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope` for one tensor."""
    return _rope1(x, None, freqs_cis, True)[0]


@rope_in_place_op.function
def apply_rope1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope1` in place."""
    _rope1_(x, None, freqs_cis, True)
    return x


@rope_op.function
def apply_rope_split_half(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """`apply_rope` on the pairs `(x[i], x[i + D/2])`."""
    return _rope(xq, xk, freqs_cis, False)


@rope_in_place_op.function
def apply_rope_split_half_(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """`apply_rope_split_half` in place."""
    _rope_(xq, xk, freqs_cis, False)
    return xq, xk


@rope_op.function
def apply_rope_split_half1(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope_split_half` for one tensor."""
    return _rope1(x, None, freqs_cis, False)[0]


@rope_in_place_op.function
def apply_rope_split_half1_(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """`apply_rope_split_half1` in place."""
    _rope1_(x, None, freqs_cis, False)
    return x


@rms_rope_op.function
def rms_rope(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Return `apply_rope(rms_norm(q, q_scale), rms_norm(k, k_scale), freqs_cis)` from one pass.

    The normalised value is rounded to the input's dtype before it rotates, so fused equals
    unfused. Without `k_scale`, k takes `q_scale`. A scale is `(D,)`, or `(H, D)` for one norm
    across the last two axes.
    """
    return rms_rope_op.call(q, k, freqs_cis, q_scale, k_scale, epsilon, True, 0)


@rms_rope_in_place_op.function
def rms_rope_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`rms_rope` in place."""
    rms_rope_in_place_op.call(q, k, freqs_cis, q_scale, k_scale, epsilon, True, 0)
    return q, k


@rms_rope_op.function
def rms_rope1(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    """`rms_rope` for one tensor."""
    return _rms_rope1(x, None, freqs_cis, scale, None, epsilon, True, 0)[0]


@rms_rope_in_place_op.function
def rms_rope1_(x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6) -> Tensor:
    """`rms_rope1` in place."""
    _rms_rope1_(x, None, freqs_cis, scale, None, epsilon, True, 0)
    return x


@rms_rope_op.function
def rms_rope_split_half(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """`rms_rope` on the pairs `(x[i], x[i + rot_dim/2])`.

    The norm covers all channels, and the first `rot_dim` rotate. 0 means all.
    """
    return rms_rope_op.call(q, k, freqs_cis, q_scale, k_scale, epsilon, False, rot_dim)


@rms_rope_in_place_op.function
def rms_rope_split_half_(
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """`rms_rope_split_half` in place."""
    rms_rope_in_place_op.call(q, k, freqs_cis, q_scale, k_scale, epsilon, False, rot_dim)
    return q, k


@rms_rope_op.function
def rms_rope_split_half1(
    x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> Tensor:
    """`rms_rope_split_half` for one tensor, with all channels rotated."""
    return _rms_rope1(x, None, freqs_cis, scale, None, epsilon, False, 0)[0]


@rms_rope_in_place_op.function
def rms_rope_split_half1_(
    x: Tensor, freqs_cis: Tensor, scale: Tensor, epsilon: float = 1e-6
) -> Tensor:
    """`rms_rope_split_half1` in place."""
    _rms_rope1_(x, None, freqs_cis, scale, None, epsilon, False, 0)
    return x


@rotary_op.function
def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, offset: int = 0
) -> tuple[Tensor, Tensor]:
    """Rotate each pair (a, b) of q and k to `(a * cos - b * sin, b * cos + a * sin)`.

    `cos` and `sin` are `(..., R/2)`, and broadcast against the leading axes of q and k. Channels
    `offset` to `offset + R` rotate, and the rest pass through. Among those, channel i pairs with
    `i + R/2`, or with its neighbour if `interleaved`.
    """
    return rotary_op.call(q, k, cos, sin, interleaved, offset, False)


@rotary_in_place_op.function
def rotary_(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, offset: int = 0
) -> tuple[Tensor, Tensor]:
    """`rotary` in place."""
    rotary_in_place_op.call(q, k, cos, sin, interleaved, offset, False)
    return q, k
