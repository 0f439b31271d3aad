"""What the sdists and wheels hold, and what the tools of the trade say of them."""

import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.utils import parse_wheel_filename

import kitchen

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NAMES = ("core", "cpu", "cuda", "ascend", "uc")
each_package = pytest.mark.parametrize("name", NAMES)


def wheel_of(release, name):
    (wheel,) = release.glob(f"kitchen_{name}-{kitchen.__version__}-*.whl")
    return wheel


def test_there_is_one_sdist_and_one_wheel_of_each_package(release):
    assert {path.name for path in ROOT.glob("kitchen-*")} == {f"kitchen-{name}" for name in NAMES}
    sdists = {release / f"kitchen_{name}-{kitchen.__version__}.tar.gz" for name in NAMES}
    assert set(release.iterdir()) == sdists | {wheel_of(release, name) for name in NAMES}


@each_package
def test_only_cpu_is_not_pure_and_it_has_the_stable_abi(release, name):
    *_, tags = parse_wheel_filename(wheel_of(release, name).name)
    expected = ("cp311", "abi3", False) if name == "cpu" else ("py3", "none", True)
    assert {(tag.interpreter, tag.abi, tag.platform == "any") for tag in tags} == {expected}


@each_package
def test_a_wheel_holds_its_sources_and_nothing_else(release, run, name):
    source = ROOT / f"kitchen-{name}" / "src"
    expected = set(run("git", "ls-files", "-co", "--exclude-standard", cwd=source).splitlines())
    for link in [file for file in expected if (source / file).is_symlink()]:
        expected ^= {link, *(f"{link}/{path.name}" for path in (source / link).iterdir())}
    if name == "cpu":
        expected.add("kitchen_cpu/_native.abi3.so")
    with zipfile.ZipFile(wheel_of(release, name)) as wheel:
        found = {file for file in wheel.namelist() if ".dist-info/" not in file and file[-1] != "/"}
    assert found == expected
    assert f"kitchen_{name}/py.typed".replace("_core", "") in found


@each_package
def test_an_sdist_has_no_link_and_nothing_that_was_built(release, name):
    with tarfile.open(release / f"kitchen_{name}-{kitchen.__version__}.tar.gz") as sdist:
        assert [each.name for each in sdist if not (each.isfile() or each.isdir())] == []
        assert [each for each in sdist.getnames() if each.endswith((".so", ".o", ".pyc"))] == []


@each_package
def test_the_metadata_is_valid_and_full(release, name):
    file = f"kitchen_{name}-{kitchen.__version__}.dist-info/METADATA"
    metadata = Metadata.from_email(zipfile.Path(wheel_of(release, name), file).read_bytes())
    assert all((metadata.summary, metadata.description, metadata.keywords))
    assert {"Typing :: Typed", "Programming Language :: Python :: 3.11"} <= {*metadata.classifiers}
    assert list(metadata.requires_python.filter(["3.10", "3.11"])) == ["3.11"]
    assert ("torch" if name == "core" else "kitchen-core") in {
        r.name for r in metadata.requires_dist
    }


def test_twine_accepts_every_file(release, run):
    run(sys.executable, "-m", "twine", "check", "--strict", *release.iterdir(), cwd=release)


def test_the_native_module_uses_only_the_stable_abi(release, run):
    run(sys.executable, "-m", "abi3audit", "--strict", wheel_of(release, "cpu"), cwd=release)


def test_auditwheel_agrees_with_the_tag_and_had_no_library_to_bring(release, run):
    wheel = wheel_of(release, "cpu")
    verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel, cwd=release).split())
    tag = verdict.partition('is consistent with the following platform tag: "')[2].partition('"')[0]
    assert tag.startswith("manylinux")
    assert tag in wheel.name


@pytest.mark.parametrize(
    ("platform", "architectures", "builds"),
    [
        ("linux", "x86_64,aarch64", {"cp311-manylinux_x86_64", "cp311-manylinux_aarch64"}),
        ("macos", "all", {"cp311-macosx_arm64"}),
        ("windows", "all", {"cp311-win_amd64"}),
    ],
)
def test_cibuildwheel_reads_its_settings(run, platform, architectures, builds):
    options = ("--print-build-identifiers", "--platform", platform, "--archs", architectures)
    found = run(sys.executable, "-m", "cibuildwheel", *options, "kitchen-cpu", cwd=ROOT)
    assert set(found.split()) == builds
