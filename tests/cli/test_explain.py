"""`kitchen explain`, and its notation for arguments."""

import pytest
import torch

from kitchen.backend import PORTABLE, Kernel, Predicate, aligned, ops, unit_stride
from kitchen.cli import notation


@pytest.fixture
def picky(add_backend):
    """A portable backend for a device that need not be present."""
    accepts = unit_stride("x") & aligned("x", to=16)
    kernel = Kernel(ops.rms_norm, ops.rms_norm.reference, accepts=accepts, guarantee=PORTABLE)
    add_backend("picky", kernel, devices=("xla",))


def test_it_needs_neither_the_device_nor_the_memory(command, picky):
    huge = "bf16[1000000000,4096]"
    outcome = command("explain", "rms_norm", huge, "--device", "xla:3", "bf16[4096]", "eps=1e-5")
    assert outcome.code == 0
    assert f"x={huge} weight=bf16[4096] on xla:3" in outcome.out
    assert outcome.line("picky") == "picky chosen priority 900, portable"
    assert outcome.line("reference") == "reference able priority 0"


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [("bf16[4,8]:1,4", "has stride 4"), ("bf16[4,8]+2", "is aligned to 4 bytes")],
)
def test_strides_and_offsets_reach_the_predicates(command, picky, tensor, reason):
    explained = command("explain", "rms_norm", tensor, "--device", "xla", "--json").json
    assert explained["backend"] == "reference"
    assert explained["candidates"][0]["status"] == "declined"
    assert reason in explained["candidates"][0]["reason"]


@pytest.mark.parametrize(
    ("mode", "code"),
    [
        (["--deterministic"], 1),
        (["--deterministic", "portable"], 1),
        (["--backend", "picky"], 1),
        (["--backend", "picky", "--fallback"], 0),
        (["--backend", "picky,reference"], 0),
    ],
)
def test_the_exit_code_says_whether_a_kernel_can_serve(command, picky, mode, code):
    argv = ["explain", "rms_norm", "bf16[4,8]:1,4", "--device", "xla", *mode]
    outcome = command(*argv)
    assert outcome.code == code
    assert ("No kernel can serve" in outcome.out) == bool(code)
    assert command(*argv, "--json").json["backend"] == (None if code else "reference")


@pytest.mark.parametrize(
    ("op", "words", "scalars"),
    [
        ("gelu", ["fp32[4]", "none"], ("none",)),
        ("gelu", ["fp32[4]", "approximate=tanh"], ("tanh",)),
        ("swiglu", ["fp32[4]", "float32[4]", "limit=none"], (None,)),
        ("rms_norm", ["fp32[4]", "none", "1e-3"], (1e-3, 0.0)),
        ("rotary", ["fp16[3,8]"] * 2 + ["fp32[3,2]"] * 2 + ["interleaved=true"], (True, 0, False)),
        ("broadcast_backward", ["fp32[2,3]", "[3]", "bf16", "-2"], ((3,), torch.bfloat16, -2.0)),
    ],
)
def test_scalars_reach_the_op(command, add_backend, op, words, scalars):
    seen = []
    accepts = Predicate("any", lambda call: seen.append(call.scalars))
    add_backend("watcher", Kernel(ops[op], ops[op].reference, accepts=accepts))
    assert command("explain", op, *words).code == 0
    assert seen[0] == scalars


@pytest.mark.parametrize(
    "line",
    [
        "kitchen.quant.int8_linear bf16[4,512] int8[8,256] fp32[] input_act=swiglu convrot=true",
        "quant.quantize_per_tensor_fp8 bf16[4,16] fp32[] float8_e5m2",
        "dequantize_nvfp4 uint8[4,8] fp32[] float8_e4m3fn[128,4]",
        "convrot_w4a4_linear bf16[4,256] int8[8,128] fp32[8] linear_dtype=int8",
        "quantize_int8_tensorwise bf16[4,16] recalculate",
    ],
)
def test_quantized_calls(command, line):
    outcome = command("explain", *line.split())
    assert outcome.code == 0
    assert all(word in outcome.out for word in line.split() if word.endswith("]"))


def test_the_notation_describes_a_tensor_as_pytorch_does():
    tensor = torch.empty(6, 4, dtype=torch.float16).T[1:]
    (meta, scalar), _ = notation.parse(["fp16[3, 6]:1,4+1", "int64[]"], {}, torch.device("cpu"))
    assert meta == type(meta).of(tensor)
    assert scalar == type(meta).of(torch.tensor(1))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "missing a required argument: 'x'"),
        (["bf16[4"], "write it like bf16[512,4096]"),
        (["bf16[-4]"], "write it like"),
        (["bf61[4]"], "did you mean bf16"),
        (["bf16[4,8]:1"], "one stride for each of its 2 axes"),
        (["bf16[4]", "bf16[5]"], "`weight`"),
        (["int32[4]"], "`x`"),
        (["4"], "`x` must be a tensor"),
        (["none"], "`x` must be a tensor"),
        (["bf16[4]", "eps=small"], "`eps` must be a number"),
        (["bf16[4]", "eps=bf16[4]"], "`eps` must be a number"),
        (["bf16[4]", "epss=1"], "did you mean eps"),
        (["bf16[4]", "eps=1", "eps=2"], "given twice"),
        (["eps=1", "bf16[4]"], "needs a name too"),
        (["bf16[4]", "--device", "toaster"], "--device is 'toaster'"),
        (["bf16[4]", "--fallback"], "needs --backend"),
    ],
)
def test_bad_arguments(command, words, message):
    outcome = command("explain", "rms_norm", *words)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
