"""Fresh environments and clones outside the checkout, and the files of a release."""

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

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    # These could point the fresh environment, or the fresh repository, back at the checkout.
    hidden = ("KITCHEN_", "PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session", name="run")
def run_as_a_fixture():
    """The library `packaging` hides this folder, so its modules cannot import one another."""
    return run


class Environment:
    def __init__(self, folder, torch_only):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
        (site,) = folder.glob("lib/python*/site-packages")
        (site / "torch.pth").write_text(f"{torch_only}\n")

    def run(self, program, *arguments, **variables):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, **variables)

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


@pytest.fixture(scope="session")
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


def copy_of_the_tree(folder):
    """What a clone would hold if the working tree were committed."""
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
        if name and os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


@pytest.fixture
def clone(tmp_path):
    return copy_of_the_tree(tmp_path / "clone")


@pytest.fixture
def fresh(tmp_path, torch_only):
    return Environment(tmp_path / "environment", torch_only)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder of sdists and wheels. KITCHEN_TEST_DIST names one that is built already."""
    if built := os.environ.get("KITCHEN_TEST_DIST"):
        return Path(built).resolve()
    folder = tmp_path_factory.mktemp("dist")
    source = copy_of_the_tree(tmp_path_factory.mktemp("clone"))
    run(sys.executable, "tools/build_distributions.py", folder, cwd=source)
    shutil.rmtree(source)
    return folder


@pytest.fixture(scope="session")
def installed(tmp_path_factory, torch_only, release):
    """An environment with all five wheels."""
    environment = Environment(tmp_path_factory.mktemp("wheels") / "environment", torch_only)
    environment.install(*release.glob("*.whl"))
    return environment
