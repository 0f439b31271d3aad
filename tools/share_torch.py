"""Give the running environment the pinned torch, which is installed once for all environments.

Usage: python share_torch.py FOLDER

torch is large, and tox cannot give two environments one folder. So torch and its dependencies,
and nothing else, go into a subfolder of FOLDER, and a .pth file puts that on the path.
"""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints.txt"


def main(folder: Path) -> None:
    (pin,) = [line for line in CONSTRAINTS.read_text().splitlines() if line.startswith("torch==")]
    shared = folder / f"{pin.replace('==', '-')}-{sys.implementation.cache_tag}"
    if not shared.exists():
        print(f"Installing {pin} for all environments. This happens once.", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        # An interrupted installation must not pass for a finished one.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            target = Path(scratch, "packages")
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--compile"]
            subprocess.run([*install, "--target", target, pin], check=True)
            target.rename(shared)
    Path(sysconfig.get_path("purelib"), "shared-torch.pth").write_text(f"{shared}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
