"""A stand-in for torch_npu: the device `npu:0`, in host memory.

Its tensors are plain tensors, and `data_ptr()` is a host address. It claims PyTorch's one slot for
an outside device, so a process that imports it should serve no other purpose.

| Module | Job |
|---|---|
| `memory` | Shows the same bytes as a device tensor and as a CPU tensor |
| `aten` | Runs PyTorch's operators on the device |
| `autocast` | Lowers products under `torch.autocast` |
| `operators` | `torch.ops.npu`, with the vendor's schemas, formulas and limits |
| `npu` | `torch.npu` |
| `utils` | The version of CANN |
| `recording` | Counts launches, bytes and synchronisations |
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import npu, utils  # noqa: F401

__version__ = "2.13.0+standin"

_setup_privateuseone_for_python_backend("npu", backend_module=npu)

from torch_npu import aten, autocast, operators  # noqa: E402, F401 (they need the device)


def _autoload():
    """`import torch` calls this through the entry point. Importing the package did the work."""


def get_npu_format(tensor):
    """Every tensor here has the format ND."""
    return 2


def __getattr__(name):
    """`torch_npu.npu_rms_norm` is `torch.ops.npu.npu_rms_norm`, and so on."""
    if name.startswith("npu_"):
        return getattr(torch.ops.npu, name)
    raise AttributeError(f"the stand-in for torch_npu has no attribute {name!r}")
