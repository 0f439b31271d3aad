"""The shapes of tiles. For floats they follow from the chip, the dtype and the head size alone."""

from __future__ import annotations

from typing import Any, NamedTuple


class Tile(NamedTuple):
    """A program makes `rows` of its result, and takes `depth` terms of their sums at a time.

    In a product it makes as many columns as rows. `stages` blocks of terms are loaded ahead.
    """

    rows: int
    depth: int
    warps: int = 4
    stages: int = 2


class Tiles(NamedTuple):
    """Those of attention are listed by the largest head size that they take.

    `int8_forward` stands in for `forward` where the scales of the keys would not fit beside it.
    """

    product: Tile
    forward: dict[int, Tile]
    of_queries: dict[int, Tile]
    of_keys: dict[int, Tile]
    int8_forward: dict[int, Tile] | None = None


class Chip(NamedTuple):
    """What the launches need to know of a device.

    Attributes:
        halves: The tiles for operands of one 16-bit dtype.
        singles: The tiles for all others, which are multiplied in fp32.
        codes: A large and a small tile for products of int8. Being exact, they may take either.
        few_programs: So many leave about half of the chip idle.
        most_programs: The limit of one launch.
        longest_run: One loop of a product sums so many parts, in up to three tiles of registers.
        elements: The size of a tile in a kernel that is bound by memory.
        is_npu: It gathers slowly, has a compiler of its own, and takes none of a GPU's options.
        mixes_tensors: Its compiler lets one load read from two tensors.
        options: For the compiler.
        crowded_options: More of them, for a kernel that runs out of registers.
    """

    halves: Tiles
    singles: Tiles
    codes: tuple[Tile, Tile]
    few_programs: int
    most_programs: int
    longest_run: int = 4
    elements: int = 4096
    is_npu: bool = False
    mixes_tensors: bool = False
    options: tuple[tuple[str, Any], ...] = ()
    crowded_options: tuple[tuple[str, Any], ...] = ()


_SMALL = {64: Tile(32, 32), 128: Tile(32, 16), 256: Tile(16, 16)}
_GPU_SINGLES = Tiles(Tile(64, 16, stages=3), _SMALL, _SMALL, _SMALL)

# Without this, ptxas may answer a lack of registers by taking only 32.
_ALL_REGISTERS = (("maxnreg", 255),)
_NVIDIA_CODES = (Tile(128, 128, 8, 3), Tile(32, 256, 4, 4))
_AMPERE = Chip(
    Tiles(
        Tile(128, 64, 8, 4),
        {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32), 512: Tile(32, 16)},
        {64: Tile(128, 64, 8, 3), 128: Tile(128, 32, 8, 3), 256: Tile(64, 16), 512: Tile(16, 16)},
        {64: Tile(128, 64, 8, 3), 128: Tile(128, 16, 8, 3), 256: Tile(32, 16), 512: Tile(16, 16)},
    ),
    _GPU_SINGLES,
    _NVIDIA_CODES,
    few_programs=54,
    most_programs=2**31 - 1,
    mixes_tensors=True,
    crowded_options=_ALL_REGISTERS,
)
_HOPPER = Chip(
    Tiles(
        Tile(128, 64, 8, 4),
        {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32), 512: Tile(32, 16)},
        {64: Tile(128, 64, 8, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32), 512: Tile(16, 16)},
        {64: Tile(128, 64, 8, 3), 128: Tile(128, 32, 8, 3), 256: Tile(32, 16), 512: Tile(16, 16)},
    ),
    _GPU_SINGLES,
    _NVIDIA_CODES,
    few_programs=66,
    most_programs=2**31 - 1,
    mixes_tensors=True,
    crowded_options=_ALL_REGISTERS,
)
# The sums of 128 keys, with those of the careful phase, would not fit its tensor memory.
_BLACKWELL = _HOPPER._replace(
    halves=_HOPPER.halves._replace(of_keys=_HOPPER.halves.of_keys | {128: Tile(64, 32, 4, 3)})
)
_AMD = Chip(
    Tiles(
        Tile(128, 64, 8),
        {128: Tile(128, 64, 8), 256: Tile(64, 32), 512: Tile(32, 16, stages=1)},
        {
            64: Tile(128, 64, 8),
            128: Tile(128, 32, 8),
            256: Tile(64, 16),
            512: Tile(16, 16, stages=1),
        },
        {64: Tile(64, 32), 128: Tile(64, 16), 256: Tile(32, 16), 512: Tile(16, 16, stages=1)},
        {128: Tile(128, 32, 8), 256: Tile(64, 32), 512: Tile(32, 16, stages=1)},
    ),
    _GPU_SINGLES,
    (Tile(128, 128, 8), Tile(32, 256)),
    few_programs=152,
    # A launch has fewer than 2^32 threads, and a program up to 512.
    most_programs=2**23 - 1,
    options=(("matrix_instr_nonkdim", 16),),
)
# The 192 KiB of a vector core must hold all the tiles that are alive, most of them twice.
_NPU_ATTENTION = {64: Tile(32, 32), 128: Tile(32, 32), 256: Tile(16, 16), 512: Tile(16, 16)}
_NPU_TILES = Tiles(Tile(64, 64), _NPU_ATTENTION, _NPU_ATTENTION, _NPU_ATTENTION)
_ASCEND = Chip(
    _NPU_TILES,
    _NPU_TILES,
    (Tile(64, 128), Tile(32, 256)),
    few_programs=12,
    most_programs=65535,
    longest_run=1,
    elements=2048,
    is_npu=True,
)


def chip_of(backend: str, architecture: int | str) -> Chip:
    """Take the fields of Triton's `GPUTarget`."""
    if backend == "cuda":
        return {9: _HOPPER, 10: _BLACKWELL, 11: _BLACKWELL}.get(int(architecture) // 10, _AMPERE)
    return {"hip": _AMD, "npu": _ASCEND}[backend]
