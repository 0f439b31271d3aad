"""Two views of the same bytes: a tensor on the device, and one on the CPU.

A device storage borrows the address of a CPU storage, and keeps it alive as its `host`. PyTorch
allocates those at their exact size, so a sanitizer sees an overrun.
"""

import torch

NPU = torch.device("npu", 0)

_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


def on_host(tensor):
    """Return a CPU tensor over the memory of a device tensor."""
    host = getattr(tensor.untyped_storage(), "host", None)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if host is None:  # Only a tensor without elements has none.
        return alias.new_empty_strided(tensor.shape, tensor.stride())
    alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_neg(alias, tensor.is_neg())
    torch._C._set_conj(alias, tensor.is_conj())
    return alias


def on_device(tensor):
    """Return a device tensor over the memory of a CPU tensor."""
    return point_at(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def point_at(device_tensor, tensor):
    """Give a device tensor the memory and the layout of a CPU tensor."""
    storage = device_storage(tensor.untyped_storage())
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    _SET.redispatch(_CPU_KEY, device_tensor, storage, *layout)
    return device_tensor


def device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), NPU, host.nbytes())
    storage.host = host
    return storage
