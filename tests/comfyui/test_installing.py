"""`install`, `uninstall` and the custom node, with various backends and releases."""

import importlib.metadata
import importlib.util
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kitchen
from kitchen.backend import Backend, DeclinedError, Kernel, hookimpl, ops, register, unregister
from kitchen.dispatch import registry
from kitchen.integrations import comfyui

ROOT = Path(__file__).parents[2]
X = torch.arange(32.0).view(2, 16)


def state(ck):
    return ck.list_backends(), list(ck.registry._priority)


@pytest.fixture
def plugin():
    """`plugin(*kernels, **fields)` registers a backend named "vendor"."""

    def add(*kernels, devices=("cpu",), priority=200, **fields):
        class Hooks:
            KITCHEN_API = 1

            @hookimpl
            def kitchen_backend(self):
                return Backend(
                    "vendor", devices=devices, priority=priority, kernels=lambda: kernels, **fields
                )

        register(Hooks(), "vendor")

    yield add
    unregister("vendor")


@pytest.fixture
def without_backends(monkeypatch):
    plugins = registry.plugins
    others = [plugin for plugin in plugins() if plugin.name not in registry.builtin]
    monkeypatch.setattr(registry, "plugins", lambda: [p for p in plugins() if p not in others])


@pytest.fixture
def release(monkeypatch):
    def pretend(version):
        def version_of(name):
            if version is None:
                raise importlib.metadata.PackageNotFoundError(name)
            return version

        monkeypatch.setattr(importlib.metadata, "version", version_of)

    return pretend


def test_it_goes_first_and_says_what_it_took(ck, caplog):
    _, priority = state(ck)
    with caplog.at_level(logging.INFO, "kitchen.comfyui"):
        report = comfyui.install()
    backends, now = state(ck)
    assert now == ["kitchen", *priority]
    assert list(report.ops["cpu"]) == backends["kitchen"]["capabilities"]
    assert caplog.messages == [str(report)]
    assert all(name in str(report) for name in report.ops["cpu"])

    # It has every op for which Kitchen has a public function of the same name.
    ours = {name for op in ops for name in op.functions}
    assert ours & set(backends["eager"]["capabilities"]) <= set(report.ops["cpu"])


def test_it_is_idempotent_and_can_be_undone(ck):
    ck.set_backend_priority(["triton", "eager"])
    before = state(ck)
    comfyui.uninstall()
    for _ in range(2):
        first, installed = comfyui.install(), state(ck)
        assert (comfyui.install(), state(ck)) == (first, installed)
        comfyui.uninstall()
        assert state(ck) == before
    with pytest.raises(ck.BackendNotFoundError), ck.use_backend("kitchen"):
        pass


def test_uninstalling_keeps_a_later_change_of_priorities(ck):
    comfyui.install()
    ck.set_backend_priority(["triton", "kitchen", "eager"])
    comfyui.uninstall()
    assert state(ck)[1] == ["triton", "eager"]


def test_the_core_alone_takes_nothing(ck, without_backends):
    before = state(ck)
    report = comfyui.install()
    assert (report.ops, state(ck)) == ({}, before)
    assert "Install kitchen-cpu" in str(report)


@pytest.mark.parametrize("reason", [None, "NVRTC cannot be loaded"])
def test_it_says_when_the_accelerator_gains_nothing(plugin, monkeypatch, caplog, reason):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    plugin(Kernel(ops.adaln, ops.adaln.reference), devices=("cuda",), probe=lambda: reason)
    assert ("cuda" in comfyui.install().ops) == (reason is None)
    for line in ("No backend here serves cuda", f"backend 'vendor' is off: {reason}"):
        assert (line in caplog.text) == (reason is not None)


def test_it_takes_only_the_ops_and_devices_of_a_backend(ck, without_backends, plugin):
    def kernel(op, **fields):
        return Kernel(op, op.reference, **fields)

    plugin(
        kernel(ops.adaln),
        kernel(ops.rms_adaln, devices=("cuda",)),
        kernel(ops.dynamic_quant, priority=-1),
        kernel(ops.convrot_w4a4_linear),
        devices=("cpu", "cuda"),
    )
    assert comfyui.install().ops == {
        "cpu": ("adaln", "convrot_w4a4_linear"),
        "cuda": ("adaln", "rms_adaln"),
    }


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, TypeError])
@pytest.mark.parametrize("stage", ["function", "prepare"])
def test_the_error_of_a_kernel_reaches_the_caller(ck, plugin, kind, stage):
    def function(x, scale, shift, eps):
        raise kind("out of order")

    def prepare(call):
        raise kind("out of order")

    comfyui.install()
    ck.adaln(X, X, X)  # The choice for this call is made before the backend comes.
    plugin(Kernel(ops.adaln, **{stage: {"function": function, "prepare": prepare}[stage]}))
    with pytest.raises(kind, match=r"out of order \[in kernel 'vendor' for adaln"):
        ck.adaln(X, X, X)


@pytest.mark.filterwarnings("ignore:Kitchen's kernel")
@pytest.mark.parametrize("stage", ["first use", "prepare"])
def test_a_kernel_that_drops_out_leaves_the_call_to_comfy_kitchen(ck, plugin, declined, stage):
    """Even in a mode that allows no other kernel of Kitchen's."""

    def prepare(call):
        raise DeclinedError("it does not compile")

    # No child process can import this plugin, so an untested kernel cannot have its check.
    plugin(Kernel(ops.adaln, prepare=prepare, untested=stage == "first use"))
    with kitchen.use("vendor"):
        assert isinstance(declined(lambda: ck.adaln(X, X, X)), torch.Tensor)


# Releases


@pytest.mark.parametrize(
    ("version", "advice"),
    [("0.2.33", "update ComfyUI"), ("0.3.0", "update Kitchen"), ("1.0rc1", "update Kitchen")],
)
def test_a_release_of_another_series_is_refused(ck, release, version, advice):
    before = state(ck)
    release(version)
    with pytest.raises(RuntimeError, match=f"comfy-kitchen is {version}, but .*{advice}"):
        comfyui.install()
    assert state(ck) == before


@pytest.mark.parametrize("version", ["0.2.999.dev1", "nightly", None])
def test_an_untried_release_gets_a_warning(release, caplog, version):
    release(version)
    report = comfyui.install()
    assert "apply_rope" in report.ops["cpu"]
    assert "has been tried with" in report.warnings[0]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_another_registry_is_refused(ck, monkeypatch):
    monkeypatch.delattr(ck.registry, "_priority")
    with pytest.raises(RuntimeError, match=r"is not the one that Kitchen knows .*_priority"):
        comfyui.install()
    monkeypatch.undo()
    assert "kitchen" not in ck.list_backends()


def test_an_op_whose_parameters_have_changed(ck, monkeypatch):
    eager = ck.backends.eager
    monkeypatch.setattr(eager, "adaln", lambda x, shift, scale, eps: x)
    monkeypatch.setattr(eager, "rms_adaln", lambda x, scale, shift, eps, gate=None: -x)
    report = comfyui.install()
    for name in ("adaln", "rms_adaln"):
        assert name not in report.ops["cpu"]
        assert f"\n{name} is left alone" in str(report)
    assert torch.equal(ck.rms_adaln(X, X, X), -X)


# The custom node


def load_node():
    """Load the folder by its path, as ComfyUI does, which then looks for the table of nodes."""
    spec = importlib.util.spec_from_file_location("node", ROOT / "comfyui-kitchen/__init__.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.NODE_CLASS_MAPPINGS == {}


def test_the_node_installs_and_logs(ck, caplog):
    with caplog.at_level(logging.INFO):
        load_node()
    assert "Kitchen took over" in caplog.text
    with kitchen.trace() as calls:
        ck.adaln(X, X, X)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ("comfy_kitchen", "comfy-kitchen is not installed"),
        ("kitchen.integrations.comfyui", "Install kitchen-core and a backend"),
    ],
)
def test_the_node_says_what_is_absent(monkeypatch, caplog, absent, message):
    monkeypatch.setitem(sys.modules, absent, None)
    load_node()
    assert message in caplog.text
    assert "Traceback" not in caplog.text


def test_the_node_survives_an_unknown_release_and_any_other_failure(release, monkeypatch, caplog):
    release("2.0.0")
    load_node()
    assert "Kitchen is off: comfy-kitchen is 2.0.0" in caplog.text
    monkeypatch.setattr(comfyui, "install", lambda: 1 / 0)
    load_node()
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("has_namesake", [False, True])
def test_the_node_in_a_python_without_kitchen(tmp_path, has_namesake):
    if has_namesake:
        (tmp_path / "kitchen").mkdir()
        (tmp_path / "kitchen/__init__.py").touch()
    source = (ROOT / "comfyui-kitchen/__init__.py").read_text()
    command = [sys.executable, "-S", "-E", "-c", source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Kitchen is off: it is not installed" in done.stderr
    assert sys.executable in done.stderr
