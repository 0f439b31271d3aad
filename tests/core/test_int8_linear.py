"""`kitchen.nn.Int8Linear` against float64, and against comfy-kitchen's checkpoints."""

import copy
import json
import pickle

import pytest
import torch

import kitchen
from kitchen.nn import Int8Linear

ROTATIONS = pytest.mark.parametrize("convrot", [False, True])


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(256, 24)


@pytest.fixture
def x():
    return torch.randn(2, 5, 256, generator=torch.Generator().manual_seed(1))


def error(layer, linear, x):
    expected = copy.deepcopy(linear).double()(x.double())
    return ((layer(x).double() - expected).norm() / expected.norm()).item()


def described(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@ROTATIONS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_is_close_to_the_float_layer(linear, x, convrot, dtype):
    layer = Int8Linear.from_float(linear.to(dtype), convrot=convrot)
    with kitchen.trace() as calls:
        assert layer(x.to(dtype)).dtype == dtype
    assert [call.op for call in calls] == ["int8_linear"]
    assert error(layer, linear, x.to(dtype)) < 0.012
    assert layer(x[:0]).shape == (0, 5, 24)


def test_rotation_repairs_an_outlier(linear, x):
    x[..., 3] = 100
    linear.weight.data[:, 3] = 0
    plain, rotated = (Int8Linear.from_float(linear, convrot=each) for each in (False, True))
    assert error(rotated, linear, x) < 0.5 * error(plain, linear, x)


@pytest.mark.parametrize(("features", "group"), [(4096, 256), (576, 64), (48, 16), (40, 4)])
def test_the_group_is_the_widest_that_fits(features, group):
    assert Int8Linear(features, 1, convrot=True).convrot_groupsize == group


def test_a_weight_is_the_same_in_any_pieces(linear, monkeypatch):
    whole = Int8Linear.from_float(linear, convrot=True).state_dict()
    monkeypatch.setattr("kitchen.nn.int8_linear._PIECE_ELEMENTS", 5 * 256)
    pieces = Int8Linear.from_float(linear, convrot=True).state_dict()
    torch.testing.assert_close(pieces, whole, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["to", "type"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_cast_keeps_the_codes_and_the_scales(linear, method, dtype):
    layer = Int8Linear.from_float(linear)
    before = layer.weight_scale.clone()
    getattr(torch.nn.Sequential(layer), method)(dtype)
    torch.testing.assert_close(layer.weight_scale, before, rtol=0, atol=0)
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.int8, dtype)
    assert layer.to("meta", torch.float16).weight_scale.is_meta


def test_the_result_has_the_dtype_of_autocast_or_that_asked_for(x):
    head = Int8Linear.from_float(kitchen.nn.Linear(256, 8, out_dtype=torch.float32))
    assert head(x.bfloat16()).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert (Int8Linear(256, 8)(x).dtype, head(x).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_on_the_meta_device_loads(linear, x, assign):
    source = Int8Linear.from_float(linear, convrot=True)
    with torch.device("meta"):
        layer = Int8Linear.from_float(torch.nn.Linear(256, 24), convrot=True)
        assert layer(x.to("meta")).shape == (2, 5, 24)
    layer = layer if assign else layer.to_empty(device="cpu")
    layer.load_state_dict(source.state_dict(), assign=assign)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(each(x), source(x))
        assert not each(x).requires_grad


def test_version_1_is_what_it_always_was():
    text = (
        '{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 4,'
        ' "kitchen_version": 1}'
    )
    stored = {
        "bias": torch.tensor([0.5]),
        "weight": torch.tensor([[127, 127, 127, -127]], dtype=torch.int8),
        "weight_scale": torch.tensor([[0.25]]),
        "comfy_quant": described(text),
    }
    linear = torch.nn.Linear(4, 1)
    linear.load_state_dict({"weight": torch.tensor([[63.5, 0, 0, 0]]), "bias": stored["bias"]})
    written = Int8Linear.from_float(linear, convrot=True).state_dict()
    torch.testing.assert_close(dict(written), stored, rtol=0, atol=0)
    layer = Int8Linear(4, 1, convrot=True)
    layer.load_state_dict(stored)
    assert layer(torch.tensor([254.0, 0, 0, 0])).item() == 254 * 63.5 + 0.5


@pytest.mark.parametrize(
    "options", [{}, {"per_channel": True}, {"per_channel": True, "convrot": True}], ids=str
)
def test_it_loads_what_comfy_kitchen_stores(linear, x, options):
    tensor = pytest.importorskip("comfy_kitchen.tensor")
    theirs = tensor.QuantizedTensor.from_float(
        linear.weight.data, "TensorWiseINT8Layout", **options
    )
    state = theirs.state_dict("weight")
    if "convrot" in options:
        state["comfy_quant"] = described('{"format": "int8_tensorwise", "convrot": true}')
    layer = Int8Linear(256, 24, False, convrot="convrot" in options)
    keys = list(state)
    layer.load_state_dict(state)
    assert list(state) == keys
    expected = torch.nn.functional.linear(x, theirs)
    assert (layer(x) - expected).norm() < 1e-3 * expected.norm()


@ROTATIONS
def test_comfy_kitchen_decodes_what_it_stores(linear, convrot):
    tensor = pytest.importorskip("comfy_kitchen.tensor")
    state = Int8Linear.from_float(linear, convrot=convrot).state_dict()
    fields = json.loads(bytes(state["comfy_quant"].tolist()))
    layout = tensor.TensorWiseINT8Layout
    rotation = {name: value for name, value in fields.items() if name.startswith("convrot")}
    params = layout.Params(state["weight_scale"], torch.float32, (24, 256), **rotation)
    difference = layout.dequantize(state["weight"], params) - linear.weight
    assert difference.norm() < 0.01 * linear.weight.norm()


_FORMAT = '"format": "int8_tensorwise"'


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("convrot", "name", "value", "message"),
    [
        (False, "weight", torch.ones(24, 256), "`0.weight` is fp32, but must be int8"),
        (False, "weight", torch.ones(256, 24, dtype=torch.int8), r"must be \[24, 256\]"),
        (False, "weight_scale", torch.ones(24, 2), r"must be \[24, 1\], \[24\] or one element"),
        (False, "weight_scale", torch.ones(24, dtype=torch.int32), "must be a float"),
        (False, "comfy_quant", f'{{{_FORMAT}, "convrot": true}}', "is rotated with"),
        (False, "comfy_quant", f'{{{_FORMAT}, "params": {{"convrot": true}}}}', "is rotated with"),
        (True, "comfy_quant", f'{{{_FORMAT}, "convrot": true, "convrot_groupsize": 64}}', "=64"),
        (True, "comfy_quant", f"{{{_FORMAT}}}", "is not rotated"),
        (True, "comfy_quant", None, "has no `comfy_quant`"),
        (False, "comfy_quant", '{"format": "convrot_w4a4"}', "must name 'int8_tensorwise'"),
        (False, "comfy_quant", f'{{{_FORMAT}, "kitchen_version": 2}}', "has version 2"),
        (False, "comfy_quant", "[1", "JSON object"),
        (False, "comfy_quant", {"format": "int8_tensorwise", "convrot": True}, "must be a tensor"),
        (False, "comfy_quant", f'{{{_FORMAT}, "convrot": 1, "convrot_groupsize": null}}', "=None"),
        (False, "weight_scale", None, "has no `weight_scale`"),
    ],
)
def test_a_state_that_does_not_suit_writes_nothing(linear, convrot, name, value, message, assign):
    state = Int8Linear.from_float(linear, convrot=convrot).state_dict(prefix="0.")
    state[f"0.{name}"] = described(value) if isinstance(value, str) else value
    state = {key: tensor for key, tensor in state.items() if tensor is not None}
    layer = Int8Linear(256, 24, convrot=convrot)
    with pytest.raises(RuntimeError, match=message):
        torch.nn.Sequential(layer).load_state_dict(state, strict=False, assign=assign)
    assert not layer.weight.any()
    assert not layer.bias.any()


def test_a_subclass_is_taken_only_if_it_computes_the_same():
    class Named(torch.nn.Linear):
        pass

    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert Int8Linear.from_float(Named(8, 2)).weight.any()
    with pytest.raises(TypeError, match="Doubled, whose own `forward` would be lost"):
        Int8Linear.from_float(Doubled(8, 2))


def test_a_float_weight_cannot_be_assigned(linear):
    with pytest.raises(TypeError, match="`weight` of an Int8Linear is fp32, but must be int8"):
        Int8Linear(256, 24).weight = linear.weight


def test_it_says_that_it_cannot_train(linear, x):
    result = Int8Linear.from_float(linear)(x.requires_grad_())
    with pytest.raises(RuntimeError, match="no backward pass for int8_linear"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: Int8Linear(6, 2, convrot=True), ValueError, "needs a multiple of 4"),
        (lambda: Int8Linear(8, 2, convrot=True, convrot_groupsize=8), ValueError, "power of 4"),
        (lambda: Int8Linear(8, 2, convrot=True, convrot_groupsize=16), ValueError, "divide 8"),
        (lambda: Int8Linear(8, 2, convrot_groupsize=4), ValueError, "without `convrot`"),
        (lambda: Int8Linear(8, 2, convrot=4), TypeError, "`convrot` must be a bool"),
        (lambda: Int8Linear(1 << 17, 2), ValueError, "overflow int32"),
        (lambda: Int8Linear(8, 2, dtype=torch.int8), TypeError, "`dtype` is int8"),
        (lambda: Int8Linear(8, 2, out_dtype=torch.int8), TypeError, "`out_dtype` is int8"),
        (lambda: Int8Linear.from_float(Int8Linear(8, 2)), TypeError, "must be a torch.nn.Linear"),
        (lambda: Int8Linear.from_float(torch.nn.LazyLinear(2)), ValueError, "is lazy"),
        (lambda: Int8Linear(8, 2)(torch.ones(7)), ValueError, "the last axis of `x`"),
        (lambda: Int8Linear(8, 2)(torch.ones(8, dtype=torch.int8)), TypeError, "`x` is int8"),
        (lambda: Int8Linear(8, 2)([1.0] * 8), TypeError, "`x` must be a tensor"),
    ],
)
def test_bad_arguments(make, kind, message):
    with pytest.raises(kind, match=message):
        make()
