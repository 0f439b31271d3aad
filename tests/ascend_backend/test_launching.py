"""The plugin as users have it: compiling, caching and launching, against a stand-in toolkit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kitchen
from ascend_backend.model import build
from kitchen_ascend.runtime import bisheng, npu

pytestmark = pytest.mark.stand_in

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toolkit")
    program = folder / "bisheng"
    program.write_text(f"#!{sys.executable}\n{(HERE / 'toolkit' / 'bisheng.py').read_text()}")
    program.chmod(0o755)
    command = ["c++", "-shared", "-fPIC", HERE / "toolkit" / "ascendcl.cpp", "-Wl,--no-as-needed"]
    subprocess.run([*command, build.model_path(), "-o", folder / "libascendcl.so"], check=True)
    return folder


@pytest.fixture
def run(toolkit, tmp_path):
    """Run Python with the toolkit. Return its output, and the number of times that it compiled."""
    log = toolkit / "compiled.txt"

    def run(*arguments, **changes):
        log.write_text("")
        environment = os.environ | {
            "PATH": f"{toolkit}{os.pathsep}{os.environ['PATH']}",
            "LD_LIBRARY_PATH": str(toolkit),
            "LIBRARY_PATH": str(toolkit),
            "MODEL_HEADERS": str(HERE / "model" / "include"),
            "PYTHONPATH": str(HERE / "stand_in"),
            "KITCHEN_CACHE_DIR": str(tmp_path),
        }
        environment = {name: value for name, value in (environment | changes).items() if value}
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, len(log.read_text().splitlines())

    return run


SCENARIOS = HERE / "toolkit" / "scenarios.py"


def test_streams_errors_and_scratch(run):
    assert run(SCENARIOS, "streams_errors_and_scratch")[1] == 3


def test_a_second_process_starts_warm_and_a_damaged_cache_is_rebuilt(run, tmp_path):
    assert [run(SCENARIOS, "look_up")[1] for _ in range(2)] == [1, 0]
    (entry,) = (tmp_path / "ascend").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run(SCENARIOS, "look_up")[1] == 1


def test_the_compilers_words_reach_the_user(run, toolkit):
    (toolkit / "broken").touch()
    try:
        run(SCENARIOS, "compiler_error")
    finally:
        (toolkit / "broken").unlink()


@pytest.mark.slow
def test_the_first_use_check_guards_the_kernels(run):
    run(SCENARIOS, "first_use", KITCHEN_FIRST_USE=None)


@pytest.mark.slow
def test_one_command_builds_and_checks_every_kernel(run):
    command = ("-m", "kitchen", "check", "--first-use", "ascend.c", "--device", "npu")
    out, compiled = run(*command, KITCHEN_FIRST_USE=None)
    assert compiled == 12 and out.count(" passed ") == 48, out


@pytest.mark.skipif(shutil.which("bisheng"), reason="this machine has CANN's compiler")
def test_without_the_compiler_the_operators_serve_and_the_listing_says_why():
    (info,) = [info for info in kitchen.backends() if info.name == "ascend"]
    assert info.available and bisheng.MISSING in info.description
    x, weight = torch.ones(2, 8, device="npu"), torch.ones(8, device="npu")
    assert kitchen.explain(kitchen.rms_norm, x, weight).kernel == "ascend.torch_npu"
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="bisheng is not on"):
        kitchen.rms_norm(x, weight)


@pytest.mark.parametrize(
    ("chip", "fits"),
    [
        ("Ascend910B4", True),
        ("Ascend910_9391", True),
        ("Ascend910B", False),
        ("Ascend310P3", False),
    ],
)
def test_other_chips_are_declined(chip, fits, monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda device=None: chip)
    monkeypatch.setattr(bisheng, "path", lambda: "bisheng")
    assert npu.obstacle() is None if fits else chip in npu.obstacle()


def test_without_torch_npu_the_listing_says_what_to_install(run):
    listing = "import kitchen, sys; print(*kitchen.backends()); print('torch_npu' in sys.modules)"
    out, _ = run("-c", listing, PYTHONPATH=None)
    assert "torch_npu is not installed; install CANN first" in out and out.endswith("False\n")
