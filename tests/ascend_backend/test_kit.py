"""The conformance kit on the Ascend C kernels, in the CPU model."""

from pathlib import Path

import pytest

import kitchen.testing
from devices import sanitized
from kitchen.backend import PORTABLE, ops
from kitchen.testing.checks import CHECKS

pytestmark = pytest.mark.stand_in

_FAMILIES = (
    "quant",
    "int8_product",
    "block_product",
    "cache",
    "int8_attention",
    "vocabulary",
    "binned",
)
WITHOUT_ASCEND_C = [op.name for op in ops if op.family in _FAMILIES]
WITHOUT_ASCEND_C += ["paged_attention", "decode_attention"]
CORE = {op.name for op in ops if op.reference.__module__.startswith("kitchen.")}
CORE -= {*WITHOUT_ASCEND_C}
ON_THE_CUBE = ["linear", "gemm", "linear_logp"]
ON_VECTORS = sorted(op for op in CORE - {*ON_THE_CUBE} if ops[op].samples)


def passes(emulated, emulator, checks, chosen=(), **changes):
    """Return the ops that were served."""
    with emulator.registered(**changes):
        report = kitchen.testing.check(emulated.NAME, checks=checks, ops=chosen)
    report.assert_passed()
    assert report.counts["declined"] == 0
    return {summary.op for summary in report.kernels.values() if summary.passed}


def test_the_vector_kernels_give_the_portable_digests_and_products_their_values(emulated):
    """The model has IEEE arithmetic, so this shows the order. Only hardware can show the bits."""
    emulator = emulated.Emulator(vector_cores=3, cube_cores=2)
    served = passes(emulated, emulator, ["portable"], ON_VECTORS, guarantee=PORTABLE)
    served |= passes(emulated, emulator, ["values", "gradients"], ON_THE_CUBE)
    assert served == CORE
    assert emulator.never_launched() == []


def test_the_products_are_invariant(emulated):
    assert passes(emulated, emulated.Emulator(), ["invariant"], ON_THE_CUBE) > {*ON_THE_CUBE}


def test_range_reductions_do_not_need_a_fused_multiply_add(emulated):
    chosen = ["silu", "swiglu", "gelu", "rotary_tables"]
    assert passes(emulated, emulated.Emulator(fused=False), ["values", "gradients"], chosen)


@pytest.mark.slow
def test_the_rest_of_the_kit_passes(emulated):
    """With the blocks in reverse. `opcheck` tests PyTorch's side, which all backends share."""
    checks = [name for name in CHECKS if name not in ("opcheck", "portable", "values", "gradients")]
    assert passes(emulated, emulated.Emulator(reverse=True), checks) == CORE


@pytest.mark.slow
def test_values_and_gradients_under_the_sanitizers():
    script = "from ascend_backend import emulator, test_kit as t; emulator.build_everything();"
    script += "own = emulator.Emulator(vector_cores=7, cube_cores=5);"
    script += "assert t.passes(emulator, own, ['values', 'gradients', 'in_place']) == t.CORE"
    result = sanitized.run("-c", script)
    assert result.returncode == 0, result.stderr[-6000:]


@pytest.mark.slow
def test_seeded_calls_under_the_sanitizers():
    """ASan cannot reserve the memory of tensors that reach past 32 bits."""
    tests = [Path(__file__).with_name(name) for name in ("test_same_bits.py", "test_edges.py")]
    result = sanitized.run("-m", "pytest", "-s", "-k", "not past_32_bits", *tests)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]


@pytest.mark.slow
def test_the_sanitizers_see_a_read_past_the_end():
    bug = ("embedding.h", "Matrix::of(call.weight, id)", "Matrix::of(call.weight, id).at(0, 1)")
    script = f"""
import torch, kitchen
from ascend_backend.emulator import Emulator
with Emulator(edits=({bug},)).used():
    kitchen.embedding(torch.tensor([1]), torch.ones(2, 16))
"""
    assert "heap-buffer-overflow" in sanitized.run("-c", script).stderr
