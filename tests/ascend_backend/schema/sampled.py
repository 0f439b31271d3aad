"""The calls that the kit's samples make, and what our kernels then ask of torch_npu.

As a script, it prints what the stand-in makes of them, for comparison with the real torch_npu.
"""

import functools
import inspect
import json
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kitchen
from kitchen.backend import Call
from kitchen.testing import Sample, samples_of
from kitchen_ascend import operators


class Sampled(NamedTuple):
    """A call, forward or backward, that a sample of the op `source` makes in some dtype.

    `indices` has the data of its index tensors, by name.
    """

    source: str
    sample: Sample
    dtype: torch.dtype
    call: Call
    indices: dict[str, torch.Tensor]


def _calls(op, sample, dtype):
    arguments = sample.build(dtype)
    floats = [a for a in arguments.values() if torch.is_tensor(a) and a.is_floating_point()]
    leaves = [] if op.backward is None else [tensor.requires_grad_() for tensor in floats]
    with kitchen.use("reference"), kitchen.trace() as records:
        results = tree_leaves(sample.function(**arguments))
        if leaves:
            # Training takes no gradient through attention's LSE.
            used = results[:1] if arguments.get("return_lse") else results
            torch.autograd.grad(used, leaves, list(map(torch.ones_like, used)), allow_unused=True)
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    indices = {name: t for name, t in tensors.items() if t.dtype in (torch.int32, torch.int64)}
    return [Sampled(op.name, sample, dtype, record.call, indices) for record in records]


@functools.cache
def sampled_calls():
    """Return the calls of each op that has a torch_npu kernel."""
    served = {kernel.op.name: kernel.op for kernel in operators.table()}
    found = []
    for op in (op for op in served.values() if op.samples):
        for sample in samples_of(op).valid:
            for dtype in sample.dtypes:
                found += _calls(op, sample, dtype)
    return [sampled for sampled in found if sampled.call.op.name in served]


def describe(value):
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


class VendorCalls(TorchDispatchMode):
    """Lists the calls of the vendor's operators: name, keywords, arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if function.namespace == "npu" or function is torch.ops.aten.mm.dtype:
            # Attention's later results are reserved, or belong to dropout.
            used = tree_leaves(results)[:3]
            arguments = [describe(value) for value in tree_leaves((args, kwargs or {}))]
            self.calls.append([function.name(), arguments, list(map(describe, used))])
        return results


def run_all(device):
    """Yield each kernel with each call that it accepts, its results and its vendor calls."""
    for kernel in operators.table():
        for *_, call, indices in sampled_calls():
            wanted = [meta for meta in call.outputs or call.tensors[:1] if meta and meta.numel]
            if call.op is not kernel.op or not wanted or kernel.accepts.decline(call):
                continue
            tensors = [meta and _zeros(meta, device) for meta in call.tensors]
            for name, data in indices.items():  # Beside meta tensors, they stay on the CPU.
                place = call.op.signature.names.index(name)
                tensors[place] = data if device == "meta" else data.to(device)
            with torch.inference_mode(), VendorCalls() as seen:
                results = kernel.function(*tensors, *call.scalars)
            yield kernel, call, results, seen.calls


def _zeros(meta, device):
    extent = 1 + sum(max(n - 1, 0) * step for n, step in zip(meta.shape, meta.strides, strict=True))
    return torch.zeros(extent, dtype=meta.dtype, device=device).as_strided(meta.shape, meta.strides)


def public_names(value):
    return [name for name in dir(value) if not name.startswith("_")]


def describe_stand_in():
    from torch_npu.operators import definition

    npu = torch.npu
    own = {
        name: value
        for name, value in vars(npu).items()
        if getattr(value, "__module__", None) == npu.__name__ and name[0] != "_"
    }
    return {
        "schemas": {
            name: str(getattr(torch.ops.npu, name).default._schema)
            for name, (schema, _) in definition.operators.items()
            if schema
        },
        "parameters": {name: list(inspect.signature(own[name]).parameters) for name in own},
        "attributes": {
            "Stream": public_names(npu.Stream()),
            "Event": public_names(npu.Event()),
            "properties": npu.get_device_properties()._fields,
        },
        "calls": [calls for *_, calls in run_all("npu")],
    }


if __name__ == "__main__":
    print(json.dumps(describe_stand_in()))
