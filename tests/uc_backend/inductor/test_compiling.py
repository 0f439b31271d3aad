"""What is compiled, when, and how often."""

import concurrent.futures
import functools
import math
import warnings

import pytest
import torch
from torch import Tensor

import kitchen
import kitchen_uc
from kitchen.backend import TensorMeta

LARGE = (256, 256)


def served(function, *arguments, **options):
    with kitchen.trace() as calls:
        result = function(*arguments, **options)
    return calls[0].backend, result


def norm64(x, weight):
    wide = x.double()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


def test_a_hundred_lengths_cost_one_compilation_and_the_code_runs(compilations):
    weight = torch.randn(64)
    with kitchen.use("uc"):
        for length in range(2, 102):  # One equals the batch, and one the width.
            x = torch.randn(3, length, 64)
            torch.testing.assert_close(kitchen.rms_norm(x, weight), norm64(x, weight))
        assert compilations() == 1
        with torch.profiler.profile() as compiled:
            kitchen.rms_norm(x, weight)
    with kitchen.use("reference"), torch.profiler.profile() as eager:
        kitchen.rms_norm(x, weight)
    assert "aten::rsqrt" in {event.name for event in eager.events()}
    assert {event.name for event in compiled.events()} == {"kitchen::rms_norm"}


def test_a_small_call_compiles_nothing_but_uses_what_is_there(compilations):
    small, weight = torch.randn(2, 256), torch.ones(256)
    assert served(kitchen.rms_norm, small, weight)[0] == "reference"
    assert "too few to compile for" in str(kitchen.explain(kitchen.rms_norm, small, weight))
    assert kitchen.explain(kitchen.rms_norm, torch.randn(LARGE), weight).backend == "uc"
    assert compilations() == 0
    assert served(kitchen.rms_norm, torch.randn(LARGE), weight)[0] == "uc"
    assert served(kitchen.rms_norm, small, weight)[0] == "uc"
    assert compilations() == 1
    torch.use_deterministic_algorithms(True)
    try:
        assert served(kitchen.rms_norm, small, weight)[0] == "reference"
    finally:
        torch.use_deterministic_algorithms(False)


def test_compiling_ahead_covers_both_passes(compilations):
    gate, up = torch.randn(2, 3, 8).unbind()

    def step():
        with kitchen.trace() as calls:
            kitchen.swiglu(gate.requires_grad_(), up).sum().backward()
            kitchen.linear(up.double(), up.double())
        return calls

    calls = step()
    assert [kitchen_uc.compile_ahead(calls) for _ in range(2)] == [2, 0]
    assert [call.backend for call in step()] == ["uc", "uc", "reference"]
    with pytest.raises(TypeError, match=r"`calls` holds a Tensor, but must be the list of a"):
        kitchen_uc.compile_ahead([gate])


def test_intermediate_roundings_are_kept(compilations, define):
    def twice_rounded(x: Tensor) -> Tensor:
        return ((x * 1.1).float() * 3.3).to(x.dtype)

    x = torch.randn(LARGE).bfloat16()
    backend, found = served(define(twice_rounded).call, x)
    assert backend == "uc" and torch.equal(found, twice_rounded(x))
    assert not torch.equal(found, (x.float() * 1.1 * 3.3).bfloat16())


@pytest.mark.parametrize(
    ("order", "shape"),
    [((0, 2, 1, 3), (1, 3, 5, 8)), ((0, 2, 3, 1), (2, 3, 5, 8)), ((3, 1, 0, 2), (2, 3, 1, 8))],
)
def test_a_concatenation_is_built_in_the_layout_of_its_result(order, shape, compilations, define):
    def swapped(x: Tensor) -> Tensor:
        return torch.cat([x[..., 3:] * 2, x[..., :3] + 1], -1)

    x = torch.empty_permuted(shape, order).normal_()
    with kitchen.use("uc"):
        found = define(swapped).call(x)
    assert torch.equal(found, swapped(x)) and found.permute(order).is_contiguous()


def test_a_concatenation_of_one_part_keeps_its_place(compilations, define):
    def shifted(x: Tensor, count: int) -> Tensor:
        sums = x.cumsum(0)
        return torch.cat([sums[1:], sums[:count]])

    op = define(
        shifted,
        lambda x, count: TensorMeta.contiguous(
            (x.shape[0] - 1 + count, x.shape[1]), x.dtype, x.device
        ),
    )
    x = torch.randint(9, (5, 8)).float()
    with kitchen.use("uc"):
        found = op.call(x, 0)
    assert torch.equal(found, shifted(x, 0)) and found.storage_offset() == 0


def test_a_table_that_a_reference_caches_has_data(compilations, define):
    table = functools.cache(lambda dtype: torch.linspace(0, 1, 256, dtype=dtype))

    def ramped(x: Tensor) -> Tensor:
        return x * table(x.dtype)

    op = define(ramped)
    for shape, backend in [(LARGE, "uc"), ((256,), "reference"), ((2, *LARGE), "uc")]:
        x = torch.randn(shape)
        found = served(op.call, x)
        assert found[0] == backend and torch.equal(found[1], x * torch.linspace(0, 1, 256))


def test_a_reference_may_enter_torch_compile_itself(compilations, define):
    def choosing(x: Tensor) -> Tensor:
        return torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y - 1, (x,))

    op, x = define(choosing), torch.rand(LARGE)
    with warnings.catch_warnings(action="ignore"):  # It may decline, but must not hang.
        assert torch.equal(op.call(x), x * 2) and torch.equal(op.call(-x), -x - 1)


def test_a_compilation_leaves_the_generator_to_other_threads(compilations, monkeypatch):
    from kitchen_uc.inductor import rewriting

    x, draws = torch.ones(LARGE), []

    def draw_elsewhere(graph):
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            draws.append(other.submit(torch.rand, 4).result())

    monkeypatch.setattr(rewriting, "skip_needless_roundings", draw_elsewhere)
    torch.manual_seed(0)
    assert served(kitchen.rms_norm, x, x[0])[0] == "uc"
    found = torch.cat([*draws, torch.rand(4)])
    torch.manual_seed(0)
    assert torch.equal(found, torch.rand(8))


def test_code_is_kept_for_one_default_dtype(compilations, define):
    def ramped(x: Tensor) -> Tensor:
        return (x * (torch.arange(x.shape[-1]) / 7)).to(x.dtype)

    op, x = define(ramped), torch.ones(257, 256)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert served(op.call, x[1:])[0] == "uc"
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(op.call(x), ramped(x))


def test_a_small_call_takes_one_thread_and_leaves_the_setting():
    from kitchen_uc.inductor import threads

    def failing(arguments):
        raise KeyError(torch.get_num_threads())

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(KeyError, match="1"):
            threads.alone(failing)([])
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_branch_on_a_size_or_an_integer_gets_code_of_its_own(compilations, define):
    def branching(x: Tensor, shift: int) -> Tensor:
        return (x + shift if x.shape[0] > 10 else x - shift) * x.new_tensor([*range(x.shape[1])])

    op = define(branching)
    with kitchen.use("uc"):
        for rows, shift in [(12, 2), (5, 3), (20, 9), (4, 100)]:
            x = torch.randn(rows, 20)
            assert torch.equal(op.call(x, shift), branching(x, shift))
    assert compilations() == 2


def test_a_reference_that_fixes_a_size_stops_compiling_unasked(compilations, define, monkeypatch):
    from kitchen_uc.inductor import kernels

    def fixing(x: Tensor) -> Tensor:
        return x * math.log(len(x))

    monkeypatch.setattr(kernels, "_MOST_COMPILATIONS", 1)
    op = define(fixing)
    backends = [served(op.call, torch.ones(rows, 256))[0] for rows in (256, 257, 256)]
    assert backends == ["uc", "reference", "uc"]


def test_a_value_that_keeps_changing_stops_compiling_unasked(compilations, define, monkeypatch):
    from kitchen_uc.inductor import kernels

    def affine(x: Tensor, factor: float, shift: int) -> Tensor:
        return x * factor + shift

    monkeypatch.setattr(kernels, "_MOST_COMPILATIONS", 1)
    op, x = define(affine), torch.ones(LARGE)
    values = [(0.5, -1), (0.6, -1), (0.5, -2), (0.5, -1)]
    backends = [served(op.call, x, *pair)[0] for pair in values]
    assert backends == ["uc", "reference", "reference", "uc"]


class Opaque:
    def __repr__(self):
        raise KeyError("no text")

    tobytes, factor = None, 2


OPAQUE = Opaque()


def test_an_object_that_cannot_be_inspected_leaves_the_call_to_the_reference(compilations, define):
    def scaled(x: Tensor) -> Tensor:
        return x * OPAQUE.factor

    op, x = define(scaled), torch.ones(LARGE)
    assert served(op.call, x)[0] == "reference"
    assert "cannot be inspected (KeyError('no text'))" in str(kitchen.explain(op, x))


def reads_data(x: Tensor) -> Tensor:
    return x * x.flatten()[0].item()


def unrolls(x: Tensor) -> Tensor:
    for _ in range(600):
        x = x + 1
    return x


@pytest.mark.parametrize(
    ("reference", "reason"), [(reads_data, "depends on data"), (unrolls, "500 operations")]
)
def test_what_cannot_be_compiled_goes_to_the_reference(reference, reason, compilations, define):
    op, x = define(reference), torch.randn(LARGE)
    with pytest.warns(RuntimeWarning, match=reason):
        backend, found = served(op.call, x)
    assert backend == "reference" and torch.equal(found, reference(x))
    assert reason in str(kitchen.explain(op, x))
    with kitchen.use("uc"), pytest.raises(kitchen.NoKernelError, match=reason):
        op.call(x)


def test_an_index_out_of_range_raises_and_the_process_lives(compilations, define):
    def pick(x: Tensor, index: Tensor) -> Tensor:
        return x.gather(-1, index) * 2

    op, x = define(pick), torch.randn(LARGE)
    op.check_values = lambda x, index: None
    assert served(op.call, x, torch.zeros(LARGE, dtype=torch.int64))[0] == "uc"
    with pytest.raises(RuntimeError, match="index out of bounds"):
        op.call(x, torch.full(LARGE, 256))


def test_threads_share_one_compilation(compilations):
    def work(rows):
        x, weight = torch.randn(256 + rows, 256), torch.randn(256)
        with torch.inference_mode(rows % 2 == 0), torch.autocast("cpu", enabled=rows % 3 == 0):
            backend, found = served(kitchen.rms_norm, x, weight)
        torch.testing.assert_close(found, norm64(x, weight))
        return backend

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert set(threads.map(work, range(24))) == {"uc"}
    assert compilations() == 1


def test_autocast_leaves_the_operators_in_compiled_code_alone(compilations, define):
    def squared(x: Tensor) -> Tensor:
        return torch.addbmm(x, x[None], x[None])

    op, x = define(squared), torch.randn(8, 8)
    with kitchen.use("uc"), torch.autocast("cpu"):
        found = op.call(x)
    torch.testing.assert_close(found, squared(x))


def test_it_compiles_from_inside_a_compiled_function(compilations):
    x, weight = torch.randn(LARGE, requires_grad=True), torch.randn(256)
    compiled = torch.compile(lambda x: kitchen.rms_norm(x * 2, weight).sin(), fullgraph=True)
    with kitchen.trace() as calls:
        (found,) = torch.autograd.grad(compiled(x).sum(), x)
    (expected,) = torch.autograd.grad(norm64(x * 2, weight).sin().sum(), x)
    assert [call.backend for call in calls] == ["uc", "uc"]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_hundred_variants_hit_no_limit(compilations, define):
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x * factor

    op = define(scaled)
    with kitchen.use("uc"):
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            for rank in range(1, 6):
                for factor in (0.5, 1.5, 2.5, 3.5, 4.5):
                    x = torch.randn([3] * rank).to(dtype)
                    assert torch.equal(op.call(x, factor), x * factor)
    assert compilations() == 100
