"""Puts the headers that the native backends share into the sdist and the wheel, as files."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedHeaders(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        inside = f"{self.metadata.name.replace('-', '_')}/csrc/kitchen"
        # An sdist has a folder here, and a clone a link. On Windows, git writes a link as a file.
        folder = Path(self.root, "src", inside)
        if version == "editable":
            if not folder.is_dir():
                raise OSError(
                    f"an editable install needs {folder} to be a link, but it is a plain file:"
                    " clone with `-c core.symlinks=true`, or install without --editable"
                )
            return
        if not folder.is_dir():
            folder = Path(self.root).parent / "include" / "kitchen"
        target = f"src/{inside}" if self.target_name == "sdist" else inside
        build_data["force_include"][str(folder)] = target
