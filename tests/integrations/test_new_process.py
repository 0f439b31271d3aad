"""A patched model works in a process that has never patched one, as `spawn` starts them."""

import importlib
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import kitchen
from diffusion import models as diffusion

pytest.importorskip("kitchen_cpu")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]


def observe(pickled, arguments):
    """Return the results and the ops of a model, and then those of it unpatched."""
    model, seen = pickle.loads(pickled), []
    for _ in range(2):
        with torch.no_grad(), kitchen.trace() as calls:
            result = diffusion.flat(model(**arguments, return_dict=False))
        seen.append((result.tolist(), [call.op for call in calls]))
        kitchen.unpatch(model)
    return seen


def assert_same_in_a_new_process(model, arguments):
    # pytest imports this file under a name that another process cannot find.
    observe = importlib.import_module("integrations.test_new_process").observe
    pickled = pickle.dumps(model)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        patched, stock = pool.submit(observe, pickled, arguments).result()
    assert [patched, stock] == observe(pickled, arguments)
    assert "attention" in patched[1] and not stock[1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gemma2", {"deterministic": "portable"}),
        ("mixtral", {"deterministic": True}),
    ],
)
def test_a_language_model(build, ids, family, options):
    model = build(family)
    kitchen.patch(model, **options)
    assert_same_in_a_new_process(model, {"input_ids": ids})


def test_a_diffusion_model():
    pytest.importorskip("diffusers")
    model = diffusion.build("flux")
    kitchen.patch(model)
    assert_same_in_a_new_process(model, diffusion.inputs("flux"))
