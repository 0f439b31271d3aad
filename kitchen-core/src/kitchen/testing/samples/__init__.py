"""The samples of the core's ops, one family to a file."""

from pathlib import Path

DIGESTS = Path(__file__).with_name("digests.json")
