"""The example of policy-gradient training, on the real model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "policy_gradient.py"


@pytest.mark.slow
@pytest.mark.network
def test_every_importance_ratio_is_exactly_one():
    pytest.importorskip("transformers")
    done = subprocess.run([sys.executable, EXAMPLE, "--steps", "2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"gradient norm (\S+)  importance ratio (\S+) to (\S+) over", done.stdout)
    assert [step[1:] for step in steps] == [("1.0", "1.0")] * 2
    assert all(float(step[0]) > 0 for step in steps)
