"""With `--device cuda` these tests run on the GPU. Otherwise the kernels run in the emulator."""

import importlib.util
from typing import NamedTuple

import pytest

import kitchen

collect_ignore_glob = [] if importlib.util.find_spec("kitchen_cuda") else ["*"]


class Target(NamedTuple):
    backend: str
    device: str
    emulator: object = None


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        gpus = [name for name in metafunc.config.getoption("device") if name.startswith("cuda")]
        metafunc.parametrize("target", gpus or ["in order", "in reverse"], indirect=True)


@pytest.fixture(scope="session")
def emulated():
    """The emulator's module, with all kernels built."""
    from cuda_backend.emulator import build, device

    build.everything()
    return device


@pytest.fixture
def target(request):
    if request.param.startswith("cuda"):
        yield Target("cuda", request.param)
        return
    device = request.getfixturevalue("emulated")
    reverse = request.param == "in reverse"
    # Few multiprocessors make a small call take the launches of a large one.
    emulator = device.Emulator(reverse=reverse, multiprocessors=1 if reverse else 132)
    with emulator.registered():
        yield Target(device.NAME, "cpu", emulator)


@pytest.fixture
def on_the_cpu():
    """Without kitchen-cpu this raises. Skipping would report success."""
    return lambda: kitchen.use("cpu")
