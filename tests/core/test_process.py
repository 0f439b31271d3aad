"""What only a fresh process shows: imports and environment variables."""

import json
import os
import subprocess
import sys

import pytest

# Importing torch takes seconds, so one process does that, and forks a child for each case.
SCRIPT = """
import json, os, sys
import torch

def attempt(function):
    try:
        return function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def observe():
    before = set(sys.modules)
    import kitchen
    seen = {"imported": sorted(set(sys.modules) - before)}
    from kitchen.backend import INVARIANT, PORTABLE, Backend, Kernel, hookimpl, ops, register

    for name, priority, options in [
        ("fast", 900, {}),
        ("invariant", 800, {"guarantee": INVARIANT}),
        ("portable", 700, {"guarantee": PORTABLE}),
    ]:
        members = [op for op in ops if op.family == "activation"]
        table = [Kernel(op, op.reference, **options) for op in members]
        backend = Backend(name, devices=("cpu",), priority=priority, kernels=table.copy)
        hook = staticmethod(hookimpl(lambda: backend))
        register(type(name, (), {"KITCHEN_API": 1, "kitchen_backend": hook}), name)

    def served(function):
        with kitchen.trace() as calls:
            function(torch.ones(8))
        return calls[0].backend

    seen["silu"] = attempt(lambda: served(kitchen.silu))
    seen["rms_norm"] = attempt(lambda: served(kitchen.rms_norm))
    seen["in use"] = attempt(lambda: kitchen.use("fast")(served)(kitchen.silu))
    seen["in off"] = attempt(lambda: kitchen.deterministic(False)(served)(kitchen.silu))
    seen["status"] = {info.name: info.status for info in kitchen.backends()}
    seen["loaded"] = sorted(sys.modules)
    return seen

for setting in json.loads(sys.argv[1]):
    if os.fork() == 0:
        os.environ.update([setting.split("=")] if setting else [])
        print(json.dumps([setting, observe()]), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""

CHOICES = {
    "": "fast",
    "KITCHEN_BACKENDS=": "fast",
    "KITCHEN_BACKENDS=portable, torch": "portable",
    "KITCHEN_BACKENDS=torch,portable": "torch",
    "KITCHEN_DETERMINISTIC=0": "fast",
    "KITCHEN_DETERMINISTIC=1": "invariant",
    "KITCHEN_DETERMINISTIC=invariant": "invariant",
    "KITCHEN_DETERMINISTIC=Portable": "portable",
    "KITCHEN_DISABLE=torch, unheard_of": "fast",
}
MISTAKES = {
    "KITCHEN_BACKENDS=fsat": "ValueError: KITCHEN_BACKENDS: no backend is named 'fsat'",
    "KITCHEN_DETERMINISTIC=maybe": "ValueError: KITCHEN_DETERMINISTIC must be",
}


@pytest.fixture(scope="module")
def seen():
    """What a process saw, by the variable that was set in it."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KITCHEN_")}
    environment["KITCHEN_TUNING"] = "off"
    command = [sys.executable, "-c", SCRIPT, json.dumps([*CHOICES, *MISTAKES])]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize(("setting", "expected"), CHOICES.items())
def test_a_variable_sets_the_mode_of_the_process(seen, setting, expected):
    assert seen[setting]["silu"] == expected


@pytest.mark.parametrize(("setting", "message"), MISTAKES.items())
def test_a_mistaken_variable_is_named_on_every_call(seen, setting, message):
    assert seen[setting]["silu"].startswith(message)
    assert seen[setting]["rms_norm"].startswith(message)


def test_kitchen_backends_is_strict_and_an_inner_block_overrides_it(seen):
    process = seen["KITCHEN_BACKENDS=torch,portable"]
    assert process["rms_norm"].startswith("NoKernelError")
    assert process["in use"] == "fast"


def test_no_block_weakens_kitchen_deterministic(seen):
    process = seen["KITCHEN_DETERMINISTIC=1"]
    assert process["in off"] == "invariant"
    assert process["in use"].startswith("NoKernelError")


def test_kitchen_disable_lists_a_backend_without_importing_it(seen):
    process = seen["KITCHEN_DISABLE=torch, unheard_of"]
    assert process["status"]["torch"] == "disabled"
    assert "kitchen.builtin.fused" not in process["loaded"]
    assert "kitchen.builtin.fused" in seen[""]["loaded"]


def test_import_kitchen_loads_no_other_library_and_no_more_of_torch(seen):
    imported = seen[""]["imported"]
    assert "kitchen.ops.norm" in imported
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"kitchen"}


@pytest.mark.parametrize("part", ["builtin", "cli", "testing"])
def test_import_kitchen_leaves_out_what_a_call_does_not_need(seen, part):
    assert f"kitchen.{part}" not in seen[""]["imported"]


def test_eager_calls_and_modes_do_not_load_the_compiler(seen):
    assert "torch._dynamo" not in seen[""]["loaded"]
