"""A plugin's mistakes are caught when it registers, and harm no other plugin."""

import importlib
import types
import warnings

import pluggy
import pytest
import torch

import kitchen
from kitchen.backend import (
    PORTABLE,
    Backend,
    Kernel,
    aligned,
    floats,
    hookimpl,
    ops,
    register,
    unregister,
)

pytestmark = pytest.mark.usefixtures("core_alone")

SILU = ops.silu.reference


def declare(name="vendor", **options):
    return Backend(name, **{"devices": ("cpu",), "priority": 200, "kernels": list, **options})


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((kitchen.silu, SILU), {}, TypeError, r"`op` must come from kitchen\.backend\.ops"),
        ((ops.silu,), {}, TypeError, "exactly one of `function` and `prepare`"),
        ((ops.silu, SILU), {"prepare": repr}, TypeError, "exactly one of"),
        ((ops.silu, lambda y: y), {}, TypeError, r"silu takes \(y\), but the spec has \(x\)"),
        ((ops.gelu, SILU), {}, TypeError, r"the spec has \(x, approximate\)"),
        ((ops.gelu, lambda x, *, approximate: x), {}, TypeError, "`approximate` .* keyword-only"),
        ((ops.silu, SILU), {"devices": ("CUDA",)}, ValueError, "`devices` has 'CUDA'"),
        ((ops.silu,), {"prepare": lambda: None}, TypeError, "must take one argument"),
        ((ops.silu, SILU), {"accepts": callable}, TypeError, "must be a Predicate"),
        ((ops.silu, SILU), {"guarantee": "portable"}, TypeError, "INVARIANT or PORTABLE"),
        ((ops.silu, SILU), {"priority": "high"}, TypeError, "must be an integer"),
        ((ops.silu, SILU), {"guarantee": PORTABLE, "order": "mine"}, ValueError, "its order"),
        ((ops.silu, SILU), {"name": "a.b"}, ValueError, "the name of a kernel"),
    ],
)
def test_a_malformed_kernel_is_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        Kernel(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "Vendor"}, ValueError, "the name of a backend"),
        ({"name": "a,b"}, ValueError, "the name of a backend"),
        ({"devices": "cpu"}, TypeError, "`devices` must be a tuple"),
        ({"devices": ("cuda:0",)}, ValueError, "`devices` has 'cuda:0'"),
        ({"devices": (torch.device("cpu"),)}, ValueError, "needs device types"),
        ({"priority": None}, TypeError, "`priority` must be an integer"),
    ],
)
def test_a_malformed_backend_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        declare(**options)


@pytest.mark.parametrize(
    ("hooks", "error", "message"),
    [
        ({"kitchen_backend": lambda: "vendor"}, TypeError, "must return a Backend"),
        ({"kitchen_backend": lambda: None}, TypeError, "must return a Backend, but gave None"),
        ({"kitchen_backend": lambda: declare("other")}, ValueError, "must be named 'vendor'"),
        ({"kitchen_backends": declare}, pluggy.PluginValidationError, "kitchen_backends"),
        ({"kitchen_select": lambda kernels: None}, pluggy.PluginValidationError, "kernels"),
    ],
)
def test_a_refused_plugin_leaves_nothing_behind(
    add_plugin, add_backend, served, x, hooks, error, message
):
    with pytest.raises(error, match=message):
        add_plugin("vendor", **hooks)
    assert "vendor" not in [info.name for info in kitchen.backends()]
    add_backend("vendor", ops.silu)
    assert served(kitchen.silu, x) == "vendor"


@pytest.mark.parametrize(
    ("members", "message"),
    [({}, "must state `KITCHEN_API = 1`"), ({"KITCHEN_API": 2}, "this core has plugin API 1")],
)
def test_a_plugin_must_state_this_api_version(members, message):
    with pytest.raises(RuntimeError, match=message):
        register(type("Plugin", (), members), "vendor")


@pytest.mark.parametrize("hook", ["kitchen_backend", "kitchen_ops", "kitchen_select"])
def test_a_hook_that_is_not_marked_is_refused(hook):
    with pytest.raises(TypeError, match=f"`{hook}` must be marked"):
        register(type("Plugin", (), {"KITCHEN_API": 1, hook: lambda: None}), "vendor")


def test_kitchen_ops_must_return_ops():
    members = {"KITCHEN_API": 1, "kitchen_ops": hookimpl(lambda: [kitchen.silu])}
    with pytest.raises(TypeError, match="kitchen_ops must return its ops, but gave <function silu"):
        register(type("Plugin", (), members), "vendor")


def test_ops_can_be_asked_for_a_name_or_an_op():
    assert [asked in ops for asked in ("silu", ops.silu, "sillu", None)] == [
        True,
        True,
        False,
        False,
    ]


def test_a_module_that_is_found_before_it_has_its_hooks_is_refused(tmp_path, monkeypatch):
    lines = "import sys, kitchen.backend", "KITCHEN_API = 1"
    found = "kitchen.backend.register(sys.modules[__name__], 'hasty')"
    (tmp_path / "hasty.py").write_text("\n".join([*lines, found]))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match="while it was being imported"):
        importlib.import_module("hasty")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: floats() and aligned(to=16), TypeError, "join with `&`"),
        (lambda: floats() or aligned(to=16), TypeError, "join with `&`"),
        (lambda: aligned(to=16) & floats, TypeError, "unsupported operand"),
        (lambda: aligned(to=128), ValueError, "`to` is 128"),
    ],
)
def test_a_predicate_that_would_not_mean_what_it_says_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_description_states_each_limit_once():
    assert str(floats() & aligned(to=4) & floats()) == "fp32/fp16/bf16; aligned to 4 bytes"


def test_an_unhashable_plugin_is_refused():
    with pytest.raises(TypeError, match="a module or a hashable object"):
        register(types.SimpleNamespace(KITCHEN_API=1), "vendor")


def test_a_name_cannot_be_taken_twice(add_backend, served, x):
    with pytest.raises(ValueError, match="already named 'torch'"):
        add_backend("torch", ops.rms_norm)
    assert served(kitchen.silu, x) == "torch"


def test_unregistering_an_unknown_name_is_an_error():
    with pytest.raises(ValueError, match="no plugin is named 'vendor'"):
        unregister("vendor")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"probe": lambda: 1 / 0}, "ZeroDivisionError"),
        ({"probe": lambda: False}, "its probe must return None or a reason"),
        ({"kernels": lambda: None}, "must return a list of Kernel, but gave None"),
        ({"kernels": lambda: [SILU]}, "must be of type Kernel"),
        ({"kernels": lambda: [Kernel(ops.silu, SILU)] * 2}, "two kernels for silu"),
        ({"kernels": lambda: [Kernel(ops.sillu, SILU)]}, "no op is named 'sillu'"),
    ],
)
def test_a_broken_backend_warns_once_and_the_others_go_on(add_plugin, served, x, options, reason):
    add_plugin("vendor", kitchen_backend=lambda: declare(**options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert served(kitchen.silu, x) == "torch"
        assert served(kitchen.rms_norm, x) == "reference"
        (info,) = [info for info in kitchen.backends() if info.name == "vendor"]
    (warning,) = caught
    assert "'vendor' is broken" in str(warning.message)
    assert (info.status, info.available) == ("broken", False)
    assert reason in info.reason
    with kitchen.use("vendor"), pytest.raises(kitchen.NoKernelError, match=reason):
        kitchen.silu(x)
