"""A transformers that is too old is refused, before it can fail or mean something else."""

import importlib.metadata
import sys

import pytest
from torch import nn

import kitchen
from kitchen.integrations import loading, versions


@pytest.mark.parametrize("version", ["4.57.6", "5.4.0", "5.27.0.dev0"])
def test_an_old_release_is_named(build, monkeypatch, version):
    model = build()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    message = f"transformers is {version}, but Kitchen needs"
    for part in (model, nn.Sequential(model), model.model.norm):
        with pytest.raises(RuntimeError, match=message):
            kitchen.patch(part)
    with pytest.raises(loading.LoadingError, match=message):
        loading.load("never/looked-for")
    assert kitchen.patch(nn.Linear(4, 4)).replaced


@pytest.mark.parametrize("version", ["5.27.1", "5.100.0", "6.0.0rc1"])
def test_a_newer_release_is_accepted(build, monkeypatch, version):
    model = build()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    assert kitchen.patch(model).replaced


def test_the_extra_asks_for_the_same_release():
    needed = f"transformers>={versions.OLDEST_TRANSFORMERS};"
    assert any(line.startswith(needed) for line in importlib.metadata.requires("kitchen-core"))
