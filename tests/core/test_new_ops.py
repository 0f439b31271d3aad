"""A third party defines ops with the same means as the core."""

import threading

import pytest
import torch
from torch import Tensor

import kitchen
from kitchen.backend import Backward, Kernel, Op, ops


def scale(x: Tensor, factor: float) -> Tensor:
    return x * factor


@pytest.fixture
def scale_op(define):
    def gradients(saved, grad):
        return {"x": op.call(grad, saved.factor)}

    op = define(scale, backward=Backward(gradients))
    return op


def test_a_plugin_defines_an_op_through_its_hook(add_plugin, define, served, x):
    kitchen.silu(x)  # The reference backend has already listed its kernels.
    defined = []

    def kitchen_ops():
        defined.append(define(scale))
        return defined

    add_plugin("extension", kitchen_ops=kitchen_ops)
    (op,) = defined
    assert ops[op.name] is op
    assert torch.equal(op.call(x, 2), x + x)
    assert served(op.call, x, 2) == "reference"


def test_defining_an_op_does_not_wait_for_a_backend_that_is_loading(add_backend, define, served, x):
    """The backend may in turn be waiting to import the module that defines the op."""
    defined = []
    thread = threading.Thread(target=lambda: defined.append(define(scale)))

    def probe():
        thread.start()
        thread.join(10)
        return None if defined else "it waited in vain"

    add_backend("vendor", ops.silu, probe=probe)
    assert served(kitchen.silu, x) == "vendor"
    assert served(defined[0].call, x, 2) == "reference"


def test_a_new_op_is_dispatched_like_any_other(scale_op, add_backend, served, x):
    @scale_op.function
    def double(x):
        return scale_op.call(x, 2.0)

    add_backend("vendor", scale_op)
    assert served(double, x) == kitchen.explain(double, x).backend == "vendor"
    with kitchen.use("reference", ops=double):
        assert served(double, x) == "reference"


def test_a_new_op_has_gradients_and_compiles(scale_op, compiled, x):
    assert torch.autograd.gradcheck(scale_op.call, (x.double().requires_grad_(), 3.0))
    compiled(lambda x: scale_op.call(x, 3.0))(x.requires_grad_()).sum().backward()
    assert x.grad.eq(3).all()


def test_a_new_op_passes_opcheck(scale_op, x):
    torch_op = getattr(torch.ops.kitchen, scale_op.name).default
    results = torch.library.opcheck(torch_op, (x.requires_grad_(), 3.0, ""))
    assert set(results.values()) == {"SUCCESS"}


def test_an_op_without_a_backward_pass_says_so(define, x):
    y = define(scale).call(x.requires_grad_(), 2.0)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        y.sum().backward()


def test_a_new_in_place_op_gets_the_same_guards(define, x):
    def assign_(x: Tensor, source: Tensor) -> None:
        x.copy_(source)

    op = define(assign_, suffix="_", writes=("x",), check=lambda x, source: None)
    op.call(x[0], x[1])
    assert torch.equal(x[0], x[1])
    with pytest.raises(ValueError, match="`x` and `source` share memory"):
        op.call(x[0, :4], x[0, 3:7])


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_every_kind_of_scalar_arrives_as_declared(define, x, needs_gradient):
    seen = []

    def reference(
        x: Tensor,
        number: float,
        count: int,
        flag: bool,
        dtype: torch.dtype,
        sizes: tuple[int, ...],
        label: str | None,
    ) -> Tensor:
        seen.extend((number, count, flag, dtype, sizes, label))
        return x + 1

    define(reference).call(x.requires_grad_(needs_gradient), 1, 2, True, torch.int8, [3], None)
    assert repr(seen) == "[1.0, 2, True, torch.int8, (3,), None]"


def test_a_parameter_may_be_named_like_a_builtin(define, x):
    def repeat(x: Tensor, type: str) -> Tensor:
        return x * len(type)

    assert torch.equal(define(repeat).call(x, "ab"), x + x)


def test_check_values_runs_before_every_call_even_a_hit(define):
    def check_values(x, factor):
        if x.min() < 0:
            raise IndexError("negative")

    op = define(scale, check_values=check_values)
    op.call(torch.ones(2), 1.0)
    with pytest.raises(IndexError, match="negative"):
        op.call(-torch.ones(2), 1.0)


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda saved, grad: {"input": grad}, TypeError, r"the keys \['input'\].* among \['x'\]"),
        (lambda saved, grad: grad, TypeError, "gave a Tensor, but must give a dict"),
        (lambda saved, grad: {"x": saved.x}, AttributeError, "`x` was not saved"),
    ],
)
def test_a_mistaken_backward_formula_says_what_is_needed(define, x, formula, error, message):
    y = define(scale, backward=Backward(formula)).call(x.requires_grad_(), 2.0)
    with pytest.raises(error, match=message):
        y.sum().backward()


@pytest.mark.parametrize("check", [lambda x, factor: None, lambda x, factor: x.shape])
def test_a_check_must_describe_the_result(define, x, check):
    with pytest.raises(TypeError, match="must give a TensorMeta"):
        define(scale, check=check).call(x, 2.0)


def test_a_kernel_that_calls_its_own_op_is_named_once(scale_op, add_backend, x):
    add_backend("vendor", Kernel(scale_op, lambda x, factor: scale_op.call(x, factor)))
    with pytest.raises(RecursionError) as caught:
        scale_op.call(x, 2.0)
    assert str(caught.value).count("in kernel 'vendor'") == 1


def by_keyword(x: Tensor, *, factor: float) -> Tensor: ...
def unannotated(x, factor: float) -> Tensor: ...
def scalar_first(factor: float, x: Tensor) -> Tensor: ...
def reserved(x: Tensor, kitchen_mode: str) -> Tensor: ...
def returns_number(x: Tensor) -> float: ...


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("silu", {}, ValueError, "already defined"),
        ("My-Op", {}, ValueError, "the name of an op"),
        ("bad_", {}, ValueError, "if and only if it has `writes`"),
        ("bad", {"writes": ("x",)}, ValueError, "if and only if it has `writes`"),
        ("bad_", {"writes": ("factor",)}, TypeError, "must name tensor parameters"),
        ("bad_", {"writes": ("x",), "backward": Backward(dict)}, ValueError, "backward pass"),
        ("bad", {"backward": Backward(dict, saves=("y",))}, ValueError, r"`saves` names \['y'\]"),
        ("bad", {"backward": Backward(dict, saves="x")}, TypeError, "must be a tuple of names"),
        ("bad", {"backward": Backward(dict, describes=("y",))}, ValueError, "`describes` names"),
        ("bad", {"backward": scale}, TypeError, "`backward` must be a Backward"),
        ("bad", {"reference": by_keyword}, TypeError, "no keyword-only parameter"),
        ("bad", {"reference": unannotated}, TypeError, "`x` is annotated None"),
        ("bad", {"reference": scalar_first}, TypeError, "tensors must come first"),
        ("bad", {"reference": reserved}, TypeError, "no parameter may start with"),
        ("bad", {"reference": returns_number}, TypeError, "must return a tensor"),
    ],
)
def test_a_malformed_op_is_refused_and_not_defined(name, options, error, message):
    before = list(ops)
    with pytest.raises(error, match=message):
        Op(name, **{"family": "test", "reference": scale, "check": print, **options})
    assert list(ops) == before
