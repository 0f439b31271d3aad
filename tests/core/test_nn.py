"""`kitchen.nn` against `torch.nn` in float64."""

import copy
import pickle

import pytest
import torch

import kitchen


@pytest.mark.parametrize("shape", [8, (3, 8)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RMSNorm", {"eps": 0.1}),
        ("RMSNorm", {"eps": 0.1, "elementwise_affine": False}),
        ("LayerNorm", {"eps": 0.1}),
        ("LayerNorm", {"bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
    ],
)
def test_a_module_loads_and_matches_its_namesake(name, options, shape):
    theirs = getattr(torch.nn, name)(shape, dtype=torch.float64, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(kitchen.nn, name)(shape, **options)
    ours.load_state_dict(theirs.state_dict())
    x, grad = torch.randn(2, 2, 3, 8)

    def results(module, dtype):
        leaf = x.to(dtype).requires_grad_()
        y = module(leaf)
        return y, *torch.autograd.grad(y, (leaf, *module.parameters()), grad.to(dtype))

    with kitchen.trace() as calls:
        found = results(ours, torch.float32)
    assert len(calls) == 2
    expected = [result.float() for result in results(theirs, torch.float64)]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_eps_of_none_is_pytorchs_default(x, dtype):
    tiny = (x * 1e-4).to(dtype)
    expected = torch.nn.RMSNorm(8, dtype=dtype)(tiny)
    torch.testing.assert_close(kitchen.nn.RMSNorm(8, eps=None, dtype=dtype)(tiny), expected)


def test_with_an_offset_the_weight_starts_at_zero(x):
    gemma = kitchen.nn.RMSNorm(8, weight_offset=1.0)
    assert gemma.weight.eq(0).all()
    torch.testing.assert_close(gemma(x), torch.nn.RMSNorm(8, eps=1e-6)(x))
    assert "weight_offset=1.0" in repr(gemma)
    with pytest.raises(ValueError, match="must be 0 without a weight"):
        kitchen.nn.RMSNorm(8, elementwise_affine=False, weight_offset=1.0)


@pytest.mark.parametrize("module_type", [kitchen.nn.RMSNorm, kitchen.nn.LayerNorm])
class TestEachModule:
    def test_a_wrong_width_is_refused_even_without_a_weight(self, module_type, x):
        with pytest.raises(ValueError, match=r"has shape \[3, 8\], but must be \[\.\.\., 7\]"):
            module_type(7, elementwise_affine=False)(x)

    def test_it_can_be_copied_and_pickled(self, module_type, x):
        module = module_type(8, eps=0.5)
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert torch.equal(twin(x), module(x))

    def test_it_can_be_built_on_the_meta_device(self, module_type, x):
        module = module_type(8, device="meta").to_empty(device="cpu")
        module.reset_parameters()
        assert torch.equal(module(x), module_type(8)(x))

    def test_it_compiles_whole(self, module_type, compiled, x):
        module = module_type((3, 8))
        assert torch.equal(compiled(module)(x), module(x))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Linear", {}),
        ("Linear", {"bias": False}),
        ("Embedding", {}),
        ("Embedding", {"padding_idx": -2}),
    ],
)
class TestLinearAndEmbedding:
    @pytest.fixture
    def given(self, name, x):
        return x if name == "Linear" else torch.tensor([6, 1, 6])

    def test_it_loads_and_matches_its_namesake(self, name, options, given):
        theirs = getattr(torch.nn, name)(8, 5, dtype=torch.float64, **options)
        ours = getattr(kitchen.nn, name)(8, 5, **options)
        ours.load_state_dict(theirs.state_dict())
        grad = torch.randn(3, 5)

        def results(module):
            y = module(given.to(module.weight.dtype) if name == "Linear" else given)
            gradients = torch.autograd.grad(y, list(module.parameters()), grad.to(y.dtype))
            return [tensor.float() for tensor in (y, *gradients)]

        with kitchen.trace() as calls:
            found = results(ours)
        assert calls[0].op == name.lower()
        torch.testing.assert_close(found, results(theirs))

    def test_it_can_be_copied_pickled_and_compiled(self, name, options, given, compiled):
        module = getattr(kitchen.nn, name)(8, 5, **options)
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled(module)):
            assert torch.equal(twin(given), module(given))


def test_a_head_never_rounds_its_logits(x):
    head = kitchen.nn.Linear(8, 5, dtype=torch.bfloat16, out_dtype=torch.float32)
    exact = x.bfloat16().double() @ head.weight.double().T + head.bias.double()
    torch.testing.assert_close(head(x.bfloat16()), exact.float())
    assert "out_dtype=torch.float32" in repr(head)
    with pytest.raises(TypeError, match="`out_dtype` is int8"):
        kitchen.nn.Linear(8, 5, out_dtype=torch.int8)


@pytest.mark.parametrize("option", ["max_norm", "scale_grad_by_freq", "sparse"])
def test_an_embedding_refuses_what_it_would_ignore(option):
    with pytest.raises(ValueError, match=f"`{option}` is 1, but must be"):
        kitchen.nn.Embedding(8, 5, **{option: 1})
