"""Options that choose what the suite tests: `--device`, `--backend` and `--slow`.

A test that takes `device` runs on each chosen device. One that takes `backend` as well runs for
each chosen backend that serves that device.
"""

import os

import pytest
import torch

import kitchen

# A developer's own tuning file must not choose the kernels of a test, or of its child processes.
os.environ["KITCHEN_TUNING"] = "off"


def pytest_addoption(parser):
    group = parser.getgroup("kitchen")
    group.addoption(
        "--device",
        action="append",
        default=[],
        help="test on this device; may be repeated (default: cpu)",
    )
    group.addoption(
        "--backend",
        action="append",
        default=[],
        help="test this backend, which must be available; may be repeated (default: all)",
    )
    group.addoption("--slow", action="store_true", help="also run the tests marked slow")


def chosen_devices(config):
    return config.getoption("device") or ["cpu"]


def serves(info, device):
    return info.devices is None or torch.device(device).type in info.devices


def chosen_pairs(config):
    """Return each (backend, device) to test."""
    named = config.getoption("backend")
    infos = {info.name: info for info in kitchen.backends() if info.available}
    return [
        (name, device)
        for name in named or infos
        for device in chosen_devices(config)
        if serves(infos[name.partition(".")[0]], device)
    ]


def pytest_sessionstart(session):
    """Stop if what was asked for cannot be tested. Skipping would report success."""
    config = session.config
    infos = {info.name: info for info in kitchen.backends()} if config.getoption("backend") else {}
    for device in chosen_devices(config):
        try:
            torch.empty(1, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise pytest.UsageError(f"--device {device} cannot be used: {error}") from None
    for name in config.getoption("backend"):
        try:
            kitchen.use(name)
        except ValueError as error:
            raise pytest.UsageError(f"--backend: {error}") from None
        info = infos[name.partition(".")[0]]
        if not info.available:
            raise pytest.UsageError(f"--backend {name} is {info.status}: {info.reason}")
        if not any(serves(info, device) for device in chosen_devices(config)):
            raise pytest.UsageError(f"--backend {name} needs a --device among {info.devices}")


def pytest_generate_tests(metafunc):
    # A test may give these names values of its own.
    own = set()
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0]
        own.update(names.replace(",", " ").split() if isinstance(names, str) else names)
    wanted = {"backend", "device"} & set(metafunc.fixturenames) - own
    if wanted == {"backend", "device"}:
        metafunc.parametrize(("backend", "device"), chosen_pairs(metafunc.config))
    elif wanted == {"device"}:
        metafunc.parametrize("device", chosen_devices(metafunc.config))


def pytest_collection_modifyitems(config, items):
    if config.getoption("slow"):
        return
    slow = [item for item in items if item.get_closest_marker("slow")]
    if slow:
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
