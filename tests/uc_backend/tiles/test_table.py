"""What the table offers, and what it declines."""

import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

import kitchen
from kitchen.backend import BELOW_TORCH, INVARIANT, PORTABLE, Call, TensorMeta, ops
from kitchen.dispatch.explain import describe_call
from kitchen_uc.tiles import kernels
from uc_backend.tiles import calls
from uc_backend.tiles.stand_in import NAME, standing_in

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
from kitchen.dispatch.explain import describe_call
from kitchen_uc.tiles import kernels
call = describe_call(kernels.ops.linear, torch.ones(2, 3), torch.ones(4, 3), None, None, 8)
print([k.accepts.decline(call) for k in kernels.table(("cuda",)) if k.op is call.op])
"""


def test_whole_families_are_served():
    table = kernels.table(("cuda", "npu"))
    families = {
        "product": (INVARIANT, INVARIANT),
        "attention": (INVARIANT, INVARIANT),
        "int8_attention": (INVARIANT, INVARIANT),
        "int8_product": (PORTABLE, INVARIANT),
        "cache": (PORTABLE, PORTABLE),
    }
    assert {(k.op, k.devices, k.guarantee) for k in table} == {
        (op, (device,), guarantee)
        for op in ops
        if op.family in families
        for device, guarantee in zip(("cuda", "npu"), families[op.family], strict=True)
    }
    assert {(k.name, k.priority, k.untested) for k in table} == {("triton", BELOW_TORCH + 5, True)}


def test_the_table_and_its_predicates_need_no_triton():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert done.stdout == "[None]\n", done.stderr


def test_without_a_c_compiler_a_gpu_is_declined_with_the_reason(monkeypatch):
    meta = TensorMeta.contiguous((2, 2), torch.float32, "cuda:0")
    call = Call(ops.linear, (meta, meta, None), (None, 8))
    (kernel,) = (kernel for kernel in kernels.table(("cuda",)) if kernel.op is call.op)
    assert kernel.accepts.decline(call) is None
    monkeypatch.setenv("CC", "absent")
    assert "the C compiler 'absent' is not installed" in kernel.accepts.decline(call)


@pytest.mark.parametrize(("device", "declined"), [("cuda", False), ("npu", True)])
def test_only_an_npu_declines_int8_heads_over_256(device, declined):
    meta = TensorMeta.contiguous((1, 1, 2, 257), torch.bfloat16, "cpu")
    meta = meta._replace(device=types.SimpleNamespace(type=device))
    call = Call(ops.int8_attention, (meta, meta, meta, None), (None,))
    (kernel,) = (kernel for kernel in kernels.table((device,)) if kernel.op is call.op)
    with mock.patch.object(kernels.toolchains, "missing", return_value=None):
        assert ("more than 256" in str(kernel.accepts.decline(call))) == declined


@pytest.mark.parametrize("device", ["cuda", "npu"])
@pytest.mark.parametrize("fits", [False, True])
def test_only_an_npu_declines_the_attention_that_its_memory_cannot_hold(device, fits):
    there = types.SimpleNamespace(type=device)
    cases = calls.WITHIN_AN_NPU if fits else calls.BEYOND_AN_NPU
    for function, arguments, options in cases.values():
        call = describe_call(function, *arguments, **options)
        call = Call(
            call.op, tuple(m and m._replace(device=there) for m in call.tensors), call.scalars
        )
        (kernel,) = (kernel for kernel in kernels.table((device,)) if kernel.op is call.op)
        with mock.patch.object(kernels.toolchains, "missing", return_value=None):
            assert (kernel.accepts.decline(call) is None) == (fits or device == "cuda")


def ones(*shape, dtype=torch.float32):
    return torch.ones((), dtype=dtype).expand(shape)


def paged(v_cache, width):
    table, k_cache = ones(1, width, dtype=torch.int32), ones(*v_cache.shape[:3], 8)
    return kitchen.paged_attention(ones(1, 1, 8), k_cache, v_cache, table * 0, table[:, 0])


def rotated(group):
    weight = ones(1, group // 2, dtype=torch.int8), ones(1)
    return kitchen.quant.convrot_w4a4_linear(ones(1, group), *weight, convrot_groupsize=group)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: kitchen.linear(ones(2, 3), ones(4, 3, dtype=torch.float64)), "weight is fp64"),
        (lambda: kitchen.gemm(ones(2, 2), ones(2, 2), out_dtype=torch.float64), "result is fp64"),
        (lambda: kitchen.linear(ones(1, 2**29), ones(1, 2**29)), r"2\^29 rows or columns"),
        (lambda: kitchen.attention(*[ones(1, 1, 1, 8)] * 2, ones(1, 1, 1, 257)), "size 257, more"),
        (lambda: paged(ones(1, 1, 1, 257), 1), "v_cache has the head size 257"),
        (lambda: paged(ones(1, 2**15, 1, 8), 2**14), r"which is 2\^29 or more"),
        (lambda: rotated(4096), "convrot_groupsize is 4096, more than 1024"),
    ],
)
def test_a_limit_is_declined_with_its_reason(call, reason):
    with (
        standing_in("sm_90"),
        kitchen.use(NAME),
        pytest.raises(kitchen.NoKernelError, match=reason),
    ):
        call()
