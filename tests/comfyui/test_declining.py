"""What Kitchen declines behaves as before, and PyTorch's features work on both kinds of call."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kitchen
from kitchen.integrations import comfyui

SOURCE = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=SOURCE)


X, TABLE, SCALE = normal(1, 3, 5, 16), normal(1, 1, 5, 8, 2, 2), normal(16)
LONG = normal(1, 1, 9, 8, 2, 2)
WEIGHT = ((normal(8, 16) * 30).to(torch.int8), normal(8, 1))
BIAS, ONE = normal(8), torch.ones(())
TRANSPOSED = normal(16, 8).T


class Subclass(torch.Tensor):
    pass


def needing_gradient(tensor):
    return tensor.clone().requires_grad_()


def gradient_of_bias(ck):
    bias = needing_gradient(BIAS)
    ck.int8_linear(X, *WEIGHT, bias, torch.float32).sum().backward()
    return bias.grad


def under_autocast(ck):
    with torch.autocast("cpu"):
        return ck.int8_linear(X, *WEIGHT, None, torch.float32, True, 16)


RESULTS = {
    "promoted result": lambda ck: ck.adaln(X.bfloat16(), SCALE, SCALE),
    "two 16-bit dtypes": lambda ck: ck.rms_adaln(X.half(), SCALE.half(), SCALE.bfloat16()),
    "x broadcasts": lambda ck: ck.adaln(X[0, 0, :1], X[0, 0], SCALE),
    "permuted adaln": lambda ck: ck.adaln(X.transpose(1, 2), SCALE, SCALE),
    "permuted rms_adaln": lambda ck: ck.rms_adaln(X.transpose(1, 2), SCALE, SCALE),
    "negative eps": lambda ck: ck.adaln(X, SCALE, SCALE, -1e-9),
    "nine axes": lambda ck: ck.adaln(X.view(1, 1, 1, 1, 1, *X.shape), SCALE, SCALE),
    "no rows": lambda ck: ck.adaln(X[:0], SCALE, SCALE),
    "a scale for each feature": lambda ck: ck.quantize_per_tensor_fp8(X, SCALE).float(),
    "a scale of more axes": lambda ck: ck.quantize_int8_tensorwise(SCALE, ONE.view(1, 1)),
    "bias as a row": lambda ck: ck.int8_linear(X, *WEIGHT, BIAS[None]),
    "fp64 result": lambda ck: ck.int8_linear(X, *WEIGHT, out_dtype=torch.float64),
    "seeded rows": lambda ck: ck.quantize_int8_rowwise(X, 7),
    "seeded tensor": lambda ck: ck.quantize_int8_tensorwise(X, None, 7),
    "seeded ConvRot": lambda ck: ck.quantize_convrot_w4a4_weight(
        X.repeat(1, 1, 1, 4)[0, 0], 64, 64, 7
    ),
    "transposed rows": lambda ck: ck.quantize_int8_rowwise(TRANSPOSED),
    "transposed channels": lambda ck: ck.apply_rope1(TRANSPOSED, TABLE[0, 0, 0]),
    "subclass": lambda ck: ck.int8_linear(X.as_subclass(Subclass), *WEIGHT),
    "lazy negation": lambda ck: ck.quantize_int8_rowwise(X._neg_view()),
    "meta": lambda ck: ck.quantize_int8_rowwise(X.to("meta"))[0].shape,
    "gradient": gradient_of_bias,
    "autocast": under_autocast,
    "vmap": lambda ck: torch.vmap(ck.quantize_int8_tensorwise)(X[0]),
    "make_fx": lambda ck: make_fx(lambda x: ck.quantize_int8_rowwise(x))(X)(-X),
}

ERRORS = {
    "fp64": lambda ck: ck.apply_rope1(X.double(), TABLE),
    "integers": lambda ck: ck.adaln(X.int(), SCALE, SCALE),
    "three axes": lambda ck: ck.rms_rope1(X[0], TABLE, SCALE),
    "a scale for each head": lambda ck: ck.rms_rope1(
        X.transpose(1, 2), TABLE.transpose(1, 2), X[0, :, 0]
    ),
    "too few pairs": lambda ck: ck.apply_rope1(X, TABLE[..., :3, :, :]),
    "long split-half table": lambda ck: ck.apply_rope_split_half1(X, LONG),
    "long table for one token": lambda ck: ck.apply_rope1(X[:, :, :1], LONG),
    "table of five axes": lambda ck: ck.apply_rope1(X, TABLE[0]),
    "wrong K": lambda ck: ck.int8_linear(X[..., :8], *WEIGHT),
    "unknown activation": lambda ck: ck.int8_linear(X, *WEIGHT, input_act="relu"),
    "a list": lambda ck: ck.int8_linear(X, *WEIGHT, input_act=[]),
    "expanded target": lambda ck: ck.apply_rope1_(X.clone().expand(2, -1, -1, -1), TABLE),
    "in place, with a parameter": lambda ck: ck.rms_rope1_(
        X.clone(), TABLE, needing_gradient(SCALE)
    ),
}


@pytest.mark.parametrize("case", RESULTS)
def test_a_declined_call_has_its_former_result(ck, declined, case):
    assert not isinstance(declined(lambda: RESULTS[case](ck)), Exception)


@pytest.mark.parametrize("case", ERRORS)
def test_a_refused_call_has_its_former_error(ck, declined, case):
    assert isinstance(declined(lambda: ERRORS[case](ck)), Exception)


def test_a_target_that_overlaps_another_argument_is_refused_before_a_write(ck):
    comfyui.install()
    x = X.clone()
    with pytest.raises(ValueError, match=r"`xq` and `xk` .* non-overlapping"):
        ck.apply_rope_(x, x, TABLE)
    with pytest.raises(ValueError, match="must not overlap"):
        ck.rms_rope1_(x, TABLE, x[0, 0, 0])
    assert torch.equal(x, X)


def test_the_registry_gives_the_reason(ck):
    comfyui.install()
    arguments = {"x": X.bfloat16(), "scale": SCALE, "shift": SCALE, "eps": 1e-6}
    verdict = ck.registry.validate_backend_for_call("kitchen", "adaln", arguments)
    assert "`scale` is fp32 and `x` is bf16" in verdict.failure_reason
    assert ck.registry.get_capable_backend("adaln", arguments) == "eager"
    assert ck.registry.get_capable_backend("adaln", arguments | {"x": X}) == "kitchen"


def test_a_function_that_was_fetched_unasked_still_passes_a_call_on(ck, declined, served):
    def adaln(x, *rest):
        return ck.registry.get_implementation("adaln")(x, SCALE, SCALE, *rest)

    assert declined(lambda: adaln(X.bfloat16())).dtype == torch.float32
    torch.testing.assert_close(*served(lambda: adaln(X)))
    with pytest.raises(ck.NoCapableBackendError):
        adaln(X.double())
    with pytest.raises(TypeError, match="got 5 positional"):
        adaln(X, 1e-6, 0)


@pytest.mark.parametrize("name", ["rms_rope", "rms_rope_", "rms_rope_split_half"])
@pytest.mark.parametrize("wide", ["q_scale", "k_scale"])
def test_a_scale_of_two_axes_is_never_a_norm_across_heads(ck, monkeypatch, name, wide):
    """Not even in a release whose eager backend lets such a scale in."""
    eager = ck.registry.get_constraints("eager", name)
    monkeypatch.setitem(ck.registry._constraints, ("eager", name), replace(eager, params={}))
    arguments = {"q": X, "k": X.clone(), "freqs_cis": TABLE, "q_scale": SCALE, "k_scale": SCALE}
    comfyui.install()
    assert ck.registry.get_capable_backend(name, arguments) == "kitchen"
    assert ck.registry.get_capable_backend(name, arguments | {wide: normal(5, 16)}) == "eager"


def test_a_verdict_is_not_shared_by_equal_values_of_two_types(ck):
    comfyui.install()
    ck.quantize_int8_tensorwise(X, 1.0)
    with pytest.raises(ck.NoCapableBackendError):
        ck.quantize_int8_tensorwise(X, 1)


def test_ever_new_shapes_keep_few_verdicts(ck):
    comfyui.install()
    rows = normal(600, 2)
    for count in range(1, len(rows)):
        ck.quantize_int8_rowwise(rows[:count])
    entry = ck.registry.get_implementation("quantize_int8_rowwise", "kitchen").__self__
    assert 0 < len(entry._judge._descriptions) <= 256


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, contextlib.nullcontext])
def test_a_weight_that_is_a_parameter_is_served(ck, served, mode):
    weight = torch.nn.Parameter(SCALE)
    with mode():
        ours, theirs = served(lambda: ck.rms_rope1(X.clone(), TABLE, weight))
    torch.testing.assert_close(ours, theirs)
    assert (ours.requires_grad, ours.is_inference()) == (
        theirs.requires_grad,
        theirs.is_inference(),
    )
    if ours.requires_grad:
        with pytest.raises(RuntimeError, match="no autograd formula"):
            ours.sum().backward()


def test_in_place_under_inference_mode(ck, served):
    with torch.inference_mode():
        assert torch.equal(*served(lambda: ck.apply_rope1_(X.clone(), TABLE)))


def test_use_backend_and_disable_backend(ck, declined):
    def on_eager():
        with ck.use_backend("eager"):
            return ck.apply_rope1(X, TABLE)

    declined(on_eager)
    with ck.use_backend("kitchen"), kitchen.trace() as calls:
        ck.apply_rope1(X, TABLE)
        assert ck.adaln(X.bfloat16(), SCALE, SCALE).dtype == torch.float32
    assert [record.op for record in calls] == ["rope"]
    ck.disable_backend("kitchen")
    declined(lambda: ck.apply_rope1(X, TABLE))
    assert "disabled" in str(comfyui.install())


def test_the_reference_never_serves(ck, declined, served):
    def call():
        return ck.apply_rope1(X, TABLE)

    served(call)
    with kitchen.use("reference"):
        declined(call)
        kitchen.apply_rope1(X, TABLE)  # Now a plan exists.
        declined(call)
    with kitchen.use("torch"):  # It has no such kernel.
        declined(call)
    served(call)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_asks_the_registry_when_it_runs(ck, backend):
    def block(qkv):
        q, k, _ = (qkv + 1).permute(2, 0, 3, 1, 4)
        q, k = ck.apply_rope(q, k, TABLE)
        return ck.apply_rope1_(q * 2, TABLE), ck.adaln(k.contiguous(), SCALE, SCALE, -1e-9)

    qkv = normal(1, 5, 3, 3, 16)
    expected = block(qkv)
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for switch, ops in ((comfyui.install, ["rope", "rope_"]), (comfyui.uninstall, [])):
        switch()
        with kitchen.trace() as calls:
            torch.testing.assert_close(compiled(qkv), expected, rtol=0, atol=0)
        assert [record.op for record in calls] == ops


@pytest.mark.slow
def test_compiling_a_function_that_is_no_custom_op(ck):
    """Dynamo goes into the registry for these, and breaks the graph there, with us or without."""

    def block(x):
        return ck.int8_linear(x * 2, *WEIGHT), ck.int8_linear(x, *WEIGHT, BIAS[None])

    expected = block(X)
    comfyui.install()
    compiled = torch.compile(block, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(X), expected, rtol=0, atol=0)


def test_threads_keep_their_own_preferences(ck):
    comfyui.install()
    both = threading.Barrier(2, timeout=60)

    def count(backend):
        with ck.use_backend(backend), kitchen.trace() as calls:
            both.wait()
            ck.apply_rope1(X, TABLE)
            both.wait()
        return len(calls)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count, ["eager", "kitchen"])) == [0, 1]


def test_uninstalling_between_the_choice_and_the_call(ck, monkeypatch):
    expected, choose = ck.apply_rope1(X, TABLE), ck.registry.get_capable_backend

    def choose_and_uninstall(*arguments):
        assert choose(*arguments) == "kitchen"
        comfyui.uninstall()
        return "kitchen"

    comfyui.install()
    monkeypatch.setattr(ck.registry, "get_capable_backend", choose_and_uninstall)
    assert torch.equal(ck.apply_rope1(X, TABLE), expected)


@pytest.mark.slow
def test_threads_call_while_another_installs_and_uninstalls(ck):
    def calls():
        return ck.apply_rope1(X, TABLE), ck.adaln(X.bfloat16(), SCALE, SCALE)

    def work():
        return all(all(map(torch.equal, calls(), expected)) for _ in range(500))

    expected, interval = calls(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            workers = [pool.submit(work) for _ in range(3)]
            while not all(worker.done() for worker in workers):
                comfyui.install()
                comfyui.uninstall()
    finally:
        sys.setswitchinterval(interval)
    assert all(worker.result() for worker in workers)
