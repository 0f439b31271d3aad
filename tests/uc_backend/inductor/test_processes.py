"""What a user's process sees: a plugin's op, a warm start, a damaged cache, no compiler."""

import json
import os
import subprocess
import sys

import pytest

PLUGIN = """
import torch
from torch import Tensor
from kitchen.backend import Op, hookimpl, ops

KITCHEN_API = 1
GAIN = {gain}

def softcap(x: Tensor, cap: float) -> Tensor:
    import pluggy  # The digest must be the same in each process, with an import and another op.
    return ops.silu.reference(GAIN * cap * torch.tanh(x.float() / cap)).to(x.dtype)

@hookimpl
def kitchen_ops():
    return [Op("softcap", family="softcap", reference=softcap, check=lambda x, cap: x.dense())]
"""
PROGRAM = """
import json, sys, torch, kitchen, softcaps
x = torch.randn(int(sys.argv[1]), 256)
with kitchen.trace() as calls:
    found = kitchen.backend.ops.softcap.call(x, 2.0)
torch.testing.assert_close(found, softcaps.softcap(x, 2.0))
print(json.dumps([calls[0].backend, "torch._inductor" in sys.modules]))
"""


@pytest.fixture
def run(tmp_path):
    """Run Python beside an installed plugin, and return what it prints."""
    metadata = tmp_path / "softcaps-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: softcaps\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kitchen]\nsoftcaps = softcaps\n")

    def run(*arguments, gain=1, **variables):
        (tmp_path / "softcaps.py").write_text(PLUGIN.format(gain=gain))
        variables |= {"PYTHONPATH": str(tmp_path), "KITCHEN_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_a_plugins_op_is_compiled_once_and_again_if_damaged_or_edited(run, tmp_path):
    def served(rows, **changes):
        """Return the backend, and whether Inductor was needed."""
        return json.loads(run("-c", PROGRAM, rows, **changes))

    assert served(256) == ["uc", True]
    assert served(3) == ["uc", False]
    assert served(3, gain=2) == ["reference", False]
    assert served(3, TORCHINDUCTOR_NAN_ASSERTS="1") == ["reference", False]
    (entry,) = (tmp_path / "cache" / "inductor").iterdir()
    entry.write_bytes(entry.read_bytes()[:-5000])
    assert served(300) == ["uc", True]
    assert served(300) == ["uc", False]


LATE = """
import threading, torch, kitchen
def late():
    threading.main_thread().join()
    print(kitchen.rms_norm(torch.full((512, 256), 9.0)).mean().round().item())
kitchen.rms_norm(torch.ones(1, 8))
threading.Thread(target=late).start()
"""


def test_a_thread_that_outlives_the_main_one_is_served(run):
    assert run("-c", LATE) == "1.0\n"


BY_NAME = """
import pytest, torch, kitchen
x = torch.ones(512, 256)
assert kitchen.explain(kitchen.rms_norm, x).backend == "reference"
with kitchen.use("uc"), pytest.raises(kitchen.NoKernelError) as refusal:
    kitchen.rms_norm(x)
print(refusal.value)
"""


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("absent++", "'absent++' is not installed; install it"), ("false", "cannot compile C++20")],
)
def test_without_a_working_compiler_the_reason_is_clear(run, compiler, reason):
    assert reason in run("-c", BY_NAME, CXX=compiler)
