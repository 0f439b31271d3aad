"""Records a small call of every op in a file, or repeats those calls and compares the bits.

Usage: python repeat_elsewhere.py record|repeat FILE

The inputs travel in the file, since PyTorch's random numbers depend on the instruction set.
"""

import copy
import math
import sys

import torch
from torch.utils._pytree import tree_leaves

import kitchen
from kitchen.backend import ops

FUNCTIONS = {name: function for op in ops for name, function in op.functions.items()}


def bits(name, arguments):
    with kitchen.use("cpu"):
        results = FUNCTIONS[name](**arguments)
    tensors = [leaf for leaf in tree_leaves((results, arguments)) if torch.is_tensor(leaf)]
    packed = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    return [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in packed]


def record(file):
    from kitchen.testing import samples_of

    calls = {}
    for op in ops:
        for name, function in op.functions.items():
            samples = [sample for sample in samples_of(op).valid if sample.function is function]
            sizes = [math.prod(axis.size for axis in sample.axes) for sample in samples]
            # An empty call would run no kernel.
            sample = samples[sizes.index(min(filter(None, sizes)))]
            arguments = sample.build(sample.dtypes[-1])
            calls[name] = copy.deepcopy(arguments), bits(name, arguments)
    torch.save(calls, file)


def repeat(file):
    calls = torch.load(file)
    assert calls.keys() == FUNCTIONS.keys()
    for name, (arguments, expected) in calls.items():
        pairs = zip(bits(name, arguments), expected, strict=True)
        assert all(torch.equal(*pair) for pair in pairs), name
    print(*(backend.description for backend in kitchen.backends() if backend.name == "cpu"))


{"record": record, "repeat": repeat}[sys.argv[1]](sys.argv[2])
