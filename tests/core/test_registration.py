"""A plugin's mistakes are caught when it registers, and harm no other plugin."""

import types
import warnings

import pluggy
import pytest

import kitchen
from kitchen.backend import PORTABLE, Backend, Kernel, ops, register, unregister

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


@pytest.mark.parametrize("members", [{}, {"KITCHEN_API": 2}])
def test_a_plugin_must_state_this_api_version(members):
    with pytest.raises(RuntimeError, match="this core has plugin API 1"):
        register(type("Plugin", (), members), "vendor")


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
