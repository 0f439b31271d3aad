"""Real launches, compiled for GPUs that are not there. Nothing is run."""

import functools
import re

import pytest
import torch

import kitchen
from kitchen_uc.tiles.source.attention_tiles import CAREFUL
from uc_backend.tiles import calls, listing
from uc_backend.tiles.calls import ON_MATRIX_UNITS, every_kernel
from uc_backend.tiles.stand_in import launches_of

GPUS = ["sm_80", "sm_90", "gfx942"]
INSTRUCTIONS = {"sm_80": "mma.sync", "sm_90": "wgmma", "gfx942": "v_mfma"}


def is_careful(launch):
    return launch.arguments.get("FIRST_PHASE") == CAREFUL.value


def assert_fast(launch):
    """The loops load 16 bytes at a time, and keep their sums in registers."""
    loops = listing.matrix_loops(launch)
    assert loops
    for loop in loops:
        if listing.is_amd(launch):
            assert "load_dwordx4" in loop
            assert not re.search("scratch_|load_ushort|load_short", loop)
            continue
        # Operands go straight to shared memory, ahead of their use, and nothing else does.
        assert re.search(r"LDGSTS\S*\.128", loop)
        assert not re.search(r"\b(LDL|STL|STS|STSM|LDG)\b", loop)
        # Where ptxas lacks registers, it waits for each warpgroup instruction in turn.
        assert loop.count("WARPGROUP.DEPBAR") <= 2


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        pytest.param(chip, name, marks=[] if quick else [pytest.mark.slow])
        for chip in GPUS
        for name in calls.COMMON
        for quick in [name == "linear" or (chip, name) == ("sm_90", "attention")]
    ],
)
def test_the_common_calls_have_fast_loops(chip, name):
    launches = [one for one in launches_of(chip, calls.COMMON[name]) if one.name in ON_MATRIX_UNITS]
    assert len(launches) >= 3
    for launch in launches:
        assert not launch.metadata.enable_fp_fusion
        found = listing.matrix_instructions(launch)
        assert found
        assert all(each.startswith(INSTRUCTIONS[chip]) and "bf16" in each for each in found)
        if not is_careful(launch):
            assert launch.metadata.num_stages > 1
            assert_fast(launch)


@pytest.mark.parametrize(
    ("chip", "name"),
    [
        pytest.param(chip, name, marks=[] if name == "int8_linear" else [pytest.mark.slow])
        for chip in GPUS
        for name in calls.SERVED
    ],
)
def test_so_have_the_quantized_and_serving_calls(chip, name):
    *before, launch = launches_of(chip, calls.SERVED[name])
    on_integers = any(re.search("[si]8", found) for found in listing.matrix_instructions(launch))
    assert on_integers == name.startswith("int8")
    assert_fast(launch)
    assert not any(one.metadata.enable_fp_fusion for one in (*before, launch))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gelu", "situ", "rms_norm"])
def test_the_portable_kernels_hold_no_approximate_instruction(name):
    for launch in launches_of("sm_90", calls.OTHERS[f"int8_linear, {name}"]):
        assert not re.search(r"\.approx|div\.full|\.ftz", launch.text("ptx"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gelu", "situ", "rms_norm"])
def test_on_amd_they_keep_subnormals_and_refine_each_reciprocal(name):
    for launch in launches_of("gfx942", calls.OTHERS[f"int8_linear, {name}"]):
        text = launch.text("amdgcn")
        assert ".amdhsa_float_denorm_mode_32 3" in text
        assert text.count("v_rcp_f32") == text.count("v_div_fixup_f32")
        assert not re.search(r"v_rsq|v_exp|v_(fma|mad)_mix|pkrtz", text)
        # Only LLVM's own square root is refined to IEEE's.
        assert "amdgcn.sqrt" not in launch.text("llir")


@pytest.mark.slow
@pytest.mark.parametrize("chip", GPUS)
def test_every_kernel_compiles_and_fits_shared_memory(chip):
    compiled = set()
    for name, call in (calls.COMMON | calls.SERVED | calls.OTHERS | calls.OF_GPUS).items():
        for launch in launches_of(chip, call):
            compiled.add(launch.name)
            if launch.name in ON_MATRIX_UNITS:
                found = listing.matrix_instructions(launch)
                if re.search(r"tt\.dot .*xf32> \* ", launch.text("ttir")):
                    assert not re.search("tf32|xf32|f16", " ".join(found)), name
                else:
                    assert found, name
    assert compiled == every_kernel()


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_89", "sm_100"])
@pytest.mark.parametrize("name", ["linear", "attention", *calls.SERVED])
def test_other_gpus_get_matrix_instructions_too(chip, name):
    call = (calls.COMMON | calls.SERVED)[name]
    launches = [one for one in launches_of(chip, call) if one.name in ON_MATRIX_UNITS]
    assert launches
    assert all(map(listing.matrix_instructions, launches))


def _linear(rows, layout):
    with torch.no_grad():
        kitchen.linear(calls.empty(rows, 1024), layout(calls.empty(4096, 1024)))


def _attention(queries, layout, **options):
    q, k = calls.empty(1, 4, queries, 128), layout(calls.empty(1, 1, 512, 128))
    calls.both_ways(kitchen.attention, q, k, k, **options)


def _by_columns(tensor):
    return tensor.mT.contiguous().mT


def _unaligned(tensor):
    return torch.nn.functional.pad(tensor, (1, 0))[..., 1:]


@pytest.mark.slow
@pytest.mark.parametrize("chip", GPUS)
def test_the_matrix_instruction_depends_on_no_size_layout_or_mask(chip):
    padding = torch.ones(1, 512, dtype=torch.bool)
    variants = [
        *(functools.partial(_linear, rows, torch.clone) for rows in (1, 2048)),
        *(functools.partial(_linear, 77, layout) for layout in (_by_columns, _unaligned)),
        functools.partial(_attention, 512, torch.clone, causal=True),
        functools.partial(_attention, 1, _by_columns),
        functools.partial(_attention, 77, _unaligned, causal=True, key_padding_mask=padding),
        calls.COMMON["attention_varlen"],
        calls.OTHERS["prefix_shared_attention"],
        calls.SERVED["paged_attention"],
        calls.SERVED["decode_attention"],
    ]
    shapes = {name: set() for name in ON_MATRIX_UNITS - {"int8_product"}}
    for launch in (launch for variant in variants for launch in launches_of(chip, variant)):
        if launch.name in shapes:
            shapes[launch.name].add(frozenset(listing.matrix_instructions(launch)))
    assert all(len(found) == 1 for found in shapes.values()), shapes
