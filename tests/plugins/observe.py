"""A user's script, which knows no plugin by name. It prints what it saw as JSON."""

import dataclasses
import json
import sys
import warnings

import torch

import kitchen
from kitchen.backend import ops


def plugin_modules():
    return sorted(name for name in sys.modules if name.startswith("kitchen_"))


def outcome(function, *arguments):
    with kitchen.trace() as calls:
        try:
            result = {"result": function(*arguments).tolist()}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
    return {**result, "backends": [call.backend for call in calls]}


x = torch.tensor([-1.0, 0.5, 2.0])
seen = {"modules after import": plugin_modules()}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    seen["silu"] = outcome(kitchen.silu, x)
    seen["silu in fp64"] = outcome(kitchen.silu, x.double())
    seen["gelu"] = outcome(kitchen.gelu, x)
    seen["rms_norm"] = outcome(kitchen.rms_norm, x)
    seen["new op"] = outcome(lambda: ops.speedy_cube.call(x))
    seen["plugins"] = {info.name: dataclasses.asdict(info) for info in kitchen.backends()}
    seen["by name"] = {
        name: outcome(kitchen.use(name)(kitchen.silu), x) for name in seen["plugins"]
    }
seen["warnings"] = [str(warning.message) for warning in caught]
seen["modules"] = plugin_modules()
print(json.dumps(seen))
