"""Real distributions, installed with pip and found through their entry points."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
INPUT = [-1.0, 0.5, 2.0]


def run(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KITCHEN_")}
    environment["KITCHEN_TUNING"] = "off"
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds all four plugins. It is built with this environment's hatchling."""
    folder = tmp_path_factory.mktemp("plugins")
    sources = shutil.copytree(HERE / "distributions", folder / "sources")
    options = ["--no-index", "--no-build-isolation", "--no-deps", "--target", folder / "site"]
    run("-m", "pip", "install", *options, *sources.iterdir())
    return str(folder / "site")


@pytest.fixture(scope="module")
def seen(site):
    return json.loads(run(HERE / "observe.py", PYTHONPATH=site))


@pytest.fixture(scope="module")
def seen_with_two_disabled(site):
    return json.loads(run(HERE / "observe.py", PYTHONPATH=site, KITCHEN_DISABLE="speedy,crashing"))


def test_importing_kitchen_imports_no_plugin(seen):
    assert seen["modules after import"] == []


def test_a_third_party_backend_wins_by_priority(seen):
    assert seen["silu"]["backends"] == ["speedy"]
    assert seen["silu"]["result"] == pytest.approx([x / (1 + math.exp(-x)) for x in INPUT])


def test_what_it_declines_goes_to_another_backend(seen):
    assert seen["silu in fp64"]["backends"] == ["reference"]


def test_it_is_listed_with_its_distribution(seen):
    expected = {"status": "available", "distribution": "kitchen-speedy", "version": "1.2.3"}
    assert expected.items() <= seen["plugins"]["speedy"].items()


def test_the_op_that_it_defines_runs_on_the_reference(seen):
    assert seen["new op"] == {"result": [x**3 for x in INPUT], "backends": ["reference"]}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("crashing", "OSError: libcrashing.so"), ("futuristic", "its KITCHEN_API is 999")],
)
def test_a_broken_plugin_is_reported_with_its_cause_and_warns_once(seen, name, cause):
    assert seen["plugins"][name]["status"] == "broken"
    assert cause in seen["plugins"][name]["reason"]
    assert sum(name in warning and cause in warning for warning in seen["warnings"]) == 1
    assert seen["by name"][name]["error"].startswith("NoKernelError")
    assert cause in seen["by name"][name]["error"]


def test_broken_plugins_leave_the_rest_working(seen):
    default = "cpu" if "cpu" in seen["plugins"] else "reference"
    root_mean_square = math.sqrt(sum(x * x for x in INPUT) / 3 + 1e-6)
    assert seen["rms_norm"]["backends"] == [default]
    assert seen["rms_norm"]["result"] == pytest.approx([x / root_mean_square for x in INPUT])
    broken = [name for name, info in seen["plugins"].items() if info["status"] == "broken"]
    assert broken == ["crashing", "futuristic"]


def test_a_kernels_error_reaches_the_caller_with_the_op_and_the_backend(seen):
    assert seen["gelu"]["backends"] == ["faulty"]
    assert seen["gelu"]["error"].startswith(
        "FloatingPointError: the accelerator overflowed [in kernel 'faulty' for gelu"
    )


def test_kitchen_disable_keeps_a_plugin_from_being_imported(seen, seen_with_two_disabled):
    disabled = seen_with_two_disabled
    assert set(seen["modules"]) - set(disabled["modules"]) == {"kitchen_speedy"}
    assert [warning for warning in disabled["warnings"] if "crashing" in warning] == []
    assert disabled["silu"]["backends"] in (["cpu"], ["torch"])
    for name in ("speedy", "crashing"):
        assert disabled["plugins"][name]["status"] == "disabled"
        assert "KITCHEN_DISABLE" in disabled["by name"][name]["error"]
