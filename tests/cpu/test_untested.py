"""Which kernels get the first-use check, and that right kernels pass it."""

import pytest

import kitchen.testing
from cpu import as_on_arm
from kitchen.backend import ops, register, unregister
from kitchen_cpu import _native, dot_units, kernels, untested


@pytest.mark.parametrize(
    ("name", "units", "expected"),
    [
        ("generic", (), set()),
        ("avx2", (), set()),
        ("avx2", ("AVX-VNNI",), set()),
        ("avx512", ("AVX-512 VNNI",), set()),
        ("avx512", ("AVX-512 VNNI", "AMX"), {"int8_linear"}),
        ("neon", (), {"int8_linear", "dynamic_quant", "scaled_mm_nvfp4", "linear"}),
    ],
)
def test_the_kernels_that_never_ran_on_hardware_are_marked(monkeypatch, name, units, expected):
    monkeypatch.setattr(dot_units, "present", lambda instruction_set: units)
    table = untested.marked(kernels.table(lambda op: None), name)
    found = {kernel.op.name for kernel in table if kernel.untested}
    assert found & {"int8_linear", "dynamic_quant", "scaled_mm_nvfp4", "linear"} == expected
    assert (len(found) == len(table)) == (name == "neon")


def test_the_fingerprint_follows_the_instruction_set_and_the_build(monkeypatch, tmp_path):
    before = untested.fingerprint("avx512")
    assert untested.fingerprint("avx512") == before != untested.fingerprint("neon")
    (tmp_path / "library").write_bytes(b"another build")
    monkeypatch.setattr(_native, "__file__", str(tmp_path / "library"))
    assert untested.fingerprint("avx512") != before


def test_every_kernel_passes_its_first_use_check(monkeypatch, tmp_path):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path))
    register(as_on_arm, "as_on_arm")
    try:
        results = kitchen.testing.check_first_use("as_on_arm")
    finally:
        unregister("as_on_arm")
    assert [result for result in results if result.status != "passed"] == []
    own = {op.name for op in ops if op.reference.__module__.startswith("kitchen.")}
    assert {result.op for result in results} == own
