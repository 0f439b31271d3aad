"""Calls every public function of every op, and prints as JSON which backends served each."""

import json
import math

import torch

import kitchen
from kitchen.backend import ops
from kitchen.testing import samples_of

served = {}
for op in ops:
    for name, function in op.functions.items():
        samples = [sample for sample in samples_of(op).valid if sample.function is function]
        sample = min(samples, key=lambda sample: math.prod(axis.size for axis in sample.axes))
        with kitchen.trace() as calls:
            function(**sample.build(sample.dtypes[0]))
        served[name] = sorted({call.backend for call in calls})

x = torch.tensor([3.0, 4.0], requires_grad=True)
y = kitchen.rms_norm(x, eps=0.0)
y[0].backward()
report = {"served": served, "y": y.tolist(), "gradient": x.grad.tolist(), "file": kitchen.__file__}
print(json.dumps(report))
