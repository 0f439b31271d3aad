"""The integer products on models of VNNI and AMX, under ASan and UBSan, for CPUs without them."""

import subprocess
from pathlib import Path

import pytest

from cpu import native, test_int8_products
from cpu.replay import client

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("avx2" not in native.INSTRUCTION_SETS, reason="the models need AVX2"),
]

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "kitchen-cpu" / "csrc"
KERNELS = ["convrot", "int8_multiply", "int8_multiply_few_tokens", "int8_product", "matrix"]
FLAGS = ["-std=c++20", "-Og", "-ffp-contract=off", "-mavx2", "-mfma", "-mf16c", "-pthread"]
FLAGS += ["-DKITCHEN_X86", "-DKITCHEN_ISA=avx2", '-DKITCHEN_ISA_HEADER="simd/avx2.h"']
FLAGS += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    target = tmp_path_factory.mktemp("modelled") / "replay"
    sources = [HERE / "runtime.cpp", HERE.parent / "replay" / "replay.cpp"]
    sources += [CSRC / "runtime" / f"{name}.cpp" for name in ("memory", "threads")]
    sources += [CSRC / "kernels" / f"{name}.cpp" for name in KERNELS]
    includes = [f"-I{folder}" for folder in (HERE, CSRC, ROOT / "include")]
    subprocess.run(["c++", *FLAGS, *includes, *sources, "-o", target], check=True)
    return target


@pytest.mark.parametrize("unit", [1, 2], ids=["vnni", "amx"])
def test_the_products_are_exact(program, monkeypatch, unit):
    monkeypatch.setenv("DOT_UNIT", str(unit))
    with client.backend("modelled", [program, "avx2"]) as name:
        test_int8_products.assert_exact(name)
