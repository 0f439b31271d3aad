"""Each test starts with no compiled code, in memory or on disk."""

import collections
import importlib.util
import itertools

import pytest

from kitchen.backend import Op
from kitchen.dispatch import registry

collect_ignore_glob = [] if importlib.util.find_spec("kitchen_uc") else ["*"]

_numbers = itertools.count()


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Return a function that counts the compilations so far."""
    from kitchen_uc.inductor import shelves

    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(shelves, "_shelves", {})
    monkeypatch.setattr(shelves, "compilations", collections.Counter())
    registry.forget_choices()
    yield shelves.compilations.total
    registry.forget_choices()


@pytest.fixture
def define():
    """Define an op from a reference alone, whose result is like its first argument."""
    names = []

    def define(reference, check=lambda x, *others: x.dense()):
        names.append(f"compiled{next(_numbers)}")
        return Op(names[-1], family="third_party", reference=reference, check=check)

    yield define
    for name in names:
        del registry.ops[name]
