"""Each way of installing Kitchen, into a fresh virtual environment outside the checkout."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from kitchen.backend import ops

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("kitchen-core", "kitchen-cpu")


def run(*command, cwd):
    # These could point the fresh environment, or the fresh repository, back at the checkout.
    hidden = ("KITCHEN_", "PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def torch_only(tmp_path_factory):
    """Links to torch and what it requires. Anything else must come from Kitchen's own metadata."""
    folder = tmp_path_factory.mktemp("torch")
    pending, linked = [Requirement("torch")], set()
    while pending:
        wanted = pending.pop()
        if str(wanted) in linked:
            continue
        linked.add(str(wanted))
        distribution = importlib.metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
        pending += [
            needed
            for needed in map(Requirement, distribution.requires or ())
            if not needed.marker
            or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras))
        ]
    return folder


@pytest.fixture
def clone(tmp_path):
    """What a clone would hold if the working tree were committed."""
    folder = tmp_path / "clone"
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if name and os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


class Environment:
    def __init__(self, folder, torch_only):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
        (site,) = folder.glob("lib/python*/site-packages")
        (site / "torch.pth").write_text(f"{torch_only}\n")

    def run(self, program, *arguments):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder)

    def install(self, *sources):
        self.run("pip", "install", *sources)

    def backends_that_serve(self):
        """Use every function, and the command. Return the backends that did the work."""
        script = shutil.copy(Path(__file__).with_name("use_everything.py"), self.folder)
        report = json.loads(self.run("python", script))
        assert Path(report["file"]).resolve().is_relative_to(self.folder.resolve())
        assert set(report["served"]) == {name for op in ops for name in op.functions}
        assert all(report["served"].values())
        root_mean_square = 12.5**0.5
        assert report["y"] == pytest.approx([3 / root_mean_square, 4 / root_mean_square])
        slopes = [0.64 / root_mean_square, -0.48 / root_mean_square]
        assert report["gradient"] == pytest.approx(slopes, rel=1e-5)
        assert "reference" in self.run("kitchen", "list")
        return {backend for backends in report["served"].values() for backend in backends}


@pytest.fixture
def fresh(tmp_path, torch_only):
    return Environment(tmp_path / "environment", torch_only)


def test_the_core_runs_alone_and_installing_cpu_changes_the_choice(fresh, clone):
    fresh.install(clone / "kitchen-core")
    assert fresh.backends_that_serve() == {"reference", "torch"}
    fresh.install(clone / "kitchen-cpu")
    shutil.rmtree(clone)
    assert fresh.backends_that_serve() == {"cpu"}


def test_wheels_built_from_the_sdists(fresh, clone, tmp_path):
    sdists, wheels = tmp_path / "sdists", tmp_path / "wheels"
    for package in PACKAGES:
        run(sys.executable, "-m", "build", "--sdist", "--outdir", sdists, package, cwd=clone)
    shutil.rmtree(clone)
    fresh.run("pip", "wheel", "--no-deps", "--wheel-dir", wheels, *sdists.iterdir())
    fresh.install(*wheels.iterdir())
    assert fresh.backends_that_serve() == {"cpu"}


def test_a_git_url(fresh, clone):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run("git", "init", cwd=clone)
    run("git", "add", "--all", cwd=clone)
    run("git", *author, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=clone)
    fresh.install(*(f"git+{clone.as_uri()}#subdirectory={package}" for package in PACKAGES))
    shutil.rmtree(clone)
    assert fresh.backends_that_serve() == {"cpu"}


# The shared headers are a link in the checkout, and must be files in a package.
HEADERS = """
from kitchen_{}.runtime import function
print(*function.headers())
"""


@pytest.mark.parametrize("through_sdist", [False, True])
@pytest.mark.parametrize("name", ["cuda", "ascend"])
def test_a_backend_brings_its_sources_and_needs_no_device(
    name, through_sdist, fresh, clone, tmp_path
):
    source = clone / f"kitchen-{name}"
    if through_sdist:
        run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, source, cwd=clone)
        (source,) = tmp_path.glob("*.tar.gz")
    fresh.install(clone / "kitchen-core", source)
    needed = {f"kitchen/{path.name}" for path in clone.glob("include/kitchen/*")}
    needed |= {path.name for path in clone.glob(f"kitchen-{name}/src/*/csrc/*.*")}
    shutil.rmtree(clone)
    assert set(fresh.run("python", "-c", HEADERS.format(name)).split()) == needed
    assert fresh.backends_that_serve() == {"reference", "torch"}
    assert name in fresh.run("kitchen", "list")


def test_uc_compiles_from_its_sdist(fresh, clone, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, "kitchen-uc", cwd=clone)
    fresh.install(clone / "kitchen-core", *tmp_path.glob("*.tar.gz"))
    shutil.rmtree(clone)
    script = "import torch, kitchen\nwith kitchen.use('uc'): print(kitchen.rms_norm(torch.ones(2)))"
    assert fresh.run("python", "-c", script) == "tensor([1.0000, 1.0000])\n"
