import pytest

import kitchen.backend
from kitchen.backend import Backend, hookimpl


class Plugin:
    KITCHEN_API = 1

    def __init__(self, backend):
        self.backend = backend

    @hookimpl
    def kitchen_backend(self):
        return self.backend


@pytest.fixture
def vendor():
    """Register kernels as the backend `vendor` until the test ends."""
    registered = []

    def register(*kernels, devices=("cpu",), **options):
        backend = Backend("vendor", devices=devices, priority=1, kernels=lambda: kernels, **options)
        kitchen.backend.register(Plugin(backend), "vendor")
        registered.append(backend)

    yield register
    if registered:
        kitchen.backend.unregister("vendor")
