"""The Triton source that Inductor writes for a GPU that is not there. It is only read."""

import contextlib
import types
from unittest import mock

import pytest
import torch

from kitchen.backend import TensorMeta, ops
from kitchen.dispatch.explain import describe_call

H100 = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132, warp_size=32)


class Written(BaseException):
    pass


def source_of(op, *arguments):
    from torch._inductor.runtime.hints import DeviceProperties

    from kitchen_uc.inductor import compiling, forms

    def stop(graph):
        raise Written(graph.codegen()[0].value)

    properties = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
    # All these would wake the device.
    replaced = {
        "torch.Tensor.copy_": lambda *given: torch.ops.aten.copy_.default(*given),
        "torch.cuda.get_device_capability": lambda *device: (9, 0),
        "torch.cuda.get_device_properties": lambda *device: H100,
        "torch.utils._triton.triton_hash_with_backend": str,
        "torch._inductor.compile_fx._check_triton_bf16_support": mock.Mock(),
        "torch._inductor.fx_passes.joint_graph.constant_fold_uniform_value": mock.Mock(),
        "torch._inductor.fx_passes.joint_graph.lazy_init": mock.Mock(),
        "torch._inductor.fx_passes.post_grad.lazy_init": mock.Mock(),
        "torch._inductor.graph.GraphLowering.compile_to_module": stop,
        "torch._inductor.runtime.hints.DeviceProperties.create": lambda device: properties,
        "torch._inductor.scheduler.has_triton": lambda: True,
    }
    with contextlib.ExitStack() as stack, pytest.raises(Written) as written:
        for name, value in replaced.items():
            stack.enter_context(mock.patch(name, value))
        compiling.compiled(op, *forms.split(describe_call(op, *arguments)))
    return str(written.value)


def meta(*shape):
    return TensorMeta.contiguous(shape, torch.bfloat16, "cuda:0")


@pytest.mark.slow
def test_a_scale_and_its_codes_come_from_exact_divisions():
    source = source_of(ops.dynamic_quant, meta(130, 256), None, None, 0)
    assert "div_rn" in source
    assert " / tmp" not in source
    assert str(1 / 127)[:8] not in source
    assert "'enable_fp_fusion': False" in source
    assert "'disable_ftz': True" in source


@pytest.mark.slow
def test_a_value_is_rounded_before_its_cast_to_fp8():
    source = source_of(ops.quantize_per_tensor_fp8, meta(130, 256), meta(), torch.float8_e5m2)
    assert source.count("@triton.jit") == 1
    assert source.index("copysign(") < source.index(".to(tl.float8e5")
