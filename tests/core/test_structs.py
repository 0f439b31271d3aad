"""A kernel's parameters lie where a C compiler puts them. ctypes is the oracle."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from kitchen.backend import Program

MEMBERS = [
    (bool, ctypes.c_bool),
    (float, ctypes.c_float),
    (int, ctypes.c_int64),
    (Annotated[Sequence[float], 3], ctypes.c_float * 3),
]


def struct_of(**members):
    mirror = NamedTuple("Mirror", [(name, hint) for name, (hint, _) in members.items()])
    fields = [(name, native) for name, (_, native) in members.items()]
    return mirror, type("Native", (ctypes.Structure,), {"_fields_": fields})


def test_a_nested_struct_is_aligned_by_its_own_members():
    for before, first, second, after in itertools.product(MEMBERS, repeat=4):
        inner = struct_of(first=first, second=second)
        mirror, native = struct_of(word=MEMBERS[2], before=before, inner=inner, after=after)
        assert Program.layout(mirror) == (
            ctypes.sizeof(native),
            {
                "word": 0,
                "before": native.before.offset,
                "inner.first": native.inner.offset + inner[1].first.offset,
                "inner.second": native.inner.offset + inner[1].second.offset,
                "after": native.after.offset,
            },
        )
