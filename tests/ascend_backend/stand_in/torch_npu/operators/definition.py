"""Defines the operators, and lets a test put an older torch_npu in their place."""

import contextlib
import functools

import torch

from torch_npu.aten import run_on_host

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

#: Each operator's schema and formula, by name.
operators = {}
_libraries = {}


def require(condition, limit):
    if not condition:
        raise RuntimeError(f"outside the vendor's limits: {limit}")


def require_floats(*tensors, ranks=range(9)):
    require(tensors[0].dtype in FLOATS, "float16, bfloat16 or float32")
    require(len({tensor.dtype for tensor in tensors}) == 1, "one dtype")
    require(all(tensor.ndim in ranks for tensor in tensors), f"{ranks[0]} to {ranks[-1]} axes")


def require_dense(*tensors):
    require(all(t is None or t.is_contiguous() for t in tensors), "contiguous tensors")


def refuse_unmodelled(others):
    """The dispatcher leaves out the keywords that have their defaults."""
    if others:
        raise NotImplementedError(f"the stand-in has no `{next(iter(others))}`")


def launcher(name, formula):
    """Return a device kernel. Like the vendor's, it gives row-major results."""

    def dense(result):
        return result.contiguous() if isinstance(result, torch.Tensor) else result

    def on_host(*args, **kwargs):
        results = formula(*args, **kwargs)
        return tuple(map(dense, results)) if isinstance(results, tuple) else dense(results)

    return lambda *args, **kwargs: run_on_host(name, on_host, args, kwargs)


def _install(name, schema, formula):
    """`formula` is None for an operator that is absent."""
    if name in _libraries:
        _libraries.pop(name)._destroy()
    if formula is None:
        return
    namespace, _, short_name = name.rpartition("::")
    library = _libraries[name] = torch.library.Library(namespace or "npu", "FRAGMENT")
    if not namespace:
        library.define(name + schema)
    library.impl(short_name, launcher(short_name, formula), "PrivateUse1")


def operator(schema, name=None):
    """Define an operator, under the name of its formula. PyTorch's own have no `schema` here."""

    def define(formula):
        operators[name or formula.__name__] = (schema, formula)
        _install(name or formula.__name__, schema, formula)
        return formula

    return define


@contextlib.contextmanager
def replaced(name, schema, formula):
    _install(name, schema, formula)
    try:
        yield
    finally:
        _install(name, *operators[name])


without = functools.partial(replaced, schema=None, formula=None)
