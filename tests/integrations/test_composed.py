"""What deterministic mode runs for the functions that a model writes inline."""

import math

import pytest
import torch
from torch.nn import functional

import kitchen
from kitchen.integrations.patching import composed
from kitchen.integrations.patching.coverage.watch import Watch
from kitchen.integrations.patching.substitution import Substitution

pytest.importorskip("kitchen_cpu")


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_a_curve_is_within_a_few_units_of_float64(name):
    sizes = torch.cat([torch.logspace(-30, 1.9, 4001), torch.linspace(0, 2, 4001)])
    x = torch.cat([sizes, -sizes])
    with kitchen.deterministic("portable"):
        found = getattr(composed, name)(x)
        edges = torch.tensor([math.inf, -math.inf, 3e38, -3e38, math.nan])
        at_edges = getattr(composed, name)(edges)
    torch.testing.assert_close(found.double(), getattr(x.double(), name)(), rtol=6e-7, atol=0)
    torch.testing.assert_close(at_edges, getattr(edges, name)(), rtol=0, atol=0, equal_nan=True)


def test_a_tanh_in_parts_has_the_same_bits(monkeypatch):
    x = random(7, 9).T
    whole = composed.tanh(x)
    monkeypatch.setattr(composed, "_ELEMENTS_AT_A_TIME", 10)
    assert torch.equal(composed.tanh(x), whole)


def test_of_equal_scores_the_first_wins():
    values, indices = composed.top_k(torch.tensor([[1.0, 3.0, 1.0, 3.0, 1.0] * 9]), 4)
    assert values.tolist() == [[3.0] * 4] and indices.tolist() == [[1, 3, 6, 8]]


def normalised_in_place(x, row):
    best = x.sigmoid().topk(3).values
    best /= best.sum(dim=-1, keepdim=True)
    return best


def rotated(x, row):
    table = torch.view_as_complex(row.detach().view(4, 2))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (4, 2))) * table)


FORMULAS = {
    "soft cap": lambda x, row: torch.tanh(x / 1.7) * 1.7,
    "gates": lambda x, row: functional.sigmoid(x) * functional.silu(x) + functional.gelu(x),
    "scale": lambda x, row: (x * row - row).square() / (row.abs() + 1),
    "shared key": lambda x, row: x[:, :1].expand(-1, 5, -1) * x,
    "router": lambda x, row: functional.linear(x, x[0], row[:5]).softmax(-1),
    "weights of the chosen": normalised_in_place,
    "a scale for each expert": lambda x, row: row[x.topk(2).indices],
    "a choice that repeats": lambda x, row: x.gather(-1, x.new_ones(3, 5, 4, dtype=torch.int64)),
    "complex product": rotated,
}


def with_gradients(formula, dtype, mode):
    leaves = [each.to(dtype).requires_grad_() for each in (random(3, 5, 8), random(8, seed=1))]
    with mode:
        result = formula(*leaves)
    upstream = random(*result.shape, seed=2).to(dtype)
    return result, *torch.autograd.grad(result, leaves, upstream, materialize_grads=True)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_keeps_its_meaning_and_is_covered(name):
    expected = with_gradients(FORMULAS[name], torch.float64, torch.enable_grad())
    findings = []
    for mode in (torch.enable_grad(), Substitution("rows", (3, 5))):
        with kitchen.deterministic("portable"), Watch(torch.nn.Module(), portable=True) as watch:
            found = with_gradients(FORMULAS[name], torch.float32, mode)
        findings.append({each.what for each in watch.findings} - {"random numbers (`randn`)"})
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert findings[0] and not findings[1]


@pytest.mark.parametrize("formula", [lambda x: x.sum(1), lambda x: x.flatten(0, 1).T.sum(-1)])
def test_a_sum_across_tokens_stays_for_the_watch_to_find(formula):
    x = random(3, 5, 8)
    with Watch(torch.nn.Module(), portable=True) as watch, Substitution("rows", (3, 5)):
        formula(x)
    assert [finding.what for finding in watch.findings] == ["`sum`"]
