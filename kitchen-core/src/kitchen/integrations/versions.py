"""The oldest transformers whose masks and attention mean what the recognisers take them to."""

import re
import sys

OLDEST_TRANSFORMERS = "5.27.1"
INSTALL_TRANSFORMERS = f'pip install "transformers>={OLDEST_TRANSFORMERS}"'


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def outdated_transformers() -> str | None:
    """Say so if the transformers that has been imported is too old."""
    found = sys.modules["transformers"].__version__
    if _numbers(found) >= _numbers(OLDEST_TRANSFORMERS):
        return None
    return (
        f"transformers is {found}, but Kitchen needs {OLDEST_TRANSFORMERS} or later:"
        f" {INSTALL_TRANSFORMERS}"
    )
