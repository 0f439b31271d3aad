"""With `--device cuda` or `npu` the kernels run there. Otherwise they run in the interpreter."""

import importlib.util
from typing import NamedTuple

import pytest

import kitchen

_INSTALLED = all(map(importlib.util.find_spec, ("kitchen_uc", "triton")))
# triton-ascend takes the name `triton`, so an environment has one of the two.
_FOR_ASCEND = importlib.util.find_spec("ascendnpuir") is not None

collect_ignore_glob = ["*"] if not _INSTALLED else [] if _FOR_ASCEND else ["ascend"]


class Target(NamedTuple):
    kernel: str
    device: str

    @property
    def is_interpreted(self):
        return self.device == "cpu"

    def used(self):
        return kitchen.use(self.kernel)


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        devices = [name for name in metafunc.config.getoption("device") if name != "cpu"]
        metafunc.parametrize("target", devices or ["interpreter"], indirect=True)


@pytest.fixture
def target(request):
    if request.param != "interpreter":
        yield Target("uc.triton", request.param)
        return
    from uc_backend.tiles import interpreter, stand_in

    with interpreter.interpreted():
        yield Target(f"{stand_in.NAME}.triton", "cpu")
