"""Reports a fault in a tensor's data. The caller has already made that data harmless.

torch_npu has no kernel for `torch._assert_async`, and runs it on the CPU. But from CANN 9.1 on,
indexing asserts on the device that each index is in range.
"""

import functools
import re

from torch import Tensor


@functools.cache
def indexing_asserts() -> bool:
    import torch_npu

    numbers = re.findall(r"\d+", torch_npu.utils.get_cann_version("CANN"))
    return [*map(int, numbers[:2])] >= [9, 1]


def refuse_any(faults: Tensor, error: type[Exception], message: str) -> None:
    """Trip a device assert if a boolean vector has a True. An older CANN must wait, and raises."""
    if indexing_asserts():
        flags = faults.int()
        flags[:1][flags]
    elif faults.any():
        raise error(message)
