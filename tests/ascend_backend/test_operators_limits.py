"""What torch_npu cannot serve is declined before dispatch, and what it raises reaches the user."""

import collections
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kitchen
from ascend_backend.schema.sampled import sampled_calls
from kitchen.backend import TensorMeta
from kitchen.dispatch import registry
from kitchen.dispatch.meta import dtype_name
from kitchen_ascend import operators
from kitchen_ascend.operators import vendor

KERNELS = ("ascend.torch_npu", "ascend.torch_npu_staged")
DECLINED = Path(__file__).with_name("declined.txt")


def rope(x, table, function=kitchen.apply_rope_split_half1):
    return function, [x, [*table, x[-1] // 2, 2, 2]], {}


def interleaved(x, table):
    return rope(x, table, kitchen.apply_rope1)


def attention(heads=1, keys=2, width=4, value_width=None, **options):
    values = [1, 1, keys, value_width or width]
    return kitchen.attention, [[1, heads, 2, width], [1, 1, keys, width], values], options


def of_rank(function, rank):
    return function, [[1] * (rank - 1) + [4]], {}


# Each has a call at a limit, one just past it, and a part of the reason.
LIMITS = [
    (rope([1, 2, 2, 894], [2]), rope([1, 2, 2, 896], [2]), "fewer than 896 channels, not 896"),
    (rope([2, 999, 2, 82], [2]), rope([2, 1000, 2, 82], [2]), "heads below 1000, not 1000"),
    (rope([999, 3, 2, 2], [3, 1]), rope([1000, 3, 2, 2], [3, 1]), "heads below 1000, not 1000"),
    (interleaved([3, 2, 333, 2], [2, 1]), interleaved([2, 2, 500, 2], [2, 1]), "batch * heads"),
    (interleaved([2, 3, 4, 2], [2, 3, 1]), interleaved([2, 3, 4, 2], [2, 1, 4]), "one axis only"),
    (rope([32, 32, 128, 16], [128]), rope([32, 32, 127, 16], [127]), "up to 1016 for this length"),
    (rope([2, 3, 2, 82], [2, 1, 2]), rope([2, 3, 2, 78], [2, 1, 2]), "up to 0 for this length"),
    (rope([2, 3, 2, 16], [2, 1, 2]), rope([2, 3, 2, 3, 2], [2, 1, 2, 1]), "and the batch only"),
    (of_rank(kitchen.rms_norm, 8), of_rank(kitchen.rms_norm, 9), "9 axes, more than 8"),
    (attention(heads=256), attention(heads=257), "heads from 1 to 256, not 257"),
    (attention(width=768), attention(width=769), "head size from 1 to 768, not 769"),
    (attention(value_width=4), attention(value_width=5), "head size of v from 1 to 4, not 5"),
    (attention(keys=1), attention(keys=0), "keys from 1 to 1048576, not 0"),
    (attention(keys=1 << 20, width=1), attention(keys=(1 << 20) + 1, width=1), "not 1048577"),
    (attention(), attention(softcap=2.0), "has no softcap"),
    (attention(), attention(out_dtype=torch.float16), "its result in the dtype of q"),
]


def run_and_compare(npu, function, shapes, options):
    """Return the backend that served a call, once its answer is seen to be right."""
    tensors = [torch.randn(shape) for shape in shapes]
    with kitchen.use("reference"):
        expected = function(*tensors, **options)
    with kitchen.use(*KERNELS, "reference"), kitchen.trace() as calls:
        found = function(*(tensor.to(npu) for tensor in tensors), **options)
    torch.testing.assert_close(found.cpu(), expected)
    return calls[0].backend


def reasons(function, *arguments, **options):
    candidates = kitchen.explain(function, *arguments, **options).candidates
    return [c.reason for c in candidates if c.kernel in KERNELS and c.status == "declined"]


@pytest.mark.parametrize(("within", "past", "reason"), LIMITS, ids=[limit[2] for limit in LIMITS])
def test_a_call_just_past_a_limit_is_declined_and_still_right(npu, within, past, reason):
    assert run_and_compare(npu, *within) == "ascend"
    assert run_and_compare(npu, *past) == "reference"
    function, shapes, options = past
    metas = [TensorMeta.contiguous(shape, torch.float32, npu) for shape in shapes]
    assert reason in reasons(function, *metas, **options)[0]


@pytest.mark.parametrize(
    ("shape", "reason"),
    [([(2 << 20) + 1, 1, 1, 1], "a batch from 1 to"), ([1, 1, (1 << 20) + 1, 1], "queries from 1")],
)
def test_attention_declines_what_is_too_large_to_run_here(npu, shape, reason):
    def declined(shape):
        q = TensorMeta.contiguous(shape, torch.float32, npu)
        k = TensorMeta.contiguous([shape[0], 1, 1, 1], torch.float32, npu)
        return reasons(kitchen.attention, q, k, k)

    assert not declined([max(size - 1, 1) for size in shape])
    assert reason in declined(shape)[0]


@pytest.mark.parametrize(("width", "backend"), [(8, "ascend"), (9, "reference")])
def test_the_gradient_of_swiglu_needs_whole_blocks(npu, width, backend):
    inputs = torch.randn(2, 3, width, requires_grad=True)
    (expected,) = torch.autograd.grad(
        (torch.nn.functional.silu(inputs[0]) * inputs[1]).sum(), inputs
    )
    with kitchen.use(*KERNELS, "reference"), kitchen.trace() as calls:
        (found,) = torch.autograd.grad(kitchen.swiglu(*inputs.to(npu)).sum(), inputs)
    assert [call.backend for call in calls] == ["ascend", backend]
    torch.testing.assert_close(found, expected)


def declined_samples():
    """List, under each limit, the required samples that no torch_npu kernel of an op accepts."""
    table, declined = operators.table(), collections.defaultdict(dict)
    for source, sample, dtype, call, _ in sampled_calls():
        found = [kernel.accepts.decline(call) for kernel in table if kernel.op is call.op]
        if sample.required and all(found) and "the `torch` backend calls" not in found[0]:
            name = f"{source}/{sample.name}" + f" ({call.op.name})" * (call.op.name != source)
            declined[found[-1]].setdefault(name, {})[dtype_name(dtype)] = None
    lines = []
    for reason, samples in sorted(declined.items()):
        lines += [reason, *(f"    {name}: {' '.join(d)}" for name, d in sorted(samples.items()))]
    return lines


def test_the_list_of_declined_samples_is_exact():
    listed = [line for line in DECLINED.read_text().splitlines() if line and line[0] != "#"]
    assert declined_samples() == listed


# An older torch_npu


@pytest.fixture
def definition():
    """The stand-in's means to replace an operator. Kitchen must then choose anew."""
    yield importlib.import_module("torch_npu.operators.definition")
    registry.forget_choices()


def served():
    """Return the ops that have a kernel for some sample."""
    table = operators.table()
    calls = [sampled.call for sampled in sampled_calls() if sampled.sample.required]
    return {
        kernel.op.name
        for kernel in table
        if any(call.op is kernel.op and not kernel.accepts.decline(call) for call in calls)
    }


RMS_ROPE = {"rms_rope", "rms_rope_", "rms_rope_backward"}
LOSSES = {
    "npu_rotary_mul": {"rope", "rope_", "rotary", "rotary_", *RMS_ROPE},
    "npu_rms_norm": {"rms_norm", "rms_norm_backward", *RMS_ROPE},
    "npu_rms_norm_backward": {"rms_norm_backward", "rms_rope_backward"},
    "npu_add_rms_norm": set(),
    "npu_swiglu_backward": {"swiglu_backward"},
    "npu_clipped_swiglu": set(),
    "npu_gelu": {"gelu", "geglu", "geglu_backward"},
    "npu_gelu_backward": {"gelu_backward", "geglu_backward"},
    "npu_fusion_attention": {"attention"},
    "npu_fusion_attention_grad": {"attention_backward"},
    "aten::mm.dtype": {"linear", "linear_weight_backward", "gemm", "convrot_w4a4_linear"},
    "npu_dynamic_quant": {"int8_linear"},
    "npu_quantize": {"quantize_int8_tensorwise", "int8_linear", "convrot_w4a4_linear"},
    "npu_quant_matmul": {"quant_gemm", "int8_linear", "convrot_w4a4_linear"},
    "npu_scatter_pa_kv_cache": {"store_kv_"},
    "npu_fused_infer_attention_score": {"paged_attention", "decode_attention"},
}


@pytest.mark.stand_in
@pytest.mark.parametrize("name", LOSSES)
def test_an_older_torch_npu_loses_only_what_it_lacks(definition, name):
    before = served()
    assert operators.missing() == []
    with definition.without(name):
        assert operators.missing() == [name.removeprefix("aten::")]
        assert before - served() == LOSSES[name]


@pytest.mark.stand_in
@pytest.mark.parametrize(("name", "limit"), [("npu_swiglu", None), ("npu_clipped_swiglu", 1.0)])
def test_swiglu_needs_only_the_operator_for_its_limit(npu, definition, name, limit):
    with definition.without(name):
        registry.forget_choices()
        for tried in (None, 1.0):
            backend = run_and_compare(npu, kitchen.swiglu, [[2, 4], [2, 4]], {"limit": tried})
            assert backend == ("reference" if tried == limit else "ascend")


@pytest.mark.stand_in
def test_without_rotary_mode_halves_are_still_rotated(npu, definition):
    _, formula = definition.operators["npu_rotary_mul"]
    older = "(Tensor self, Tensor r1, Tensor r2) -> Tensor"
    with definition.replaced("npu_rotary_mul", older, formula):
        registry.forget_choices()
        assert operators.missing() == ["npu_rotary_mul(rotary_mode)"]
        assert run_and_compare(npu, *rope([1, 2, 3, 4], [3])) == "ascend"
        assert run_and_compare(npu, *interleaved([1, 2, 3, 4], [3])) == "reference"
        x, table = torch.ones(4, device=npu), torch.ones(2, 2, 2, device=npu)
        assert "has no npu_rotary_mul(rotary_mode)" in reasons(kitchen.apply_rope1, x, table)[0]


def test_each_keyword_that_is_passed_is_probed(npu, monkeypatch):
    passed, call = collections.defaultdict(set), vendor.Operator.__call__

    def noting(operator, *arguments, **keywords):
        passed[operator].update(keywords)
        return call(operator, *arguments, **keywords)

    monkeypatch.setattr(vendor.Operator, "__call__", noting)
    x = torch.ones(1, 2, 4, 8, device=npu, requires_grad=True)
    table = torch.ones(4, 2, 2, device=npu)
    with kitchen.use(*KERNELS):
        results = [
            kitchen.apply_rope1(x, table),
            kitchen.apply_rope_split_half1(x, table),
            kitchen.add_rms_norm(x, x)[0],
            kitchen.swiglu(x, x),
            kitchen.swiglu(x.detach(), x.detach(), limit=1.0),
            kitchen.gelu(x),
            kitchen.attention(x, x, x, causal=True, window=2),
        ]
        sum(results).sum().backward()
        rows, cache = x.new_ones(2, 1, 16).bfloat16(), x.new_ones(2, 1, 128, 1, 16).bfloat16()
        numbers = torch.tensor([0, 2], device=npu)
        kitchen.store_kv_(rows, rows, *cache, numbers)
        indices = {
            "block_table": numbers[None, :1],
            "kv_lengths": numbers[1:],
            "cu_q_lens": numbers,
        }
        kitchen.paged_attention(rows, *cache, **indices, causal=True, window=1)
        kitchen.quant.int8_linear(rows, rows[:, 0].char(), rows[:, 0, 0])
    probed = [operator for operator in vendor.OPERATORS if operator is not vendor.WIDE_PRODUCT]
    assert passed == {operator: set(operator.keywords) for operator in probed}


@pytest.mark.stand_in
def test_an_error_from_an_operator_reaches_the_user(npu, definition):
    def failing(*arguments):
        raise RuntimeError("aicore error")

    schema, _ = definition.operators["npu_rms_norm"]
    with (
        definition.replaced("npu_rms_norm", schema, failing),
        kitchen.use(*KERNELS, "reference"),
        pytest.raises(RuntimeError, match=r"aicore error.*'ascend\.torch_npu' for rms_norm"),
    ):
        kitchen.rms_norm(torch.ones(2, 4, device=npu))


OFFLINE = """
import sys, torch
torch.utils.rename_privateuse1_backend("npu")
import kitchen
from kitchen.backend import TensorMeta
from kitchen_ascend import operators

x, table = (TensorMeta.contiguous(s, torch.bfloat16, "npu:0") for s in ([2, 896], [448, 2, 2]))
print(kitchen.explain(kitchen.gelu, x).kernel, operators.missing(), "torch_npu" in sys.modules)
print(kitchen.explain(kitchen.apply_rope1, x, table))
"""


@pytest.mark.stand_in
def test_the_limits_are_explained_without_torch_npu():
    output = subprocess.check_output([sys.executable, "-c", OFFLINE], text=True)
    assert output.startswith("ascend.torch_npu [] False")
    assert "fewer than 896 channels" in output
