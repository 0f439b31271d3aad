"""The torch_npu kernels meet the specs."""

import os
import random
import subprocess
import sys

import pytest
import torch

import kitchen
import kitchen.testing
from ascend_backend.schema.sampled import sampled_calls
from kitchen.backend import ops
from kitchen_ascend import operators

KERNELS = ("ascend.torch_npu", "ascend.torch_npu_staged")
FORWARD = sorted({kernel.op.name for kernel in operators.table() if kernel.op.samples})


def assert_kit_passes(npu, op, filters):
    """Each kernel that the op's samples reach, forward or backward, must have served one."""
    calls = [sampled.call for sampled in sampled_calls() if sampled.source == op]
    own = [
        kernel
        for kernel in operators.table()
        if any(call.op is kernel.op and not kernel.accepts.decline(call) for call in calls)
    ]
    names = sorted({f"ascend.{kernel.name}" for kernel in own})
    report = kitchen.testing.check(*(f"{n}/{op}/{f}" for n in names for f in filters), device=npu)
    report.assert_passed()
    served = {(outcome.kernel, name) for outcome in report.outcomes for name in outcome.served}
    assert served >= {(f"ascend.{kernel.name}", kernel.op.name) for kernel in own}


@pytest.mark.parametrize("op", FORWARD)
def test_the_kit_passes_on_the_samples(npu, op):
    checks = ["values"] if ops[op].backward is None else ["values", "gradients"]
    cases = ["*.bf16", "small*.fp32"]
    assert_kit_passes(npu, op, [f"{check}/{case}" for check in checks for case in cases])


@pytest.mark.slow
@pytest.mark.parametrize("op", FORWARD)
def test_the_whole_kit_passes(npu, op):
    assert_kit_passes(npu, op, ["*"])


def random_rotation(draw, npu):
    """Return a public function and its arguments, of any rank, axis order and broadcasting."""
    leading = [draw.choice([1, 2, 3]) for _ in range(draw.randint(0, 5))]
    table = [draw.choice([1, size]) for size in leading][draw.randint(0, len(leading)) :]
    dtype = draw.choice([torch.bfloat16, torch.float32])

    def tensor(shape, dtype):
        """Small integers, so that every order of arithmetic gives the same bits."""
        order = draw.sample(range(len(shape)), len(shape))
        whole = torch.randint(-4, 5, [shape[axis] + 1 for axis in order]).to(npu, dtype)
        part = whole[tuple(slice(shape[axis]) for axis in order)]
        part = part.contiguous() if draw.random() < 0.5 else part
        return part.permute([order.index(axis) for axis in range(len(shape))])

    q, k = tensor([*leading, 8], dtype), tensor([*leading, 8], torch.bfloat16)
    suffix = draw.choice(["", "_"])
    if draw.random() < 0.5:
        name = draw.choice(["apply_rope", "apply_rope_split_half"])
        return getattr(kitchen, name + suffix), (q, k, tensor([*table, 4, 2, 2], dtype)), {}
    pairs = draw.randint(0, 4)
    options = {"interleaved": draw.random() < 0.5, "offset": draw.randint(0, 8 - 2 * pairs)}
    cos, sin = (tensor([*table, pairs], dtype) for _ in range(2))
    return getattr(kitchen, "rotary" + suffix), (q, k, cos, sin), options


def test_rotations_of_any_rank_and_layout(npu):
    draw, served = random.Random(0), 0
    for _ in range(300):
        function, tensors, options = random_rotation(draw, npu)
        with kitchen.use("reference"):
            expected = function(*(tensor.cpu() for tensor in tensors), **options)
        with kitchen.use(*KERNELS, "reference"), kitchen.trace() as calls:
            found = function(*tensors, **options)
        served += calls[0].backend == "ascend"
        torch.testing.assert_close([x.cpu() for x in found], list(expected), rtol=0, atol=0)
    assert served > 250


@pytest.mark.parametrize("rank", [1, 9])
def test_gelu_is_exact_where_pytorchs_own_takes_tanh(npu, rank):
    x = torch.linspace(-4, 4, 65).view(*[1] * (rank - 1), -1)
    expected = torch.nn.functional.gelu(x)
    with kitchen.use(*KERNELS):
        torch.testing.assert_close(kitchen.gelu(x.to(npu)).cpu(), expected)
        torch.testing.assert_close(kitchen.geglu(x.to(npu), x.to(npu)).cpu(), expected * x)


@pytest.mark.parametrize("up", ["of another tensor", "before gate"])
def test_halves_that_only_look_packed_are_joined(npu, up):
    first, second = torch.randn(2, 3, 16).to(npu)
    gate, up = (
        (first[:, :8], second[:, 8:]) if up == "of another tensor" else first.chunk(2, 1)[::-1]
    )
    with kitchen.use("ascend.torch_npu"):
        found = kitchen.swiglu(gate, up)
    torch.testing.assert_close(found.cpu(), torch.nn.functional.silu(gate.cpu()) * up.cpu())


def test_a_patched_model_trains_on_the_operators(npu):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": 96}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, **counts))
    ids, kept = torch.randint(96, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])

    def step(device):
        model.to(device).zero_grad()
        labels = ids.where(kept, -100).to(device)
        loss = model(ids.to(device), attention_mask=kept.to(device), labels=labels).loss
        loss.backward()
        return [tensor.cpu().clone() for tensor in (loss, *(p.grad for p in model.parameters()))]

    expected = step("cpu")
    kitchen.patch(model)
    with kitchen.use(*KERNELS, "torch", "reference"), kitchen.trace() as calls:
        found = step(npu)
    torch.testing.assert_close(found, expected)
    served = {call.op for call in calls if call.backend == "ascend"}
    with_backward = ("rms_norm", "swiglu", "attention")
    assert served == {"rotary", *with_backward, *(f"{op}_backward" for op in with_backward)}


def test_the_first_use_check_passes(npu, tmp_path, monkeypatch):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path))
    found = kitchen.testing.check_first_use(
        "ascend.torch_npu", device=npu, ops=["rms_norm", "gelu"]
    )
    assert {(f.op, f.status) for f in found} == {("rms_norm", "passed"), ("gelu", "passed")}


@pytest.mark.slow
def test_the_first_use_check_reaches_every_kernel(npu, tmp_path, monkeypatch):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path))
    found = kitchen.testing.check_first_use(*KERNELS, device=npu)
    assert [verdict for verdict in found if verdict.status != "passed"] == []
    assert len(found) == len(operators.table())


# A torch_npu whose norm rounds before it multiplies by the weight, as its add_rms_norm does.
ROUNDING_TWICE = """
import torch
from torch_npu.operators import definition, norm

def rounding_twice(x, gamma, epsilon=1e-6):
    normed, rstd = norm.npu_rms_norm(x, torch.ones_like(gamma), epsilon)
    return (normed * gamma).to(x.dtype), rstd

schema, _ = definition.operators["npu_rms_norm"]
definition.operator(schema, "npu_rms_norm")(rounding_twice)
"""
FIRST_CALL = """
import torch, kitchen
with kitchen.use("ascend.torch_npu", "reference"), kitchen.trace() as calls:
    kitchen.rms_norm(torch.ones(2, 8, device="npu"))
print(calls[0].kernel)
"""


@pytest.mark.slow
@pytest.mark.stand_in
def test_the_first_call_withdraws_an_operator_that_rounds_otherwise(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ROUNDING_TWICE)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "KITCHEN_CACHE_DIR": str(tmp_path),
        "KITCHEN_FIRST_USE": "check",
    }
    command = [sys.executable, "-c", FIRST_CALL]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.stdout.strip() == "reference", child.stderr
    assert "'ascend.torch_npu' for rms_norm on npu:0 failed its first-use check" in child.stderr
