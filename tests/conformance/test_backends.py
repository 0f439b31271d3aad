"""The whole kit on each backend. To run a part of it, use `kitchen check`."""

import os
import subprocess
import sys

import torch

import kitchen.testing

COMPLETE = ("cpu", "reference")


def test_backend_conforms(backend, device):
    report = kitchen.testing.check(backend, device=device, require_samples=backend in COMPLETE)
    report.assert_passed()
    if backend in COMPLETE:
        # On a CPU with matrix instructions, `cpu.vector` is a second name for some calls.
        assert {o.kernel for o in report.outcomes if o.status == "declined"} <= {"cpu.vector"}
    # Other tests define ops without samples, which the reference serves too.
    core = [
        summary
        for summary in report.kernels.values()
        if kitchen.backend.ops[summary.op].reference.__module__.startswith("kitchen.")
    ]
    assert core
    assert [s.op for s in core if not s.passed and not s.declined] == []


def test_activations_conform_where_pytorch_has_only_avx2():
    """PyTorch's erf, exp and tanh differ by instruction set, and some come close to the bounds."""
    filters = [f"reference/{op}/*/*.fp32" for op in ("gelu", "geglu", "silu", "swiglu")]
    code = f"import kitchen.testing as kit; kit.check(*{filters}).assert_passed()"
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        limits["ATEN_CPU_CAPABILITY"] = "avx2"
    subprocess.run([sys.executable, "-c", code], env=os.environ | limits, check=True)
