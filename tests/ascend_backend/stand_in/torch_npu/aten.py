"""PyTorch's operators on the device: each one that has a CPU kernel runs it on the same memory.

PyTorch composes the others from these, as it does for any device.
"""

import functools

import torch
from torch import Tensor

from torch_npu import recording
from torch_npu.memory import device_storage, on_device, on_host, point_at

_CPU = torch.device("cpu")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# Their CPU kernels touch only metadata, so they serve any device.
_METADATA = {"_reshape_alias", "as_strided", "is_set_to", "unfold", "view"}
_METADATA |= {"view_as_complex", "view_as_real"}
# `operators` defines it, since it differs from the CPU's.
_DIFFERENT = {"gelu"}
_ALLOCATIONS = {"empty", "empty_strided", "resize_", "_efficientzerotensor"}
# They overwrite their first argument without reading it.
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
# Their result, or its shape, goes to the host.
_SYNCHRONISING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_SYNCHRONISING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
# torch_npu has no kernel for it, and falls back to the CPU.
_SYNCHRONISING |= {"_assert_async"}
# Their indices may lie on the CPU. A boolean one has to be counted.
_INDEXING = {"index", "_index_put_impl_"}

_library = torch.library.Library("aten", "IMPL")


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value)


def run_on_host(name, function, args, kwargs, written=()):
    """Call `function` with CPU aliases of the device tensors, and record one launch.

    `written` has the arguments that it changes.
    """
    pairs = []

    def lower(value):
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu:
            pairs.append((value, on_host(value)))
            return pairs[-1][1]
        if value.ndim and name != "copy_" and name not in _INDEXING:
            raise RuntimeError(f"{name}: expected all tensors to be on npu:0, but one is on cpu")
        return value

    fresh = []

    def lift(value):
        if not isinstance(value, Tensor):
            return value
        for tensor, alias in pairs:
            if value is alias:
                if alias.shape != tensor.shape or alias.data_ptr() != tensor.data_ptr():
                    point_at(tensor, alias)  # It was resized.
                return tensor
        if any(value is argument for argument in args):  # The CPU tensor that was copied into.
            return value
        fresh.append(value)
        return on_device(value)

    # Dispatch modes and autocast have seen the call already.
    with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        lowered = {key: _map(lower, value) for key, value in kwargs.items()}
        results = _map(lift, function(*_map(lower, args), **lowered))
    if recording.open_recordings and name not in _ALLOCATIONS:
        unread = [*args[: name in _OVERWRITES], kwargs.get("out")]
        read = [tensor for tensor, _ in pairs if not any(tensor is other for other in unread)]
        recording.note_launch(name, read, [*fresh, *(t for t in written if not t.is_cpu)])
    return results


def _synchronises(name, args):
    if name == "copy_":
        return args[0].is_cpu
    if name in _INDEXING:
        return any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1])
    return name in _SYNCHRONISING


@functools.cache
def _operator(full_name):
    name, _, overload = full_name.partition(".")
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
    arguments = enumerate(operator._schema.arguments)
    targets = [(index, a.name) for index, a in arguments if a.alias_info and a.alias_info.is_write]
    return name, operator, targets


def _kernel(full_name, /, *args, **kwargs):
    name, operator, targets = _operator(full_name)
    if name in _METADATA:
        return operator.redispatch(_CPU_KEY, *args, **kwargs)
    if full_name.endswith(".Tensor") and not torch._C._should_allow_numbers_as_tensors(name):
        # A number that PyTorch wrapped in a tensor reaches Python as the number again.
        kinds = [str(argument.type) for argument in operator._schema.arguments]
        args = [
            torch.tensor(a, device=_CPU) if kind == "Tensor" and not isinstance(a, Tensor) else a
            for a, kind in zip(args, kinds, strict=False)
        ]
    written = []
    if recording.open_recordings:
        if _synchronises(name, args):
            recording.note_synchronisation("copy to the CPU" if name == "copy_" else name)
        for index, key in targets:
            _map(written.append, args[index] if index < len(args) else kwargs.get(key, ()))
    return run_on_host(name, operator, args, kwargs, [t for t in written if t is not None])


def _set_storage(tensor, storage, *layout):
    operator = torch.ops.aten.set_.source_Storage_storage_offset
    return operator.redispatch(_CPU_KEY, tensor, storage, *layout)


def _set_tensor(tensor, source):
    layout = (source.storage_offset(), source.shape, source.stride())
    return _set_storage(tensor, source.untyped_storage(), *layout)


def _convolution(name, /, *args):
    """PyTorch hands convolutions on an outside device to operators of their own."""
    if name == "convolution_backward":
        args = (*args[:3], [args[2].shape[0]], *args[3:])
    return _kernel(name, *args)


_OWN = {
    "set_.source_Storage_storage_offset": _set_storage,
    "set_.source_Tensor": _set_tensor,
    "copy_": functools.partial(_kernel, "copy_"),
    "convolution_overrideable": functools.partial(_convolution, "convolution"),
    "convolution_backward_overrideable": functools.partial(_convolution, "convolution_backward"),
}


def _register():
    kernels = {}
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and name not in _DIFFERENT:
            kernels[name] = functools.partial(_kernel, name)
    for name, kernel in (kernels | _OWN).items():
        _library.impl(name, kernel, "PrivateUse1")


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """`copy.deepcopy` needs this. PyTorch's own would ask for an allocator written in C++."""
    if storage.device.type != "npu":
        return clone(storage)
    return device_storage(storage.host.clone())


_register()
torch.UntypedStorage.clone = _clone_storage
