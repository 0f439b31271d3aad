"""What the table offers, and what it declines."""

import subprocess
import sys

import pytest
import torch

import kitchen
from kitchen.backend import BELOW_TORCH, INVARIANT, Call, TensorMeta, ops
from kitchen_uc.tiles import kernels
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
    assert {k.op for k in table} == {op for op in ops if op.family in ("product", "attention")}
    promises = {(k.name, k.guarantee, k.priority, k.untested, k.devices) for k in table}
    assert promises == {("triton", INVARIANT, BELOW_TORCH + 5, True, ("cuda", "npu"))}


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


def ones(*shape, dtype=torch.float32):
    return torch.ones((), dtype=dtype).expand(shape)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: kitchen.linear(ones(2, 3), ones(4, 3, dtype=torch.float64)), "weight is fp64"),
        (lambda: kitchen.gemm(ones(2, 2), ones(2, 2), out_dtype=torch.float64), "result is fp64"),
        (lambda: kitchen.linear(ones(1, 2**29), ones(1, 2**29)), r"2\^29 rows or columns"),
        (lambda: kitchen.attention(*[ones(1, 1, 1, 8)] * 2, ones(1, 1, 1, 257)), "size 257, more"),
    ],
)
def test_a_limit_is_declined_with_its_reason(call, reason):
    with (
        standing_in("sm_90"),
        kitchen.use(NAME),
        pytest.raises(kitchen.NoKernelError, match=reason),
    ):
        call()
