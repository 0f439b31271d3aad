"""The CPU model of Ascend C computes what the vendor documents, and refuses what it forbids."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from ascend_backend.model import build
from ascend_backend.model.samples.bugs import BUGS
from ascend_backend.model.samples.kernels import BYTES, HEADERS, Kernel, Library
from ascend_backend.model.samples.results import RESULTS, undefined
from devices import sanitized

MODES = ("RINT", "FLOOR", "CEIL", "ROUND", "TRUNC")
CASTS = {
    (target, mode): Kernel(f"Cast(As<{target}>(z), x, RoundMode::CAST_{mode}, 2048);")
    for target in ("half", "bfloat16_t", "int32_t")
    for mode in MODES + ("ODD",) * (target == "half")
}
WIDEN = Kernel("Cast(z, As<half>(x), RoundMode::CAST_NONE, 2048);")
SQUARE_LESS_ONE = Kernel("Duplicate(z, -1.0f, 8); PipeBarrier<PIPE_V>(); MulAddDst(z, x, x, 8);")
#: Each block copies its own two rows of three floats, from a pitch of 4 to one of 5.
ROWS = Kernel(
    """TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> queue;
    pipe.InitBuffer(queue, 1, 96);
    auto rows = queue.AllocTensor<float>();
    DataCopyPad(rows, in[8 * GetBlockIdx()], {2, 12, 4, 1, 0}, {});
    queue.EnQue(rows);
    rows = queue.DeQue<float>();
    DataCopyPad(out[10 * (GetBlockNum() - 1 - GetBlockIdx())], rows, {2, 12, 1, 8, 0});
    queue.FreeTensor(rows);""",
    "empty vector",
    blocks=3,
)
#: Each block copies out a buffer before it writes to it.
LEFTOVERS = Kernel(
    """auto t = Scratch<TPosition::VECOUT>(pipe, 32);
    DataCopyPad(out[8 * GetBlockIdx()], t, {1, 32, 0, 0, 0});
    SetAndWait<HardEvent::MTE3_V>();
    Duplicate(t, 1.0f, 8);""",
    "empty vector",
    blocks=2,
)
TRAP = Kernel("Trap();", "empty vector", blocks=3)
COUNTED = Kernel("Add(z, x, y, 130); Abs(z[256], x, 8, 4, {}); in.GetValue(0);")
PRODUCTS = {
    (dtype, out, transposed): Kernel(
        f"CubeProduct<{types}, {int(transposed)}>(given);", "whole cube"
    )
    for dtype, out, transposed, types in [
        (torch.float16, torch.float32, True, "half, float"),
        (torch.bfloat16, torch.float32, False, "bfloat16_t, float"),
        (torch.bfloat16, torch.bfloat16, True, "bfloat16_t, bfloat16_t"),
        (torch.float32, torch.float32, False, "float, float"),
    ]
}
RIGHT = [result.kernel for result in RESULTS] + [*CASTS.values(), *PRODUCTS.values()]
RIGHT += [WIDEN, SQUARE_LESS_ONE, ROWS, LEFTOVERS, TRAP, COUNTED]


@pytest.fixture(scope="module")
def right():
    return Library(RIGHT)


@pytest.fixture(scope="module")
def planted():
    return Library(kernel for _, kernel in BUGS)


def inputs(dtype):
    """Return x and y. Floats start with every pair of special values, and then repeat a few."""
    generator = np.random.default_rng(0)
    if dtype.kind != "f":
        return generator.integers(0, 256, (2, BYTES), np.uint8).view(dtype)
    x, y = generator.standard_normal((2, BYTES // dtype.itemsize)).astype(dtype)
    limits = np.finfo(dtype)
    special = [np.nan, np.inf, -np.inf, 0, limits.max, limits.smallest_subnormal, -limits.tiny]
    x[:49], y[:49] = (grid.ravel() for grid in np.meshgrid(special, special))
    y[60:70] = x[60:70]
    return x, y


def assert_same(actual, expected):
    """Bit for bit, but for the payload of a NaN."""
    np.testing.assert_array_equal(actual, expected)
    if expected.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def last_statement(result):
    return f"{result.dtype}-{result.kernel.body.strip().split(';')[-2].strip()}"


@pytest.mark.parametrize("result", RESULTS, ids=last_statement)
def test_an_instruction_gives_what_numpy_does_and_writes_no_more(right, result):
    x, y = inputs(result.dtype)
    z, _ = right.run(result.kernel, x, y)
    with np.errstate(all="ignore"):
        expected = result.formula(x, y).ravel()
    assert_same(z[: expected.nbytes].view(expected.dtype), expected)
    assert (z[expected.nbytes : BYTES] == 0xFF).all()


@pytest.mark.parametrize(("message", "kernel"), BUGS, ids=[message for message, _ in BUGS])
def test_a_planted_bug_is_caught(planted, message, kernel):
    with pytest.raises(build.Fault, match=message):
        planted.run(kernel, bug=True)
    planted.run(kernel)


def rounded(value, unit, mode):
    """Round to a multiple of `unit`, in exact arithmetic."""
    units = Fraction(value) / Fraction(unit)
    inner = math.trunc(units)
    sign = 1 if units > 0 else -1
    whole = {
        "RINT": round(units),
        "FLOOR": math.floor(units),
        "CEIL": math.ceil(units),
        "ROUND": math.trunc(units + Fraction(sign, 2)),
        "TRUNC": inner,
        "ODD": inner if inner == units or inner % 2 else inner + sign,
    }[mode]
    return whole * unit


@pytest.mark.parametrize(("target", "mode"), CASTS)
def test_cast_rounds_as_its_mode_says(right, target, mode):
    generator = np.random.default_rng(0)
    # So few digits make many ties. The smallest values are subnormal as halves.
    x = generator.integers(-(2**13), 2**13, 2048) * 2.0 ** generator.integers(-30, 3, 2048)
    z, _ = right.run(CASTS[target, mode], x.astype(np.float32))
    exponents = np.frexp(x)[1]
    dtype, units = {
        "half": (torch.float16, 2.0 ** np.maximum(exponents - 11, -24)),
        "bfloat16_t": (torch.bfloat16, 2.0 ** (exponents - 8)),
        "int32_t": (torch.int32, np.ones(2048)),
    }[target]
    expected = [rounded(value, unit, mode) for value, unit in zip(x, units, strict=True)]
    assert torch.from_numpy(z).view(dtype)[:2048].tolist() == expected


def test_cast_to_an_integer_saturates(right):
    x = np.resize(np.float32([3e9, -3e9, np.inf, np.nan]), 2048)
    z, _ = right.run(CASTS["int32_t", "RINT"], x)
    assert z.view(np.int32)[:4].tolist() == [2**31 - 1, -(2**31), 2**31 - 1, 0]


def test_every_half_survives_a_cast_to_float_and_back(right):
    for halves in np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 2048):
        floats = right.run(WIDEN, np.tile(halves, 2))[0].view(np.float32)[:2048]
        assert_same(floats, halves.astype(np.float32))
        assert_same(right.run(CASTS["half", "RINT"], floats)[0].view(np.float16)[:2048], halves)


@pytest.mark.parametrize(("fused", "expected"), [(True, 2**-11 + 2**-24), (False, 2**-11)])
def test_muladddst_rounds_once_or_twice(right, fused, expected):
    z, _ = right.run(SQUARE_LESS_ONE, np.full(2048, 1 + 2**-12, np.float32), fused=fused)
    assert z.view(np.float32)[0].item() == expected


def test_the_strides_of_copies_are_gaps(right):
    x = np.arange(1, 25, dtype=np.float32)
    z, counts = right.run(ROWS, x)
    expected = np.pad(x.reshape(3, 2, 4)[::-1, :, :3], [(0, 0), (0, 0), (0, 2)])
    assert_same(z.view(np.float32)[:30], expected.ravel())
    assert counts == build.Counts(72, 72, 0, 0, 6, 0, 0)


def test_a_block_finds_nothing_that_the_last_one_left(right):
    z, _ = right.run(LEFTOVERS)
    assert z[:64].tobytes() == undefined(16).tobytes()


@pytest.mark.parametrize(("reverse", "first"), [(False, 0), (True, 2)])
def test_blocks_run_in_either_order(right, reverse, first):
    with pytest.raises(build.Fault, match=f"block {first}: device assert"):
        right.run(TRAP, reverse=reverse)


def test_instructions_are_counted(right):
    assert right.run(COUNTED)[1] == build.Counts(2 * BYTES + 4, BYTES, 2, 3 + 4, 3, 1, 0)


def multiply(library, key, sizes, bug=False):
    """Return the kernel's product, the exact one, and the counts."""
    dtype, out, transposed = key
    m, n, k = sizes
    generator = torch.Generator().manual_seed(0)
    # Sums of small whole numbers are exact in any order.
    x = torch.randint(-8, 9, (m, k), generator=generator).to(dtype)
    y = torch.randint(-8, 9, (k, n), generator=generator).to(dtype)
    stored = (a.contiguous().view(torch.uint8).numpy() for a in (x, y if transposed else y.T))
    z, counts = library.run(PRODUCTS[key], *stored, sizes=sizes, bug=bug)
    product = torch.from_numpy(z).view(out)[: m * n].view(m, n)
    return product, (x.double() @ y.double()).to(out), counts


@pytest.mark.parametrize(
    "sizes", [(16, 16, 16), (30, 40, 70), (1, 33, 45), (64, 128, 256)], ids=str
)
@pytest.mark.parametrize("key", PRODUCTS, ids=str)
def test_a_product_on_the_cube_core(right, key, sizes):
    product, expected, counts = multiply(right, key, sizes)
    assert torch.equal(product, expected)
    assert counts.cube_instructions == math.ceil(sizes[2] / 32)
    assert counts.bytes_written == expected.nbytes


def test_a_product_of_one_row_does_not_read_fractals(right):
    product, _, _ = multiply(right, next(iter(PRODUCTS)), (1, 16, 32), bug=True)
    assert product.isnan().all()


#: Statements, and the compiler's complaint about each.
ILL_FORMED = {
    "Mul(brain, brain, brain, 8)": "Mul on Atlas A2 takes only",
    "Adds(brain, brain, bfloat16_t(1), 8)": "Adds on Atlas A2 takes only",
    "MulAddDst(floats, brain, brain, 8)": "the factors of MulAddDst",
    "WholeReduceSum(brain, brain, 8, 1, 1, 1, 8)": "WholeReduceSum on Atlas A2 takes only",
    "brain.GetValue(0) + brain.GetValue(1)": "no match for",
    "Div(integers, integers, integers, 8)": "Div on Atlas A2 takes only",
    "And(integers, integers, integers, 8)": "And on Atlas A2 takes only",
    "Select(integers, bytes, integers, 0, SELMODE::VSEL_TENSOR_SCALAR_MODE, 8)": "Select on Atlas",
    "Duplicate(bytes, uint8_t(0), 8)": "Duplicate on Atlas A2 takes only",
    "Cast(brain, integers, RoundMode::CAST_RINT, 8)": "no Cast between these types",
    "Add(floats, floats, brain, 8)": "no matching function",
    "PipeBarrier<PIPE_S>()": "hardware error",
    "DataCopyPadExtParams<float>{true, 0, count, 0.0f}": "narrowing conversion",
}


def test_what_the_chip_lacks_does_not_compile():
    source = """#include "bench.h"
    LocalTensor<bfloat16_t> brain;
    LocalTensor<float> floats;
    LocalTensor<int32_t> integers;
    LocalTensor<uint8_t> bytes;
    int count;
    """
    source += "\n".join(f"void f{i}() {{ {line}; }}" for i, line in enumerate(ILL_FORMED))
    with pytest.raises(RuntimeError) as failure:
        build.library(source, HEADERS)
    errors = [line for line in str(failure.value).splitlines() if "error: " in line]
    for statement, complaint in ILL_FORMED.items():
        assert any(complaint in error for error in errors), statement


@pytest.mark.slow
def test_asan_sees_a_copy_past_the_end_of_a_global_tensor():
    script = """if True:
        import sys
        import numpy as np
        from ascend_backend.model.samples.kernels import Kernel, Library
        kernel = Kernel("")
        Library([kernel]).run(kernel, np.zeros(int(sys.argv[1]), np.uint8))
    """
    whole = sanitized.run("-c", script, BYTES)
    assert whole.returncode == 0, whole.stderr
    assert "heap-buffer-overflow" in sanitized.run("-c", script, BYTES - 1).stderr
