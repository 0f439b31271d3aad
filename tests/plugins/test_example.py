"""examples/kitchen-acme is the package of docs/backends.md, and does what that page says."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path
from xml.etree import ElementTree

import pytest

from plugins import guide

PROGRAMS = ("python", "pip", "pytest", "kitchen")


class Vendor:
    """A folder outside the checkout, and a virtual environment that adds to the running one."""

    def __init__(self, root):
        self.folder = root / "kitchen-acme"
        self.folder.mkdir()
        venv.create(root / "venv", symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", {"base": root / "venv"})
        inherited = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        Path(paths["purelib"], "inherited.pth").write_text(inherited)
        self._python = Path(paths["scripts"], "python")
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("KITCHEN_", "PYTEST_"))
        } | {"KITCHEN_TUNING": "off", "KITCHEN_CACHE_DIR": str(root / "cache")}

    def run(self, command, code=0):
        program, *arguments = shlex.split(command)
        assert program in PROGRAMS
        if program == "pip":
            arguments += ["--no-index", "--no-build-isolation"]
        module = [] if program == "python" else ["-m", program]
        done = subprocess.run(
            # With -P, the package is found only if it has been installed.
            [self._python, "-P", *module, *arguments],
            cwd=self.folder,
            env=self._environment,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        assert done.returncode == code, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout


@pytest.fixture
def vendor(tmp_path):
    return Vendor(tmp_path)


@pytest.fixture
def installed(vendor):
    """The vendor, with the example installed as a wheel."""
    shutil.copytree(guide.EXAMPLE, vendor.folder, dirs_exist_ok=True)
    vendor.run("pip install .")
    return vendor


def sources(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text()
        for path in folder.rglob("*")
        if path.suffix in (".py", ".toml")
    }


def outline(text):
    """Counts and the widths of columns change with the kit's samples. The words must not."""
    return re.sub(r"\d[\d.]*", "0", " ".join(text.split()))


def test_the_guides_blocks_add_up_to_the_example(tmp_path):
    for block in guide.blocks():
        assert block.title or block.language in ("sh", "console", "pycon"), "nothing runs it"
        if block.title:
            block.write(tmp_path)
    assert sources(tmp_path) == sources(guide.EXAMPLE) != {}


def test_the_installed_example_is_listed_and_gives_the_formulas(installed):
    (installed.folder / "use.py").write_text("""
import math

import pytest
import torch

import kitchen
import kitchen.testing

assert (kitchen.backends()[0].name, kitchen.backends()[0].available) == ("acme", True)
from kitchen_acme.capping import softcap

values = [-40.0, -3.0, -0.5, 0.0, 0.25, 1.0, 7.0, 90.0]
x = torch.tensor(values)
with kitchen.trace() as calls:
    assert softcap(x).tolist() == pytest.approx([30 * math.tanh(v / 30) for v in values])
    gated = kitchen.swiglu(x, x).tolist()
assert gated == pytest.approx([v * v / (1 + math.exp(-v)) for v in values])
assert [call.backend for call in calls] == ["acme", "acme"]
kitchen.testing.check("acme/softcap/values", "acme/softcap/gradients").assert_passed()
print("done")
""")
    assert installed.run("python use.py") == "done\n"


@pytest.mark.slow
def test_a_vendor_can_follow_the_guide(vendor):
    for block in guide.blocks():
        if block.title:
            block.write(vendor.folder)
        elif block.language == "pycon":
            (vendor.folder / "session.txt").write_text(block.text)
            assert "\n0 tests in" not in vendor.run("python -m doctest -v session.txt")
        else:
            assert block.commands()
            for command, shown in block.commands():
                printed = [outline(line) for line in vendor.run(command).splitlines()]
                for line in shown:
                    assert any(found.startswith(outline(line)) for found in printed), printed
    texts = list(ElementTree.parse(vendor.folder / "acme.svg").getroot().itertext())
    assert "swiglu 512x12288" in texts
    assert "served by acme" in " ".join(" ".join(texts).split())  # The line may wrap.


@pytest.mark.slow
def test_the_examples_own_test_fails_for_a_kernel_that_rounds_twice(installed):
    plugin = installed.folder / "kitchen_acme/__init__.py"
    plugin.write_text(plugin.read_text().replace("gate.float(), up.float()", "gate, up"))
    installed.run("pip install .")
    printed = installed.run("pytest -q", code=1)
    failure = re.search(r"acme/swiglu/values/\S+", printed)[0]
    assert "1 failed" in installed.run(f"kitchen check {failure}", code=1)
