"""Triton's interpreter, with its arithmetic brought closer to a chip's.

These parts of it are replaced:

- `tl.dot`, which is NumPy's BLAS there. In fp32 it becomes a chain of fused multiply-adds. In 16
  bits each 16 terms are summed in fp64 and then join the fp32 sum, so that, as on matrix units, a
  term's place among them changes the bits.
- bf16, whose casts truncate there and whose arithmetic works on the bits as integers. Casts now
  round to nearest even, and arithmetic raises.
- `tl.fma`, which rounds twice there, and `tl.minimum` and `tl.maximum`, which keep a NaN.
- `tl.sum` of more than two floats, which raises for a GPU: its compiler chooses the order.
- Lanes that a load masks, and for which it names no value. They hold NaN or a large integer.

Device asserts are on, in the launches that ask for them.
"""

import contextlib
import dataclasses
import functools
import warnings

import numpy as np
import triton.language as tl
from triton.runtime import JITFunction
from triton.runtime import interpreter as original
from triton.runtime.interpreter import TensorHandle

from uc_backend.tiles.stand_in import standing_in

_TERMS_OF_AN_INSTRUCTION = 16
_BF16_NAN = 0x7FFF


def _values(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _as_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), _BF16_NAN, rounded).astype(np.uint16)


class Builder(original.InterpreterBuilder):
    def get_bf16(self, value):
        return TensorHandle(_as_bf16(np.array([value])), tl.bfloat16)

    def cast_impl(self, source, to):
        if to.scalar == tl.bfloat16:
            return TensorHandle(_as_bf16(_values(source)), tl.bfloat16)
        return TensorHandle(_values(source).astype(original._get_np_dtype(to)), to.scalar)

    def binary_op(self, left, right, operation):
        if left.dtype is tl.bfloat16:
            raise TypeError("the kernels must widen bf16 before they compute with it")
        return TensorHandle(operation(left.data, right.data), left.dtype.scalar)

    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def create_fma(self, x, y, z):
        return TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(np.float32), z.dtype
        )

    def create_dot(self, a, b, sums, precision, imprecise):
        if a.dtype.scalar == tl.int8:
            # Such sums are exact in fp64, whose product is fast.
            exact = a.data.astype(np.float64) @ b.data.astype(np.float64) + sums.data
            return TensorHandle(exact.astype(np.int64).astype(np.int32), tl.int32)
        assert precision.name == "IEEE"
        left, right, total = _values(a).astype(np.float64), _values(b).astype(np.float64), sums.data
        step = 1 if a.dtype.scalar == tl.float32 else _TERMS_OF_AN_INSTRUCTION
        # Terms that are zero on both sides change no sum. Most tiles of small calls end in them.
        live = np.flatnonzero((left != 0).any(0) | (right != 0).any(1))
        for k in range(0, live[-1] + 1 if len(live) else 0, step):
            total = (left[:, k : k + step] @ right[k : k + step] + total).astype(np.float32)
        return TensorHandle(total, tl.float32)

    def create_masked_load(self, pointers, mask, other, *options):
        if other is None:
            dtype = pointers.get_element_ty()
            stored = original._get_np_dtype(dtype)
            poison = np.nan if stored.kind == "f" else np.iinfo(stored).max
            other = TensorHandle(np.full(pointers.data.shape, poison, stored), dtype)
        return super().create_masked_load(pointers, mask, other, *options)


def _sum_of_two(self, terms, plain=original.ReduceOps.sum):
    if terms.dtype.is_floating() and terms.handle.data.shape[self.axis] > 2:
        raise TypeError("the order of this sum would be the compiler's choice")
    return plain(self, terms)


def _remembering(initialise, key):
    """Return an `__init__` that works out the attributes once for each key."""
    known = {}

    def remembered(self, *arguments):
        found = key(*arguments)
        if found not in known:
            initialise(self, *arguments)
            known[found] = vars(self).copy()
        vars(self).update(known[found])

    return remembered


def _shortcuts():
    """Most of the interpreter's time goes into building the same types again and again."""
    of_block = _remembering(tl.block_type.__init__, lambda element, shape: (element.name, *shape))
    of_tensor = _remembering(tl.tensor.__init__, lambda handle, kind: kind.name)
    stored = functools.cache(original._get_np_dtype)

    def tensor(self, handle, kind):
        of_tensor(self, handle, kind)
        self.handle = handle

    return (
        (tl.block_type, "__init__", of_block),
        (tl.tensor, "__init__", tensor),
        (
            original,
            "_get_np_dtype",
            lambda kind: stored(tl.uint64 if kind.scalar.is_ptr() else kind.scalar),
        ),
        (TensorHandle, "__post_init__", lambda self: None),
    )


@functools.cache
def _rewritten(function):
    return original.FunctionRewriter(function).rewrite_ast()


def _call(kernel, *arguments, **named):
    return _rewritten(kernel.fn)(*arguments, **named)


def _run(kernel, *arguments, grid, warmup, debug, sanitize_overflow, **options):
    """Launch as `InterpretedFunction` does, but without copying each tensor's whole storage."""
    builder = original.interpreter_builder
    builder.options = dataclasses.replace(
        builder.options, debug=debug, sanitize_overflow=sanitize_overflow
    )
    values = [
        value if parameter.is_constexpr or value is None else _as_scalar(value)
        for parameter, value in zip(kernel.params, arguments, strict=True)
    ]
    builder.set_grid_dim(*grid)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for program in reversed(range(grid[0])):
            builder.set_grid_idx(program, 0, 0)
            _call(kernel, *values)


def _as_scalar(value):
    if isinstance(value, float):
        return tl.tensor(original.interpreter_builder.get_fp32(value), tl.float32)
    if isinstance(value, int) and not -(2**31) <= value < 2**31:
        return tl.tensor(original.interpreter_builder.get_int64(value), tl.int64)
    return original._implicit_cvt(value)


def _language():
    """The interpreter patches those modules of the language that a function's globals hold."""
    return type(_language)(_language.__code__, {"tl": tl, "core": tl.core})


@contextlib.contextmanager
def interpreted(chip="sm_90"):
    """Run each kernel in the interpreter, with the tiles of a chip.

    Unlike TRITON_INTERPRET, this ends with the block, so one process can also compile.
    """
    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (JITFunction, "run", _run),
            (JITFunction, "__call__", _call),
            (original.ReduceOps, "sum", original.ReduceOps.sum if chip == "910B" else _sum_of_two),
            (original.interpreter_builder, "__class__", Builder),
            *_shortcuts(),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(original._patch_lang(_language()).restore)
        stack.enter_context(standing_in(chip))
        yield
