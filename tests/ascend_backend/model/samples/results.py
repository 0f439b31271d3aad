"""Right kernels, each with what NumPy says that z should then hold."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ascend_backend.model.samples.kernels import Kernel

DTYPES = {"half": np.float16, "float": np.float32}
DTYPES |= {
    f"{u}int{bits}_t": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)
}
#: Several repeats and an odd tail, for every type.
COUNT = 333


class Result(NamedTuple):
    kernel: Kernel
    #: Of x and y.
    dtype: np.dtype
    #: From x and y, the start of z. The rest must still be undefined.
    formula: Callable


RESULTS = []


def expect(body, formula, element="float"):
    views = f"using T = {element}; [[maybe_unused]] auto p = As<T>(x), q = As<T>(y), r = As<T>(z);"
    RESULTS.append(Result(Kernel(f"{views}\n{body}"), np.dtype(DTYPES[element]), formula))


def lanes(mask, repeats, block_stride, repeat_stride, per_block=8):
    """Return the indices that an operand of the mask form covers, a row for each repeat."""
    block, lane = np.divmod(np.arange(mask), per_block)
    return (np.arange(repeats)[:, None] * repeat_stride + block * block_stride) * per_block + lane


def undefined(count, dtype=np.float32):
    return np.full(count * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype)


def scattered(indices, values):
    result = undefined(indices.max() + 1, values.dtype)
    result[indices] = values
    return result


def joined(*pieces):
    return np.concatenate([np.asarray(piece, np.float32) for piece in pieces])


def tree_sum(rows):
    while rows.shape[1] > 1:
        rows = rows[:, 0::2] + rows[:, 1::2]
    return rows[:, 0]


def bits(conditions):
    return np.packbits(conditions, bitorder="little")


def flags(y, count):
    return np.unpackbits(y.view(np.uint8), bitorder="little")[:count].astype(bool)


NUMBERS = ("half", "float", "int16_t", "int32_t")
for name, function, elements in [
    ("Add", np.add, NUMBERS),
    ("Sub", np.subtract, NUMBERS),
    ("Mul", np.multiply, NUMBERS),
    ("Div", np.divide, NUMBERS[:2]),
    ("Max", np.maximum, NUMBERS),
    ("Min", np.minimum, NUMBERS),
    ("And", np.bitwise_and, ["int16_t"]),
    ("Or", np.bitwise_or, ["uint16_t"]),
]:
    for element in elements:
        expect(f"{name}(r, p, q, {COUNT});", lambda x, y, f=function: f(x, y)[:COUNT], element)
    if name in ("Add", "Mul", "Max", "Min"):
        for element in ("half", "float", "int32_t"):
            expect(f"{name}s(r, p, T(3), 77);", lambda x, y, f=function: f(x, 3)[:77], element)
expect("Abs(r, p, 77);", lambda x, y: abs(x[:77]), "half")
expect("Sqrt(r, p, 333);", lambda x, y: np.sqrt(x[:333]))
expect("Not(r, p, 77);", lambda x, y: ~x[:77], "uint16_t")
expect("ShiftRight(r, p, 5, 77);", lambda x, y: x[:77] >> 5, "int32_t")
expect("ShiftRight(r, p, T(5), 77);", lambda x, y: x[:77] >> 5, "uint16_t")
expect("ShiftLeft(r, p, 5u, 77);", lambda x, y: x[:77] << 5, "uint32_t")
expect("ShiftLeft(r, p, 32u, 77);", lambda x, y: x[:77] * 0, "uint32_t")
expect("ShiftLeft(r, p, T(3), 77);", lambda x, y: (x & -0x8000 | x << 3 & 0x7FFF)[:77], "int16_t")

expect(
    "Sub(r, p, q, 43, 5, {2, 0, 3, 17, 1, 0});",
    lambda x, y: scattered(lanes(43, 5, 2, 17), x[lanes(43, 5, 0, 1)] - y[lanes(43, 5, 3, 0)]),
)
expect(
    "Muls(r, p, T(2), 100, 3, {1, 2, 9, 20});",
    lambda x, y: scattered(lanes(100, 3, 1, 9, 16), 2 * x[lanes(100, 3, 2, 20, 16)]),
    "half",
)
expect("Abs(r, p, 64, 0, {});", lambda x, y: x[:0])
expect(
    "DataCopy(r, q, 64); PipeBarrier<PIPE_V>(); Add(r, p, r, 64, 3, {1, 1, 1, 0, 8, 0});",
    lambda x, y: x[128:192] + (x[64:128] + (x[:64] + y[:64])),
)
expect(
    "Duplicate(r, 2.0f, 128); PipeBarrier<PIPE_V>();"
    "FusedMulAdd(r, p, q, 64, 2, {1, 1, 0, 8, 8, 0});",
    lambda x, y: 2 * x[:128] + np.tile(y[:8], 16),
)
expect(
    "Duplicate(z, 1.0f, 77); PipeBarrier<PIPE_V>(); MulAddDst(z, p, q, 77);",
    lambda x, y: x[:77].astype(np.float32) * y[:77] + 1,
    "half",
)
expect(
    "Duplicate(r, T(1), 999); PipeBarrier<PIPE_V>(); MulAddDst(r, p, q, 999);",
    lambda x, y: (x[:999].astype(np.float64) * y[:999] + 1).astype(np.float16),
    "half",
)
expect(
    "Duplicate(r, 2.0f, 13, 3, 2, 5);",
    lambda x, y: scattered(lanes(13, 3, 2, 5), np.float32(2)),
)

for source, target, mode in [
    ("float", "half", "NONE"),
    ("half", "float", "NONE"),
    ("int8_t", "half", "NONE"),
    ("uint8_t", "half", "NONE"),
    ("int32_t", "float", "NONE"),
    ("int64_t", "float", "RINT"),
    ("int32_t", "int64_t", "NONE"),
]:
    expect(
        f"Cast(As<{target}>(z), p, RoundMode::CAST_{mode}, 1001);",
        lambda x, y, target=target: x[:1001].astype(DTYPES[target]),
        source,
    )
expect(
    "Cast(As<int32_t>(z), p, RoundMode::CAST_NONE, 77);",
    lambda x, y: x[:77].clip(-(2**31), 2**31 - 1).astype(np.int32),
    "int64_t",
)
expect(
    "Cast(z, p, RoundMode::CAST_NONE, 50, 3, {1, 2, 8, 7});",
    lambda x, y: scattered(lanes(50, 3, 1, 8), x[lanes(50, 3, 2, 7, 16)].astype(np.float32)),
    "half",
)

for mode in ("LT", "GT", "EQ", "LE", "GE", "NE"):
    expect(
        f"Compare(As<uint8_t>(z), p, q, CMPMODE::{mode}, 320);",
        lambda x, y, holds=getattr(operator, mode.lower()): bits(holds(x, y)[:320]),  # noqa: B008
    )
expect(
    "CompareScalar(As<uint8_t>(z), p, T(0), CMPMODE::GT, 1, 3, {1, 2, 8, 16});",
    lambda x, y: bits(x[lanes(128, 3, 2, 16, 16)] > 0),
    "half",
)
expect(
    "Select(r, As<uint8_t>(y), p, q, SELMODE::VSEL_TENSOR_TENSOR_MODE, 333);",
    lambda x, y: np.where(flags(y, 333), x[:333], y[:333]),
    "half",
)
expect(
    "Select(r, As<uint8_t>(y), p, 7.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 20, 3, {});",
    lambda x, y: scattered(
        lanes(20, 3, 1, 8), np.where(flags(y, 192), x[:192], 7)[lanes(20, 3, 1, 8)]
    ),
)

expect(
    "Copy(r, p, 50, 3, {1, 2, 7, 1});",
    lambda x, y: scattered(lanes(50, 3, 1, 7), x[lanes(50, 3, 2, 1)]),
)
expect("Brcb(r, p, 3, {1, 8});", lambda x, y: x[:24].repeat(8))
expect("Brcb(r, p, 3, {0, 8});", lambda x, y: x[:24].repeat(16), "half")
expect(
    """auto offsets = As<int32_t>(y); SetAndWait<HardEvent::MTE2_S>();
    CreateVecIndex(offsets, 0, 100);
    PipeBarrier<PIPE_V>(); Muls(offsets, offsets, 6, 100); PipeBarrier<PIPE_V>();
    Gather(r, p, As<uint32_t>(y), 2, 100);""",
    lambda x, y: x[1:301:3],
    "half",
)
for pattern, (first, step) in enumerate(
    [(0, 2), (1, 2), (0, 4), (1, 4), (2, 4), (3, 4), (0, 1)], 1
):
    expect(
        f"""uint64_t kept; GatherMask(r, p, {pattern}, false, 0, {{1, 3, 9, 0}}, kept);
        if (kept != {192 // step}) {{ Trap(); }}""",
        lambda x, y, first=first, step=step: x[lanes(64, 3, 1, 9)[:, first::step]],
    )
expect(
    "uint64_t kept; GatherMask(r, p, 2, true, 151, {1, 2, 10, 0}, kept);",
    lambda x, y: x[lanes(151, 2, 1, 10, 16)[:, 1::2]],
    "half",
)
expect("CreateVecIndex(r, -5.0f, 333);", lambda x, y: np.arange(-5, 328, dtype=np.float32))

expect("WholeReduceSum(r, p, 64, 30, 1, 1, 8);", lambda x, y: tree_sum(x[:1920].reshape(30, 64)))
expect(
    "WholeReduceSum(r[1], p, 4, 9, 3, 1, 8);",
    lambda x, y: scattered(np.arange(1, 28, 3), tree_sum(x[lanes(4, 9, 1, 8)])),
)
expect(
    "WholeReduceMax(r, p, 43, 20, 1, 2, 5, ReduceOrder::ORDER_ONLY_VALUE);",
    lambda x, y: x[lanes(43, 20, 2, 5)].max(1),
)
expect(
    "WholeReduceMax(r, p, 64, 20, 1, 1, 8);",
    lambda x, y: np.stack(
        [(rows := x[:1280].reshape(20, 64)).max(1), rows.argmax(1).astype("u4").view("f4")], 1
    ),
)
expect("BlockReduceMax(r, p, 5, 64, 1, 1, 8);", lambda x, y: x[:320].reshape(40, 8).max(1))

# Copies. z lies in a VECOUT queue, which orders only the vector pipe before the copy out.
for shape, padding, formula in [
    (
        "2, 12, 8, 1",
        "true, 0, 0, 9.0f",
        lambda x, y: joined(x[:3], [x[0]] * 5, undefined(8), x[5:8], [x[5]] * 5),
    ),
    ("1, 12, 0, 0", "true, 2, 1, 9.0f", lambda x, y: joined([9, 9], x[:3], [9, 9, 9])),
    ("1, 12, 0, 0", "false, 2, 1, 9.0f", lambda x, y: joined(undefined(2), x[:3])),
]:
    expect(
        f"DataCopyPad(r, in, {{{shape}, 0}}, {{{padding}}}); SetAndWait<HardEvent::MTE2_MTE3>();",
        formula,
    )
expect("DataCopy(r, p, {2, 1, 2, 1});", lambda x, y: joined(x[:8], undefined(8), x[24:32]))
expect(
    """r.SetValue(0, ScalarGetSFFValue<1>(40)); r.SetValue(1, ScalarGetSFFValue<0>(UINT64_MAX));
    r.SetValue(2, ScalarGetCountOfValue<0>(40)); r.SetValue(3, in.GetValue(5));
    r.SetValue(4, r.GetValue(0)); SetAndWait<HardEvent::S_MTE3>();""",
    lambda x, y: joined([3, -1, 62, x[5], 3]),
)
