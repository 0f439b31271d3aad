"""Build the sdist of every package, and its wheel from that sdist.

Usage: python build_distributions.py FOLDER

It needs `build`, and on Linux `auditwheel` and `patchelf`. FOLDER gets nothing unless all succeed,
and then loses the packages' older files.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _run(module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for project in sorted(ROOT.glob("kitchen-*/pyproject.toml")):
            # A build within the unpacked sdist has the same relative paths each time, for ccache.
            _run("build", "--outdir", scratch, "--config-setting=build-dir=build", project.parent)
        for wheel in list(Path(scratch).glob("*-linux_*.whl")):
            _run("auditwheel", "repair", "--wheel-dir", scratch, wheel)
            wheel.unlink()
        for older in [*folder.glob("kitchen_*.whl"), *folder.glob("kitchen_*.tar.gz")]:
            older.unlink()
        folder.mkdir(parents=True, exist_ok=True)
        for file in list(Path(scratch).iterdir()):
            shutil.move(file, folder)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
