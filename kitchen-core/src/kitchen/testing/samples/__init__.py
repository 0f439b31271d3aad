"""The samples of the core's ops, one family to a file."""

from pathlib import Path


def digests_of(module: str) -> Path:
    """Return the file that holds the digests of a module's samples."""
    return Path(__file__).with_name("digests") / f"{module.rpartition('.')[2]}.json"
