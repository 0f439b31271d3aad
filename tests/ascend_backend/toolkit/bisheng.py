"""Stands in for CANN's compiler: it builds for the CPU model, with `<<<>>>` as a call."""

import os
import re
import subprocess
import sys
from pathlib import Path

FLAGS = ["-x", "asc", "-std=c++17", "-O2", "-fPIC", "-shared", "--npu-arch=dav-2201"]
FLAGS += ["--cce-aicore-input-parameter-size=4096", "-mllvm", "-cce-aicore-jump-expand=true", "-I."]
LAUNCH = """
extern "C" void mock_launch(void (*)(const void*), const void*, unsigned, void* stream, bool cube);
template <auto kernel, class Words>
void launch(unsigned blocks, int, void* stream, Words given) {
  static_assert(sizeof(Words) <= 4096);
  const auto run = [](const void* words) { kernel(*static_cast<const Words*>(words)); };
  mock_launch(run, &given, blocks, stream, CUBE);
}
"""

if sys.argv[1:] == ["--version"]:
    print("a stand-in for bisheng")
    sys.exit()
*flags, source, option, target = sys.argv[1:]
assert flags == FLAGS and option == "-o", sys.argv
with Path(__file__).with_name("compiled.txt").open("a") as log:
    print(Path(source).read_text().splitlines()[0], file=log)
if Path(__file__).with_name("broken").exists():
    sys.exit("kernels.asc:1:1: error: planted")
text = re.sub(r"(\w+)<<<(.*?)>>>\(", r"launch<\1>(\2, ", Path(source).read_text())
Path("kernels.cpp").write_text(LAUNCH.replace("CUBE", str(int("__cube__" in text))) + text)
command = ["c++", "-std=c++17", "-O1", "-fPIC", "-shared", "-I.", "-I", os.environ["MODEL_HEADERS"]]
sys.exit(subprocess.run([*command, "kernels.cpp", "-lascendcl", "-o", target]).returncode)
