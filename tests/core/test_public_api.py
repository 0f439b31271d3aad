"""`__all__` is a promise."""

import importlib.metadata
import inspect

import pytest

import kitchen
import kitchen.backend
from kitchen import testing
from kitchen.backend import ops
from kitchen.testing import benchmark

MODULES = pytest.mark.parametrize(
    "module",
    [kitchen, kitchen.backend, kitchen.distributed, kitchen.nn, kitchen.quant, testing, benchmark],
    ids=lambda module: module.__name__,
)


@MODULES
def test_all_lists_exactly_the_public_names(module):
    public = {
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and not inspect.ismodule(value)
        and getattr(value, "__module__", "kitchen").startswith("kitchen")
        and name != "TYPE_CHECKING"
    }
    assert public <= set(module.__all__)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert len(set(module.__all__)) == len(module.__all__)


@MODULES
def test_every_public_function_and_class_has_a_docstring(module):
    members = [getattr(module, name) for name in module.__all__]
    documented = [m for m in members if inspect.isfunction(m) or inspect.isclass(m)]
    assert documented
    assert [member for member in documented if not member.__doc__] == []


def test_every_function_of_an_op_is_exported():
    own = [op for op in ops if op.reference.__module__.startswith("kitchen.")]  # Not a plugin's.
    # These are steps of `kitchen.distributed` and `invariant_gradients`.
    own = [op for op in own if op.family not in ("vocabulary", "binned")]
    functions = {name: function for op in own for name, function in op.functions.items()}
    assert "rms_norm" in functions
    exported = {name: getattr(m, name) for m in (kitchen, kitchen.quant) for name in m.__all__}
    assert {name: exported.get(name) for name in functions} == functions


def test_the_version_is_the_distributions():
    assert kitchen.__version__ == importlib.metadata.version("kitchen-core")
