"""Fixtures that run the command, and that add a backend for one test."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from kitchen.backend import Backend, hookimpl, register, unregister
from kitchen.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def line(self, start):
        """Return the one line of a table that starts like this, with single spaces."""
        lines = [" ".join(line.split()) for line in self.out.splitlines()]
        (found,) = [line for line in lines if f"{line} ".startswith(f"{start} ")]
        return found


@pytest.fixture
def command(capsys, monkeypatch):
    """`command("list", "--json")` runs the command in this process."""
    for name in ("COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*argv):
        code = main(argv)
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def start(tmp_path):
    """`start("list", KITCHEN_DISABLE="torch")` starts `python -m kitchen` in a new process."""

    def run(*argv, stdout=subprocess.PIPE, **environment):
        return subprocess.Popen(
            [sys.executable, "-m", "kitchen", *argv],
            env={**os.environ, **environment},
            cwd=tmp_path,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )

    return run


@pytest.fixture
def add_backend():
    """`add_backend(name, *kernels, **fields)` registers a backend that outranks the others."""
    names = []

    def add(name, *kernels, devices=("cpu",), **fields):
        declared = Backend(name, devices=devices, priority=900, kernels=lambda: kernels, **fields)
        members = {"KITCHEN_API": 1, "kitchen_backend": staticmethod(hookimpl(lambda: declared))}
        register(type(name, (), members), name)
        names.append(name)

    yield add
    for name in names:
        unregister(name)
