"""Patched diffusion transformers against the stock ones in float64."""

import pytest
import torch

import kitchen
from diffusion.models import build, counts, error, exact, gradients, run

pytest.importorskip("diffusers")
pytest.importorskip("kitchen_cpu")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

OPS = ("rms_rope", "rope", "adaln", "rms_adaln", "rms_norm", "layer_norm", "attention")
#: How often one forward pass calls each of these. The norms are those that nothing follows.
CALLS = {
    "flux": (3, 0, 6, 0, 0, 0, 2),
    "wan": (1, 0, 3, 0, 2, 1, 2),
    "z-image": (3, 0, 1, 4, 9, 0, 3),
    "wan-image": (1, 0, 3, 0, 3, 3, 3),
    "wan-token-times": (1, 0, 3, 0, 2, 1, 2),
    "flux2": (3, 0, 6, 0, 0, 0, 2),
    "chroma": (3, 0, 6, 0, 1, 0, 2),
    "qwen-image": (2, 0, 1, 0, 1, 4, 1),
    "sd3": (0, 0, 9, 0, 10, 0, 3),
    "hunyuan-video": (0, 0, 6, 0, 6, 2, 3),
    "cogvideox": (0, 0, 5, 0, 0, 3, 1),
    "ltx": (0, 0, 1, 2, 4, 0, 2),
    "pixart": (0, 0, 2, 0, 0, 1, 2),
}
#: Flux has three MLPs in its blocks. Wan has one there, and one for its text.
GELUS = {"flux": 3, "wan": 2}
MAIN = ("flux", "wan", "z-image")
FAMILIES = [pytest.param(name, marks=() if name in MAIN else pytest.mark.slow) for name in CALLS]


@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_gradients_are_those_of_float64(family):
    model = build(family)
    oracle = exact(model)
    expected = run(oracle, family, torch.float64)
    expected_gradients = gradients(oracle, expected)
    stock = run(model, family)

    kitchen.patch(model)
    with kitchen.trace() as calls:
        found = run(model, family)
    assert tuple(counts(calls)[op] for op in OPS) == CALLS[family]
    assert error(found, expected) < 1e-6
    if family in GELUS:
        assert counts(calls)["gelu"] == GELUS[family]

    found_gradients = gradients(model, found)
    assert found_gradients.keys() == expected_gradients.keys()
    # A key's bias moves all of a query's scores alike, so its gradient may be nothing but rounding.
    floor = 1e-7 * max(each.norm() for each in expected_gradients.values())
    for name, wanted in expected_gradients.items():
        assert (found_gradients[name] - wanted).norm() < 1e-5 * wanted.norm() + floor, name

    kitchen.unpatch(model)
    assert torch.equal(run(model, family), stock)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", MAIN)
def test_half_precision_is_as_accurate_as_stock(family, dtype, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, torch_dtype=dtype)
    if family == "wan":  # It keeps these in fp32.
        assert model.blocks[0].scale_shift_table.dtype == torch.float32
        assert model.blocks[0].norm2.weight.dtype == torch.float32
    oracle = exact(model)
    expected = run(oracle, family, torch.float64)
    expected_gradients = gradients(oracle, expected)

    def errors():
        result = run(model, family, dtype)
        assert result.dtype == dtype
        found = gradients(model, result)
        both = [
            torch.cat([g[name].flatten() for name in found]) for g in (found, expected_gradients)
        ]
        return error(result, expected), error(*both)

    stock = errors()
    kitchen.patch(model)
    with kitchen.trace() as calls:
        ours = errors()
    assert (
        tuple(counts(calls)[op] for op in OPS[:1] + OPS[2:4])
        == CALLS[family][:1] + CALLS[family][2:4]
    )
    assert {call.backend for call in calls if "adaln" in call.op or "rope" in call.op} == {"cpu"}
    assert ours[0] < 1.25 * stock[0]
    assert ours[1] < 1.25 * stock[1]


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN)
def test_autocast(family):
    model = build(family)
    expected = run(exact(model), family, torch.float64)
    with torch.autocast("cpu", torch.bfloat16):
        stock = run(model, family)
        kitchen.patch(model)
        with kitchen.trace() as calls:
            found = run(model, family)
    assert counts(calls)["rms_rope"] == CALLS[family][0]
    assert found.dtype == stock.dtype
    assert error(found, expected) < 1.25 * error(stock, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("ltx", "apply_rotary_emb: it takes no tables of a known form"),
        ("cogvideox", "apply_rotary_emb is not called as a plain function of x and tables"),
        ("hunyuan-video", "apply_rotary_emb is not called as a plain function of x and tables"),
    ],
)
def test_rope_that_is_left_has_a_reason(family, reason):
    assert reason in {entry.detail for entry in kitchen.patch(build(family)).left}
