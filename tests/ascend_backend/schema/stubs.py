"""Builds stub CANN libraries, on which the real torch_npu imports and finds no device.

Usage: python stubs.py FOLDER, and then put FOLDER on LD_LIBRARY_PATH. It needs `nm` and `cc`.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

CANN_SYMBOL = re.compile(r"\b(?:acl|rt[A-Z]|Hccl|Msprof)\w*$", re.MULTILINE)

# The import reads their results. Every other function fails with an error code.
BODIES = {
    "aclrtGetSocName": 'const char* aclrtGetSocName(void) { return "Ascend910B3"; }',
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned* count) { return *count = 0; }",
    "aclGetRecentErrMsg": 'const char* aclGetRecentErrMsg(void) { return ""; }',
}
# torch_npu links to them, but any library may define their symbols.
EMPTY = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")


def undefined_symbols():
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    libraries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    listing = subprocess.check_output(
        ["nm", "--dynamic", "--undefined-only", *libraries], text=True
    )
    return set(CANN_SYMBOL.findall(listing))


def build(library, source):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    failing = {name: f"int {name}(void) {{ return 1; }}" for name in sorted(undefined_symbols())}
    build(folder / "libascendcl.so", "\n".join((failing | BODIES).values()))
    for name in EMPTY:
        build(folder / f"lib{name}.so", "")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
