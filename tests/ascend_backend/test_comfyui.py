"""Inside comfy-kitchen, on an accelerator, Kitchen replaces eager code and no native kernel."""

import pytest
import torch

import kitchen
from kitchen.integrations import comfyui


@pytest.fixture
def ck():
    library = pytest.importorskip("comfy_kitchen")
    yield library
    comfyui.uninstall()
    library.enable_backend("ascend")


def test_only_calls_that_would_run_eagerly_are_taken(ck, npu):
    x, table = torch.randn(1, 3, 5, 64).bfloat16(), torch.randn(1, 1, 5, 32, 2, 2)
    expected = ck.apply_rope1(x, table)
    arguments = {"x": x.to(npu), "freqs_cis": table.to(npu)}

    def is_ours():
        with kitchen.trace() as calls:
            torch.testing.assert_close(ck.apply_rope1(**arguments).cpu(), expected)
        return [record.backend for record in calls] == ["ascend"]

    assert ck.registry.get_capable_backend("apply_rope1", arguments) == "ascend"
    report = comfyui.install()
    assert "apply_rope1" in report.ops["npu"]
    assert "int8_linear" not in report.ops["npu"]
    assert ck.registry.get_capable_backend("apply_rope1", arguments) == "ascend"
    with ck.use_backend("kitchen"):
        assert is_ours()
    ck.disable_backend("ascend")
    assert is_ours()
