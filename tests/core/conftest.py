"""Fixtures that set up plugins and ops for one test, and take them away again."""

import itertools

import pytest
import torch

import kitchen
from kitchen.backend import PORTABLE, Backend, Kernel, Op, hookimpl, ops, register, unregister
from kitchen.dispatch import registry

_op_numbers = itertools.count()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(3, 8)


@pytest.fixture
def core_alone(monkeypatch):
    """Hide the installed backends, so that a test decides who competes."""
    builtin = [plugin for plugin in registry.plugins() if plugin.name in registry.builtin]
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_plugins", builtin)
        registry.forget_choices()
        yield
    registry.forget_choices()


@pytest.fixture
def add_plugin(request):
    """`add_plugin(name, **hooks)` registers a plugin with these hook functions."""
    if "core_alone" in request.fixturenames:
        request.getfixturevalue("core_alone")  # It must outlast the plugins.
    names = []

    def add(name, **hooks):
        members = {hook: staticmethod(hookimpl(function)) for hook, function in hooks.items()}
        register(type(name, (), {"KITCHEN_API": 1, **members}), name)
        names.append(name)

    yield add
    for name in names:
        if any(other.name == name for other in registry.plugins()):
            unregister(name)


@pytest.fixture
def add_backend(add_plugin):
    """`add_backend(name, *kernels)` registers a backend. An op stands for its reference."""

    def add(name, *kernels, priority=200, devices=("cpu",), probe=lambda: None, **for_ops):
        table = [Kernel(k, k.reference, **for_ops) if isinstance(k, Op) else k for k in kernels]
        declared = Backend(
            name, devices=devices, priority=priority, kernels=lambda: table, probe=probe
        )
        add_plugin(name, kitchen_backend=lambda: declared)

    return add


@pytest.fixture
def understudy(add_backend):
    """A backend for every op that only a mode can bring on: it is portable, and ranks last."""
    add_backend("understudy", *ops, priority=-10, guarantee=PORTABLE)
    return "understudy"


@pytest.fixture
def define():
    """`define(reference, ...)` defines an op that other tests will not find in the registry."""
    before = set(registry.ops)

    def add(reference, *, suffix="", check=lambda x, *rest: x.dense(), **options):
        name = f"test_op_{next(_op_numbers)}{suffix}"
        return Op(name, family="test", reference=reference, check=check, **options)

    yield add
    for name in set(registry.ops) - before:
        del registry.ops[name]
    for loaded in registry.plugins():
        loaded._table = None


@pytest.fixture
def default_backend():
    """The backend that must serve `rms_norm` and RoPE when nothing else is asked for."""
    installed = {info.name for info in kitchen.backends() if info.status != "disabled"}
    return "cpu" if "cpu" in installed else "reference"


@pytest.fixture
def served():
    """`served(function, *args)` runs a call, and returns the name of the kernel that served it."""

    def run(function, *args, **kwargs):
        with kitchen.trace() as calls:
            function(*args, **kwargs)
        (call,) = calls
        return call.kernel

    return run


@pytest.fixture
def compiled():
    """`torch.compile(fullgraph=True)`, with no graph left from another test or an earlier run."""

    def compile_whole(function, backend="aot_eager", fullgraph=True, **options):
        return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)

    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield compile_whole
    torch.compiler.reset()


@pytest.fixture
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
