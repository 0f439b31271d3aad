"""A custom node for ComfyUI that puts Kitchen's kernels behind comfy-kitchen's ops.

It adds nothing to the editor. Whatever goes wrong here, ComfyUI starts and runs as without it.
"""

import logging
import sys

# ComfyUI reports a folder without this as a failed import.
NODE_CLASS_MAPPINGS: dict[str, type] = {}

_logger = logging.getLogger("kitchen.comfyui")
_OURS = ("kitchen", "kitchen.integrations", "kitchen.integrations.comfyui")


def _install() -> None:
    try:
        from kitchen.integrations.comfyui import install
    except ModuleNotFoundError as error:
        if error.name not in _OURS:
            raise
        _logger.warning(
            "Kitchen is off: it is not installed in ComfyUI's Python (%s), or is too old. Install"
            " kitchen-core and a backend from a clone of Kitchen, as its docs/comfyui.md says. The"
            " package named `kitchen` on the Python package index is unrelated, and must not be"
            " installed.",
            sys.executable,
        )
        return
    try:
        install()  # It logs what it took over.
    except (ModuleNotFoundError, RuntimeError) as error:
        _logger.warning("Kitchen is off: %s", error)


try:
    _install()
except Exception:
    _logger.exception("Kitchen is off: it failed to start.")
