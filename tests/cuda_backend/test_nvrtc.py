"""The real NVRTC builds every kernel. It needs no GPU for that."""

import concurrent.futures
import os
import re
import struct

import pytest

import kitchen_cuda.kernels  # noqa: F401 (it declares the functions)
from kitchen.backend import Program
from kitchen_cuda.runtime import nvrtc
from kitchen_cuda.runtime.compiler import compiled
from kitchen_cuda.runtime.function import FUNCTIONS, Entry

ENTRIES = {entry.name: (entry, f) for f in FUNCTIONS for entry in f.entries.values()}
SLOW = pytest.mark.slow


def parameter_size(cubin):
    """Read the one EIATTR_KPARAM_INFO record: 12 bytes, with the size in the top 14 bits."""
    # From sm_100 on, a cubin holds it twice.
    (record,) = set(re.findall(rb"\x04\x17\x0c\x00\x00{8}(.{4})", cubin, re.DOTALL))
    return struct.unpack("<I", record)[0] >> 18


@pytest.mark.parametrize(
    "architecture", ["sm_90", pytest.param("sm_80", marks=SLOW), pytest.param("sm_100", marks=SLOW)]
)
def test_every_kernel_builds_without_spills(architecture):
    def faults(name):
        entry, function = ENTRIES[name]
        options = [*nvrtc.options(architecture), "--ptxas-options=-v"]
        cubin, log = nvrtc.build(entry.source, options)
        assert parameter_size(cubin) == Program.layout(function.parameters)[0] <= 4096
        assert name.encode() in cubin and "warning" not in log, log
        spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
        return [] if {*spills} == {"0"} else [f"{name} spills {spills}"]

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        assert [fault for found in pool.map(faults, ENTRIES) for fault in found] == []


def ptx(name):
    options = ["--gpu-architecture=compute_90", *nvrtc.options("sm_90")[1:]]
    return nvrtc.build(ENTRIES[name][0].source, options)[0].decode()


@pytest.mark.parametrize(
    "name",
    ["activation_BFloat16_Silu", "norm_BFloat16_Block_true", "rope_Float16_Float16_false"],
)
def test_typed_kernels_move_128_bits_and_round_every_step(name):
    code = ptx(f"kitchen_{name}")
    accesses = {*re.findall(r"\b(?:ld|st)\.global\S*", code)}
    assert len(accesses) >= 2 and all(re.search(r"\.v4\.[ufb]32$", access) for access in accesses)
    # Without a rounding mode, the assembler would be free to fuse a product and a sum.
    arithmetic = {*re.findall(r"\b(?:add|sub|mul|div|sqrt|rcp|fma)\S*\.f32", code)}
    assert arithmetic and all(re.fullmatch(r"\w+\.rn\.f32", one) for one in arithmetic)


def test_the_oldest_architecture_converts_in_software():
    assert nvrtc.build(ENTRIES["kitchen_add_BFloat16"][0].source, nvrtc.options("sm_75"))[0]
    with pytest.raises(RuntimeError, match=r"the GPU is sm_35, but NVRTC .* needs sm_"):
        nvrtc.options("sm_35")


def test_a_newer_gpu_gets_ptx():
    code, _ = nvrtc.build(ENTRIES["kitchen_row_sum"][0].source, nvrtc.options("sm_990"))
    assert b".entry kitchen_row_sum" in code and code.endswith(b"\0")


def test_a_struct_of_another_size_does_not_compile():
    entry = ENTRIES["kitchen_row_sum"][0]
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC_ERROR_COMPILATION.*static assertion failed"):
        nvrtc.build(entry.source.replace(") == ", ") == 8 + "), nvrtc.options("sm_90"))


def test_code_is_kept_by_source_options_and_version(tmp_path, monkeypatch):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path))
    entry, builds, build = ENTRIES["kitchen_row_sum"][0], [], nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda *given: builds.append(given) or build(*given))

    def builds_for(architecture, entry):
        builds.clear()
        assert compiled(nvrtc, architecture, entry).startswith(b"\x7fELF")
        return len(builds)

    assert [builds_for("sm_90", entry), builds_for("sm_90", entry)] == [1, 0]
    (file,) = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    file.write_bytes(file.read_bytes()[:-9])
    assert [builds_for("sm_90", entry), builds_for("sm_90", entry)] == [1, 0]
    assert builds_for("sm_80", entry) == 1
    assert builds_for("sm_90", Entry(*entry[:2], entry.definition + "\n")) == 1
    monkeypatch.setattr("kitchen_cuda.runtime.compiler.headers_digest", lambda: "edited")
    assert builds_for("sm_90", entry) == 1
    monkeypatch.setattr(nvrtc, "version", lambda: "NVRTC 99.0")
    assert builds_for("sm_90", entry) == 1
