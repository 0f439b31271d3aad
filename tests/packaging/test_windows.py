"""What can be told about Windows without it: the calls in the source, and our branches for it."""

import ast
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kitchen.cli import main
from kitchen.dispatch import disk, examination

ROOT = Path(__file__).parents[2]
SOURCES = [ROOT / f"kitchen-{name}" / "src" for name in ("core", "cpu", "cuda")]
PLANTED = """
import fcntl, os, signal, sys
from pathlib import Path

def wrong():
    fcntl.flock(0, 0)
    os.kill(os.getuid(), signal.SIGKILL)
    return Path("a").read_text(), open("a"), Path("a").open("w")

def right():
    if sys.platform != "win32":
        os.fork()
    return Path("a").read_text("utf-8"), open("a", "rb"), Path("a").open(encoding="ascii")
"""


def missing_on_windows(paths, cache):
    """The standard library's stubs know what each system has, and mypy follows our guards."""
    options = ["--platform=win32", "--config-file=", "--check-untyped-defs", f"--cache-dir={cache}"]
    options += ["--no-site-packages", "--ignore-missing-imports"]  # Reading torch takes minutes.
    command = [sys.executable, "-m", "mypy", *options, *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return re.findall(
        r'^(.*): error: Module (?:"[\w.]+" )?has no attribute "(\w+)"', done.stdout, re.M
    )


def test_no_call_is_only_for_posix(tmp_path):
    pytest.importorskip("mypy")
    (planted := tmp_path / "planted.py").write_text(PLANTED)
    found = missing_on_windows([*SOURCES, planted], tmp_path / "cache")
    assert [each for each in found if "planted.py" not in each[0]] == []
    assert sorted(name for _, name in found) == ["SIGKILL", "flock", "getuid"]


def lines_that_use_the_code_page(source):
    for call in ast.walk(ast.parse(source)):
        if not isinstance(call, ast.Call) or any(k.arg == "encoding" for k in call.keywords):
            continue
        name = ast.unparse(call.func)
        method = name.rpartition(".")[2]
        if method in ("open", "fdopen") and name != "os.open":
            texts = [getattr(argument, "value", None) for argument in call.args]
            if not any(text in ("rb", "wb", "ab", "xb") for text in texts):
                yield call.lineno
        elif (method, len(call.args)) in (("read_text", 0), ("write_text", 1)):
            yield call.lineno


def test_every_text_file_names_its_encoding():
    assert len(list(lines_that_use_the_code_page(PLANTED))) == 3
    files = [file for folder in SOURCES for file in folder.rglob("*.py")]
    found = [f"{f}:{line}" for f in files for line in lines_that_use_the_code_page(f.read_bytes())]
    assert files
    assert found == []


def test_the_cache_needs_no_fcntl(monkeypatch, tmp_path):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "fcntl", None)
    monkeypatch.setattr(sys, "platform", "win32")
    with disk.locked("test", "key"):
        disk.store("test", "key", b"data")
    assert disk.load("test", "key") == b"data"


def test_a_command_can_print_into_a_pipe_with_a_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert main(["--version"]) == 0
    print("\u6a21", flush=True)
    assert written.getvalue().endswith(b"\\u6a21\n")


@pytest.mark.parametrize(
    ("code", "output", "words", "blameless"),
    [
        (0xC0000005, [], "an access violation", False),
        (3, [], "abort()", False),
        (0xC000013A, [], "Ctrl-C", True),
        (1, [], "was ended with the code 1", True),
        (1, ["Traceback (most recent call last):"], "exited with the code 1", False),
    ],
)
def test_a_kernel_is_blamed_only_for_a_fault(monkeypatch, code, output, words, blameless):
    monkeypatch.setattr(sys, "platform", "win32")
    ending, outside = examination._ending(code, output, request=None)
    assert words in ending
    assert outside == blameless
