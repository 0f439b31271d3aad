"""Gives these tests an `npu` device: the stand-in, or with `--device npu` a real one.

The stand-in takes over the process. So when pytest is asked for more than this folder, the folder
is one test, which runs it in a child.

Where the real torch_npu is installed and no NPU is asked for, only `schema` runs.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent
STAND_IN = FOLDER / "stand_in"
SCHEMA = FOLDER / "schema"


def has_real_torch_npu():
    found = importlib.util.find_spec("torch_npu")
    return found is not None and not Path(found.origin).is_relative_to(STAND_IN)


def wants_real_npu(config):
    return any(device.partition(":")[0] == "npu" for device in config.getoption("device"))


def asked_for(config):
    return [(config.invocation_params.dir / a.partition("::")[0]).resolve() for a in config.args]


def has_own_process(config):
    return all(path.is_relative_to(FOLDER) for path in asked_for(config))


def pytest_configure(config):
    config.addinivalue_line("markers", "stand_in: needs the stand-in, so a real NPU leaves it out")
    if not has_own_process(config):
        return
    if importlib.util.find_spec("kitchen_ascend") is None:
        raise pytest.UsageError("these tests need kitchen-ascend: pip install ./kitchen-ascend")
    os.environ.setdefault("KITCHEN_FIRST_USE", "skip")
    if has_real_torch_npu():
        return
    if wants_real_npu(config):
        raise pytest.UsageError("--device npu needs torch_npu, CANN and an NPU")
    if any(path.is_relative_to(SCHEMA) for path in asked_for(config)):
        raise pytest.UsageError("these tests need the real torch-npu: run `tox -e ascend-schema`")
    sys.path.insert(0, str(STAND_IN))
    importlib.import_module("torch_npu")


def pytest_ignore_collect(collection_path, config):
    if collection_path == STAND_IN or importlib.util.find_spec("kitchen_ascend") is None:
        return True
    if not has_own_process(config):
        return collection_path != Path(__file__)
    on_stubs = has_real_torch_npu() and not wants_real_npu(config)
    return True if collection_path.is_relative_to(SCHEMA) != on_stubs else None


class Child(pytest.Item):
    def runtest(self):
        options = ["--slow"] * self.config.getoption("slow")
        options += ["--device", "npu"] * wants_real_npu(self.config)
        options += ["-m", self.config.getoption("markexpr")]
        command = [sys.executable, "-m", "pytest", "-q", *options, str(FOLDER)]
        child = subprocess.run(command, capture_output=True, text=True)
        if child.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            pytest.fail(child.stdout + child.stderr, pytrace=False)


class WholeFolder(pytest.File):
    def collect(self):
        yield Child.from_parent(self, name="in_a_process_of_its_own")


def pytest_collect_file(file_path, parent):
    if file_path == Path(__file__) and not has_own_process(parent.config):
        return WholeFolder.from_parent(parent, path=file_path)
    return None


def pytest_collection_modifyitems(config, items):
    if not wants_real_npu(config):
        return
    left_out = [
        item
        for item in items
        if item.path.is_relative_to(FOLDER)
        and (item.get_closest_marker("stand_in") or "record" in getattr(item, "fixturenames", ()))
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def npu():
    return torch.device("npu", torch.npu.current_device())


@pytest.fixture
def record():
    """`with record() as seen:` counts launches, bytes and synchronisations on the stand-in."""
    return importlib.import_module("torch_npu.recording").record


@pytest.fixture(params=["9.1.0", "9.0.1", "runs on"])
def faults(request, monkeypatch):
    """`with faults(error, message):` expects bad data to be reported, by this CANN or an older.

    A device may also run on after an assert. The stand-in's operators then raise if the data
    reaches them.
    """
    from kitchen_ascend.operators import cache, faults, quant

    if request.param == "runs on":
        for module in (cache, quant):
            monkeypatch.setattr(module, "refuse_any", lambda *fault: None)
        yield lambda error, message: contextlib.nullcontext()
        return
    monkeypatch.setattr("torch_npu.utils.get_cann_version", lambda module: request.param)
    faults.indexing_asserts.cache_clear()
    if request.param == "9.1.0":
        yield lambda error, message: pytest.raises(IndexError, match="index 1 is out of bounds")
    else:
        yield lambda error, message: pytest.raises(error, match=message)
    faults.indexing_asserts.cache_clear()


@pytest.fixture(scope="session")
def emulated():
    """The module of the emulator for Ascend C, with all kernels built."""
    module = importlib.import_module("ascend_backend.emulator")
    module.build_everything()
    return module


@pytest.fixture
def ascend_c(request):
    """Make `ascend.c` usable, and return whether it is emulated, as on the stand-in it must be."""
    if wants_real_npu(request.config):
        yield False
        return
    emulator = request.getfixturevalue("emulated").Emulator(vector_cores=5, cube_cores=3)
    with emulator.in_place_of_the_npu():
        yield True
