"""`torch.autocast("npu")`: products run in the lower precision, and all else as it was called."""

import functools

import torch

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")

_fallback = torch.library.Library("_", "IMPL")
_library = torch.library.Library("aten", "IMPL")


def _lowered(value):
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return value if value.dtype == torch.float64 else value.to(torch.get_autocast_dtype("npu"))


def _product(operator, /, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return operator(*map(_lowered, args), **kwargs)


_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in _PRODUCTS:
    _kernel = functools.partial(_product, getattr(torch.ops.aten, _name).default)
    _library.impl(_name, _kernel, "AutocastPrivateUse1")
