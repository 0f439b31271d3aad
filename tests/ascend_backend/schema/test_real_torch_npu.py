"""The real torch_npu, on the libraries that stubs.py builds, agrees with us and the stand-in."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

from ascend_backend.schema import sampled
from kitchen_ascend import operators
from kitchen_ascend.operators import faults, vendor

STAND_IN = Path(__file__).parents[1] / "stand_in"


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def stand_in():
    """On the path of a child process, it hides the real torch_npu."""
    child = run_python(sampled.__file__, PYTHONPATH=os.pathsep.join([str(STAND_IN), *sys.path]))
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.fixture(scope="module")
def runs():
    """Every kernel on every sample that it accepts, through the vendor's meta functions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_npu.npu, "_lazy_init", lambda: None)  # Attention would start a device.
        return list(sampled.run_all("meta"))


def test_it_is_the_real_one():
    assert (Path(torch_npu.__file__).parent / "lib" / "libtorch_npu.so").exists()


def test_it_lacks_nothing():
    assert operators.missing() == []


def test_an_assert_would_run_on_the_cpu():
    """So a fault in data is reported by indexing, if the version of CANN says that it asserts."""
    served = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
    assert "aten::index.Tensor" in served
    assert not [name for name in served if "_assert_async" in name]
    assert faults.indexing_asserts() is False  # The stubs have no version.


def test_the_probe_would_notice(monkeypatch):
    monkeypatch.setattr(vendor, "OPERATORS", [])
    vendor.Operator("npu_rms_norm", "epsilon", "eps")
    vendor.Operator("npu_no_such_operator")
    assert operators.missing() == ["npu_rms_norm(eps)", "npu_no_such_operator"]


def test_every_kernel_and_operator_is_reached(runs):
    assert {(k.name, k.op) for k, *_ in runs} == {(k.name, k.op) for k in operators.table()}
    reached = {name.partition("::")[2] for *_, calls in runs for name, *_ in calls}
    assert reached == {operator.name for operator in vendor.OPERATORS}


def test_results_have_the_specs_shapes_and_dtypes(runs):
    for kernel, call, results, _ in runs:
        results = results if isinstance(results, tuple) else [results] * len(call.outputs)
        for result, meta in zip(results, call.outputs, strict=True):
            if meta is not None:
                assert (result.shape, result.dtype) == (meta.shape, meta.dtype), (kernel.name, call)


def test_the_stand_in_gets_the_same_calls_and_gives_the_same_shapes(runs, stand_in):
    for (kernel, call, _, real), copied in zip(runs, stand_in["calls"], strict=True):
        assert copied == real, (kernel.name, call)


def test_the_stand_in_has_the_real_schemas(stand_in):
    real = {name: str(getattr(torch.ops.npu, name).default._schema) for name in stand_in["schemas"]}
    assert stand_in["schemas"] == real
    assert set(real) == {operator.name for operator in vendor.OPERATORS} - {"mm.dtype"}


def test_the_stand_in_has_the_real_functions(stand_in):
    assert "current_stream" in stand_in["parameters"]
    for name, parameters in stand_in["parameters"].items():
        real = inspect.signature(getattr(torch.npu, name)).parameters.values()
        assert parameters == [p.name for p in real if p.kind is not p.VAR_KEYWORD], name


def test_the_stand_in_has_the_real_attributes(stand_in):
    classes = {
        "Stream": torch.npu.Stream,
        "Event": torch.npu.Event,
        "properties": torch_npu._C._NPUDeviceProperties,
    }
    for name, attributes in stand_in["attributes"].items():
        assert set(attributes) <= set(dir(classes[name])), name


def listing(**environment):
    child = run_python("-m", "kitchen", "list", COLUMNS="400", **environment)
    assert child.returncode == 0, child.stderr
    return next(line for line in child.stdout.splitlines() if "ascend" in line)


def test_the_listing_says_that_there_is_no_npu():
    assert "finds no NPU" in listing()


def test_without_cann_the_listing_says_so_once_torch_imports():
    without_cann = {"LD_LIBRARY_PATH": ""}
    assert "torch_npu" in run_python("-c", "import torch", **without_cann).stderr
    assert "cannot load CANN" in listing(TORCH_DEVICE_BACKEND_AUTOLOAD="0", **without_cann)
