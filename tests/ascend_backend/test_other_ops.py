"""The ops that have no Ascend C kernel: the reference serves them, and deterministic mode none."""

import pytest
import torch

import kitchen
import kitchen.testing
from ascend_backend.test_kit import WITHOUT_ASCEND_C
from kitchen.backend import ops
from kitchen.dispatch.meta import dtype_name

# An Ascend 910B has no fp8.
pytestmark = pytest.mark.stand_in


@pytest.mark.parametrize("op", WITHOUT_ASCEND_C)
def test_the_reference_runs_on_the_device(npu, op):
    sample = kitchen.testing.samples_of(ops[op]).valid[0]
    case = f"{sample.name}.{dtype_name(sample.dtypes[0])}"
    kitchen.testing.check(f"reference/{op}/values/{case}", device=npu).assert_passed()


@pytest.mark.parametrize("op", WITHOUT_ASCEND_C)
def test_deterministic_mode_says_that_no_kernel_is_invariant(npu, op):
    sample = kitchen.testing.samples_of(ops[op]).valid[0]
    built = sample.build(sample.dtypes[0])
    arguments = {name: a.to(npu) if torch.is_tensor(a) else a for name, a in built.items()}
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="is not invariant"):
        sample.function(**arguments)
