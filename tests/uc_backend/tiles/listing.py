"""What the compiler made of a launch: its matrix instructions, and its innermost loops."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_MATRIX_INSTRUCTION = r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma)[\w.:]+"
_NVDISASM = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"


def is_amd(launch):
    return launch.metadata.target.backend == "hip"


def matrix_instructions(launch):
    return set(re.findall(_MATRIX_INSTRUCTION, launch.text("amdgcn" if is_amd(launch) else "ptx")))


def assembly(launch):
    if is_amd(launch):
        return launch.text("amdgcn")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(launch.binary)
        return subprocess.check_output([_NVDISASM, "-c", file.name], text=True)


def matrix_loops(launch):
    """Return the text of each loop that holds a matrix instruction, and no other such loop."""
    text = assembly(launch)
    labels = {found[1]: found.end() for found in re.finditer(r"^(\.L\w+):", text, re.MULTILINE)}
    jumps = re.finditer(r"(?:BRA|s_c?branch).*?(\.L\w+)", text)
    loops = [(labels[jump[1]], jump.end()) for jump in jumps if labels[jump[1]] < jump.start()]
    loops = [(start, end) for start, end in loops if re.search("MMA|v_mfma", text[start:end])]
    return [
        text[start:end]
        for start, end in loops
        if not any(
            start <= other[0] and other[1] <= end and other != (start, end) for other in loops
        )
    ]
