"""Products, attention and tokens under PyTorch's compilers, autocast and checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kitchen
from kitchen.backend import TensorMeta, ops

WIDTH, VOCABULARY = 16, 11


def heads(x):
    """Turn `(B, S, 16)` into `(B, 2, S, 8)`."""
    return x.unflatten(-1, (2, 8)).transpose(1, 2)


def attention(x, weight, ids):
    q = heads(x)
    options = {"key_padding_mask": ids != 3, "causal": True, "window": 4}
    return kitchen.attention(q, q[:, :1], q[:, 1:], **options)


def attention_varlen(x, weight, ids):
    q = x.flatten(0, 1).unflatten(-1, (2, 8))
    offsets = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    options = {"max_q_len": x.shape[1], "causal": True}
    return kitchen.attention_varlen(q, q, q, offsets, offsets, **options)


def prefix_shared_attention(x, weight, ids):
    q, prefix = heads(x)[None], heads(weight[None])
    return kitchen.prefix_shared_attention(q, prefix, prefix, q, q, causal=True)


# Each takes hidden states `(B, S, 16)`, a weight `(11, 16)` and ids `(B, S)`.
CALLS = {
    "linear": lambda x, weight, ids: kitchen.linear(x, weight, weight[:, 0]),
    "gemm": lambda x, weight, ids: kitchen.gemm(x, weight.T, weight[:, 0], alpha=0.5, beta=2.0),
    "det_gemm": lambda x, weight, ids: kitchen.det_gemm(x.bfloat16(), weight.bfloat16().T),
    "attention": attention,
    "attention_varlen": attention_varlen,
    "prefix_shared_attention": prefix_shared_attention,
    "causal_softmax": lambda x, weight, ids: kitchen.causal_softmax(x),
    "embedding": lambda x, weight, ids: kitchen.embedding(ids, weight, padding_idx=2),
    "logp": lambda x, weight, ids: kitchen.logp(x[:, :-1], ids[:, 1:], temperature=0.5),
    "linear_logp": lambda x, weight, ids: kitchen.linear_logp(x, weight, ids, ignore_index=3),
}
# Autocast lowers the operands of these, as it does those of their namesakes in PyTorch.
LOWERED = {"linear", "gemm", "linear_logp", *(name for name in CALLS if "attention" in name)}
each_op = pytest.mark.parametrize("name", CALLS)


def inputs(batch=2, tokens=5, dtype=torch.float32):
    x, weight = torch.randn(batch, tokens, WIDTH), torch.randn(VOCABULARY, WIDTH)
    ids = torch.randint(VOCABULARY, (batch, tokens))
    return x.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), ids


def with_gradients(function, x, weight, ids):
    y = function(x, weight, ids)
    return y, *torch.autograd.grad(y, (x, weight), y.detach().cos(), materialize_grads=True)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Call(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.function = CALLS[name]

    def forward(self, x, weight, ids):
        return self.function(x, weight, ids)


@each_op
def test_one_compiled_graph_serves_every_size_with_the_bits_of_eager(compiled, name):
    function = compiled(CALLS[name], dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, tokens in ((3, 5), (4, 70), (2, 19)):
            given = inputs(batch, tokens)
            found, expected = (with_gradients(f, *given) for f in (function, CALLS[name]))
            assert_equal(found[0], expected[0])
            # The compiler may add up the uses of one input in another order.
            torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_inductor_compiles_them_all_in_one_graph(compiled):
    def function(*given):
        return torch.cat([call(*given).float().flatten() for call in CALLS.values()])

    given = inputs()
    found = with_gradients(compiled(function, backend="inductor"), *given)
    torch.testing.assert_close(found, with_gradients(function, *given), rtol=1e-4, atol=1e-4)


@each_op
def test_a_graph_exported_for_inference_runs_at_another_size_and_has_gradients(name):
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    example = tuple(tensor.detach() for tensor in inputs(3, 5))
    program = torch.export.export(Call(name), example, dynamic_shapes=(sizes, None, sizes))
    assert ops[name].torch_op in [node.target for node in program.graph.nodes]
    given = inputs(2, 70)
    torch.testing.assert_close(*(with_gradients(f, *given) for f in (program.module(), Call(name))))


@each_op
@pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])
def test_autocast_lowers_the_operands_of_products_only(compiled, name, compile_it):
    x, weight, ids = inputs()
    # A bias is not lowered, so give it values that bf16 holds.
    weight = weight.detach().bfloat16().float().requires_grad_()
    lowered = (x.bfloat16(), weight.bfloat16()) if name in LOWERED else (x, weight)
    function = compiled(CALLS[name]) if compile_it else CALLS[name]
    with kitchen.use("reference"):
        expected = CALLS[name](*lowered, ids)
        with torch.autocast("cpu", torch.bfloat16):
            found, *gradients = with_gradients(function, x, weight, ids)
    assert_equal(found, expected)
    assert {gradient.dtype for gradient in gradients} == {torch.float32}


@each_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(name, reentrant):
    def gradients(function):
        torch.manual_seed(0)
        x, weight, ids = inputs()
        y = function(x, weight, ids)
        y.backward(y.detach().cos())
        return y, x.grad, weight.grad

    found = gradients(lambda *given: checkpoint(CALLS[name], *given, use_reentrant=reentrant))
    assert_equal(found, gradients(CALLS[name]))


@each_op
def test_meta_tensors_get_the_real_layouts_and_run_no_kernel(name):
    given = inputs(dtype=torch.bfloat16)
    hollow = [tensor.detach().to("meta").requires_grad_(tensor.requires_grad) for tensor in given]
    with kitchen.trace() as calls:
        found = with_gradients(CALLS[name], *hollow)
    assert calls == []
    for tensor, real in zip(found, with_gradients(CALLS[name], *given), strict=True):
        assert tensor.is_meta
        assert (tensor.shape, tensor.stride(), tensor.dtype) == (
            real.shape,
            real.stride(),
            real.dtype,
        )


@each_op
def test_explain_names_the_kernel_that_then_serves(monkeypatch, name):
    function, explained = getattr(kitchen, name), []

    def explain_and_run(*args, **kwargs):
        explained.append(kitchen.explain(function, *args, **kwargs))
        return function(*args, **kwargs)

    monkeypatch.setattr(kitchen, name, explain_and_run)
    with torch.no_grad(), kitchen.trace() as calls:
        CALLS[name](*inputs())
    assert [(e.op, e.kernel) for e in explained] == [(call.op, call.kernel) for call in calls]


def test_explain_for_a_device_that_is_absent(core_alone):
    q = TensorMeta.contiguous((1, 4, 9, 64), torch.bfloat16, "cuda")
    assert kitchen.explain(kitchen.attention, q, q, q, causal=True).backend == "torch"
    capped = kitchen.explain(kitchen.attention, q, q, q, softcap=30.0)
    assert capped.backend == "reference"
    assert "has no softcap" in str(capped)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("attention", "return_lse"),
        ("attention_varlen", "return_lse"),
        ("prefix_shared_attention", "return_lse"),
        ("logp", "return_statistics"),
        ("linear_logp", "return_statistics"),
    ],
)
def test_what_backward_needs_is_computed_only_for_a_gradient(name, flag):
    given = inputs()
    with kitchen.trace() as calls:
        CALLS[name](*(tensor.detach() for tensor in given))
        with torch.no_grad():
            CALLS[name](*given)
        with_gradients(CALLS[name], *given)
    assert [record.call[flag] for record in calls if record.op == name] == [False, False, True]


@pytest.mark.parametrize("name", ["attention", "causal_softmax", "logp", "linear_logp"])
def test_a_second_derivative_raises(name):
    x, weight, ids = inputs()
    (gradient,) = torch.autograd.grad(CALLS[name](x, weight, ids).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


def test_a_frozen_weight_does_not_keep_the_input_of_linear():
    x, weight, _ = inputs()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape), lambda t: t):
        kitchen.linear(x, weight.detach())
    assert kept == [weight.shape]
