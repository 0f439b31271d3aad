"""These tests need comfy-kitchen and kitchen-cpu. Each leaves the former's registry as it was."""

import pytest
import torch

import kitchen
from kitchen.integrations import comfyui


@pytest.fixture(autouse=True)
def ck():
    library = pytest.importorskip("comfy_kitchen")
    pytest.importorskip("kitchen_cpu")
    torch.manual_seed(0)
    priority = list(library.registry._priority)
    yield library
    comfyui.uninstall()
    library.enable_backend("kitchen")
    library.set_backend_priority(priority)


@pytest.fixture
def served(ck):
    """`served(call)` returns its result with Kitchen, which must take it, and without."""

    def run(call):
        comfyui.uninstall()
        theirs = call()
        comfyui.install()
        with kitchen.trace() as calls:
            ours = call()
        assert {record.backend for record in calls} == {"cpu"}
        return ours, theirs

    return run


@pytest.fixture
def declined(ck):
    """`declined(call)` asserts that Kitchen stays out, and the result or error is as before."""

    def outcome(call):
        try:
            return call()
        except Exception as error:
            return error

    def run(call):
        comfyui.uninstall()
        before = outcome(call)
        comfyui.install()
        with kitchen.trace() as calls:
            after = outcome(call)
        assert calls == []
        assert type(after) is type(before)
        if isinstance(before, ck.NoCapableBackendError):  # It lists one more backend.
            assert after.failures["eager"] == before.failures["eager"]
        elif isinstance(before, Exception):
            assert str(after) == str(before)
        else:
            torch.testing.assert_close(after, before, rtol=0, atol=0, check_stride=True)
        return after

    return run
