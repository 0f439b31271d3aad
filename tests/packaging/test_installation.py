"""Each way of installing Kitchen, into a fresh virtual environment outside the checkout."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# The shared headers are a link in the checkout, and must be files in a package.
HEADERS = """
from kitchen_{}.runtime import function
print(*function.headers())
"""


def assert_has_its_sources(environment, name):
    needed = {f"kitchen/{path.name}" for path in ROOT.glob("include/kitchen/*")}
    needed |= {path.name for path in ROOT.glob(f"kitchen-{name}/src/*/csrc/*.*")}
    assert set(environment.run("python", "-c", HEADERS.format(name)).split()) == needed


def test_the_core_runs_alone_and_installing_cpu_changes_the_choice(fresh, clone):
    fresh.install(clone / "kitchen-core")
    assert fresh.backends_that_serve() == {"reference", "torch"}
    fresh.install(clone / "kitchen-cpu")
    shutil.rmtree(clone)
    assert fresh.backends_that_serve() == {"cpu"}


def test_a_git_url(fresh, clone, run):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run("git", "init", cwd=clone)
    run("git", "add", "--all", cwd=clone)
    run("git", *author, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=clone)
    fresh.install(*(f"git+{clone.as_uri()}#subdirectory=kitchen-{n}" for n in ("core", "cpu")))
    shutil.rmtree(clone)
    assert fresh.backends_that_serve() == {"cpu"}


def test_the_backends_of_devices_bring_their_sources_from_a_folder(fresh, clone):
    fresh.install(*(clone / f"kitchen-{name}" for name in ("core", "cuda", "ascend")))
    shutil.rmtree(clone)
    for name in ("cuda", "ascend"):
        assert_has_its_sources(fresh, name)
    assert fresh.backends_that_serve() == {"reference", "torch"}


def test_cuda_installs_from_a_clone_whose_links_are_files_as_on_windows(fresh, clone):
    link = clone / "kitchen-cuda/src/kitchen_cuda/csrc/kitchen"
    target = link.readlink()
    link.unlink()
    link.write_text(str(target))
    with pytest.raises(AssertionError, match=r"clone with `-c core\.symlinks=true`"):
        fresh.install("--no-deps", "--editable", clone / "kitchen-cuda")
    fresh.install(clone / "kitchen-core", clone / "kitchen-cuda")
    shutil.rmtree(clone)
    assert_has_its_sources(fresh, "cuda")


def test_the_five_wheels_work_together_without_a_device(installed):
    assert installed.backends_that_serve() == {"cpu"}
    listed = installed.run("kitchen", "list")
    assert [
        name for name in ("cpu", "cuda", "ascend", "uc") if f"kitchen-{name}" not in listed
    ] == []
    assert "broken" not in listed
    for name in ("cuda", "ascend"):
        assert_has_its_sources(installed, name)


def test_uc_compiles_from_its_wheel(installed):
    script = "import torch, kitchen\nwith kitchen.use('uc'): print(kitchen.rms_norm(torch.ones(2)))"
    assert installed.run("python", "-c", script) == "tensor([1.0000, 1.0000])\n"
