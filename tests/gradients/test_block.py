"""What `invariant_gradients` does to `.grad`, what it refuses, and what it leaves behind."""

import gc
import weakref

import pytest
import torch
from torch import nn

import kitchen
from gradients import batchings
from kitchen.gradients.sums import Sums


class Block(nn.Module):
    """A model with no `input_ids`, on Kitchen's own modules and ops."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.unused = kitchen.nn.Linear(8, 8), kitchen.nn.Linear(8, 8)
        self.weight, self.bias = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        normed, x = kitchen.add_layer_norm(self.layer(x), x, self.weight, self.bias)
        return kitchen.add_rms_norm(self.layer(normed), x, self.weight)[0]


@pytest.fixture
def x():
    return torch.randn(6, 5, 8, generator=torch.Generator().manual_seed(1))


def test_samples_lie_along_the_first_axis(x):
    def run(model, pieces):
        for piece in pieces:
            (model(piece) * piece).sum().backward()

    model = Block()
    run(model, [x])
    by_autograd = batchings.taken(model)
    whole, apart = (batchings.gradients(model, run, each) for each in ([x], x.flip(0).split(4)))
    torch.testing.assert_close(whole, by_autograd)
    torch.testing.assert_close(whole, apart, rtol=0, atol=0)
    assert whole["unused.weight"] is None


def test_the_sum_is_added_to_grad_when_the_block_ends(x):
    model = Block()
    for _ in range(2):
        before = None if model.bias.grad is None else model.bias.grad.clone()
        with kitchen.invariant_gradients(model):
            model(x).square().sum().backward()
            torch.testing.assert_close(model.bias.grad, before, rtol=0, atol=0)
    assert before.any() and torch.equal(model.bias.grad, 2 * before)


def test_a_block_that_fails_leaves_nothing(build):
    model, some = build(), batchings.samples()
    kitchen.patch(model)
    with pytest.raises(KeyboardInterrupt), kitchen.invariant_gradients(model):
        batchings.single(model, some)
        raise KeyboardInterrupt
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.model._forward_pre_hooks and not model.model._forward_hooks
    batchings.single(model, some)
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_autograd_grad_and_inputs_keep_their_meaning(x):
    model = Block()
    x.requires_grad_()
    expected = torch.autograd.grad(model(x).square().sum(), (x, model.bias))
    with kitchen.invariant_gradients(model):
        found = torch.autograd.grad(model(x).square().sum(), (x, model.bias))
        model(x).square().sum().backward(inputs=[model.weight])
    torch.testing.assert_close(found, expected)
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["weight"]


def test_a_chunked_graph_is_freed_without_the_garbage_collector(build):
    model, kept = build(), []
    kitchen.patch(model, deterministic=True)
    batchings.gradients(model, batchings.chunked, batchings.samples())
    layer = model.model.layers[0].self_attn.o_proj
    layer.register_forward_hook(lambda _, x, y: kept.append(weakref.ref(y.grad_fn)))
    gc.disable()
    try:
        batchings.gradients(model, batchings.chunked, batchings.samples())
        assert kept and not any(node() for node in kept)
    finally:
        gc.enable()


def test_gradients_that_would_depend_on_the_batch_are_refused(x):
    model = Block()
    stale = model(x).sum()
    for loss in (lambda: (model(x) * model.bias).sum(), lambda: stale):
        refused = pytest.raises(RuntimeError, match="got a gradient from autograd")
        with refused, kitchen.invariant_gradients(model):
            loss().backward()
    with kitchen.invariant_gradients(model):
        late = model(x).sum()
    with pytest.raises(RuntimeError, match="must run inside it"):
        late.backward()


def test_rows_that_cannot_be_told_apart_are_refused(build):
    model = build()
    kitchen.patch(model)
    ids = torch.arange(12).view(2, 6)
    for message, pieces in [
        (r"`lm_head.weight` has the leading axes \[7\]", lambda hidden: [hidden[ids > 4]]),
        (r"has the leading axes \[6, 2\]", lambda hidden: [hidden.transpose(0, 1)]),
        ("in several pieces", lambda hidden: hidden.split(4, 1)),
        ("in several pieces", lambda hidden: hidden.detach().split(5, 1)),
    ]:
        with pytest.raises(ValueError, match=message), kitchen.invariant_gradients(model):
            for piece in pieces(model.model(ids).last_hidden_state):
                model.lm_head(piece).sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="not its `forward`"), kitchen.invariant_gradients(model):
        model.model.forward(ids, position_ids=ids % 3, use_cache=False)


def test_what_would_silently_train_on_other_gradients_is_refused(x):
    def retry():
        first = x.clone().requires_grad_()
        first.register_hook(lambda grad: 1 / 0)  # As if memory ran out.
        with pytest.raises(ZeroDivisionError):
            model(first).sum().backward()
        model.zero_grad()

    model = Block()
    model.unused.requires_grad_(False)
    for message, mistake in [
        ("a backward pass failed", retry),
        ("must step after it", torch.optim.SGD(model.parameters()).step),
        ("`unused.weight` became trainable", model.requires_grad_),
    ]:
        with pytest.raises(RuntimeError, match=message), kitchen.invariant_gradients(model):
            model(x).sum().backward()
            mistake()
        assert all(parameter.grad is None for parameter in model.parameters())


def test_a_parameters_hooks_get_its_whole_gradient_once(x):
    def run(model, pieces):
        for piece in pieces:
            model(piece).square().sum().backward()

    model, seen = Block(), []
    expected = batchings.gradients(model, run, [x])
    model.weight.register_hook(lambda grad: grad * 2)
    model.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad))
    assert torch.equal(
        batchings.gradients(model, run, x.split(2))["weight"], 2 * expected["weight"]
    )
    assert len(seen) == 1 and torch.equal(seen[0], expected["bias"])


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has none")
def test_the_sum_is_rounded_to_grad_dtype():
    layer = kitchen.nn.Linear(1, 1, dtype=torch.bfloat16)
    layer.weight.grad_dtype = torch.float32
    with kitchen.invariant_gradients(layer):
        layer(torch.tensor([[1024.0], [1.0]]).bfloat16()).sum().backward()
    assert layer.weight.grad.item() == 1025


def test_a_loss_that_outlives_a_failed_block_does_not_hold_its_sums(x, monkeypatch):
    model, made, zeros = Block(), [], Sums.zeros

    def watched(*arguments):
        sums = zeros(*arguments)
        made.append(weakref.ref(sums.highs))
        return sums

    monkeypatch.setattr(Sums, "zeros", watched)
    with pytest.raises(MemoryError), kitchen.invariant_gradients(model):
        loss = model(x).sum()
        loss.backward()
        raise MemoryError
    assert made and not any(sums() is not None for sums in made)


def test_bad_arguments_are_named():
    model = Block()
    with pytest.raises(TypeError, match="`model` must be"), kitchen.invariant_gradients([model]):
        pass
    with (
        pytest.raises(TypeError, match="`group` is 2"),
        kitchen.invariant_gradients(model, group=2),
    ):
        pass
    nested = pytest.raises(RuntimeError, match="is open already")
    with kitchen.invariant_gradients(model), nested, kitchen.invariant_gradients(model):
        pass
