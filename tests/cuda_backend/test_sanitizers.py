"""The kit passes in the emulator under ASan and UBSan, with the warps in both orders."""

from pathlib import Path

import pytest

from devices import sanitized
from devices.bad_indices import INFERENCE_FAULTS

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.mark.parametrize("order", ["order", "reverse"])
def test_the_kit_and_every_variant_pass(order):
    tests = [f"{HERE}/test_kit.py::test_the_kit_passes"]
    tests += [f"{HERE}/test_same_bits.py::test_every_variant_of_every_kernel"]
    tests += [f"{HERE}/test_device_asserts.py"]
    result = sanitized.run("-m", "pytest", "--slow", "-s", "-k", order, *tests)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    assert f"{2 + len(INFERENCE_FAULTS)} passed" in result.stdout
