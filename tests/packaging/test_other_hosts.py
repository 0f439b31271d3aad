"""kitchen-cpu on a processor without AVX, and from another compiler."""

import platform
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

#: It has SSE4.2, and no AVX of any kind.
OLD_CPU = ("qemu-x86_64", "-cpu", "Nehalem")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs this host's Python")


@on_x86
def test_the_emulated_cpu_refuses_avx(tmp_path, run):
    (tmp_path / "main.cpp").write_text('int main() { asm("vzeroupper"); }')
    run("c++", "main.cpp", "-o", "avx", cwd=tmp_path)
    run("qemu-x86_64", "-cpu", "Haswell", "avx", cwd=tmp_path)
    assert subprocess.run([*OLD_CPU, "avx"], cwd=tmp_path).returncode == -signal.SIGILL


@on_x86
def test_the_wheel_gives_the_hosts_bits_without_avx(installed, tmp_path, run):
    script = shutil.copy(Path(__file__).with_name("repeat_elsewhere.py"), tmp_path)
    python = installed.folder / "bin" / "python"
    run(python, script, "record", "calls.pt", cwd=tmp_path)
    assert run(*OLD_CPU, python, script, "repeat", "calls.pt", cwd=tmp_path) == "generic kernels\n"


def test_clang_builds_the_sdist_without_a_warning_and_gives_the_recorded_bits(fresh, release):
    fresh.install(*release.glob("kitchen_core-*.whl"))
    (sdist,) = release.glob("kitchen_cpu-*.tar.gz")
    # Stripping would remove the compiler's name.
    options = ("--no-cache-dir", "-Cbuild-dir=build", "-Cinstall.strip=false")
    fresh.run("pip", "install", *options, sdist, CXX="clang++", CXXFLAGS="-Werror")
    (library,) = fresh.folder.glob("lib/*/site-packages/kitchen_cpu/*.so")
    assert b"clang version" in library.read_bytes()
    assert "generic kernels" not in fresh.run("kitchen", "list")
    fresh.run("kitchen", "check", "cpu", "--require-samples", "--check", "portable")
