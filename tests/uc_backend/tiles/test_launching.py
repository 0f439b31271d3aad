"""From a call to Triton's launcher, with compiled kernels and a driver that only records."""

import types
from unittest import mock

import pytest
import torch
from triton.runtime import JITFunction, OutOfResources, driver

import kitchen
from kitchen.backend import Call, TensorMeta, ops
from kitchen_uc.tiles import kernels
from kitchen_uc.tiles.program import Program
from uc_backend.tiles import calls
from uc_backend.tiles.stand_in import CHIPS, NAME, standing_in


def addresses(launch):
    named = launch.arguments.items()
    return {name: v.data_ptr() if isinstance(v, torch.Tensor) else v for name, v in named}


def test_a_later_call_skips_the_jit_and_passes_the_same_arguments():
    x, weight = calls.empty(2048, 1024), calls.empty(4096, 1024)
    with standing_in("sm_90") as launches, kitchen.use(NAME), torch.no_grad():
        kitchen.linear(x, weight)
        with mock.patch.object(JITFunction, "run", side_effect=AssertionError):
            out = kitchen.linear(x, weight)
    first, later = launches
    assert (later.binary, later.programs) == (first.binary, first.programs)
    assert later.arguments == addresses(first) | {"out": out.data_ptr()}


@pytest.mark.slow
def test_a_later_call_keeps_the_offsets_of_slabs():
    with standing_in("sm_90") as launches, kitchen.use(NAME), torch.no_grad():
        hidden, weight = calls.empty(2**15, 16), calls.empty(2048, 16)
        for _ in range(2):
            kitchen.linear_logp(hidden, weight, calls.zeros(2**15))
    found = [addresses(launch)["b"] for launch in launches if launch.name == "product"]
    assert found == [weight.data_ptr(), weight[1024].data_ptr()] * 2


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
@pytest.mark.parametrize("tokens", [128, 256, 512, 4096])
def test_the_backward_pass_of_linear_logp_takes_less_memory_than_the_logits(chip, tokens):
    width, vocabulary = 4096, 151936

    def meta(dtype, *shape):
        return TensorMeta.contiguous(shape, dtype, "cpu")

    operands = meta(calls.BF16, tokens, width), meta(calls.BF16, vocabulary, width)
    saved = meta(torch.int64, tokens), None, None, meta(calls.FP32, tokens, 2)
    tensors = meta(calls.FP32, tokens), None, *operands, *saved
    call = Call(ops.linear_logp_backward, tensors, (1.0, -100, True, True, False))
    (kernel,) = (kernel for kernel in kernels.table(("cpu",)) if kernel.op is call.op)
    with standing_in(chip):
        scratch = sum(make().nbytes for make in kernel.prepare(call)._makers)
    assert scratch < tokens * vocabulary * 4 / 3


def test_a_gpu_with_less_shared_memory_loads_fewer_blocks_ahead(monkeypatch):
    target, _ = CHIPS["sm_90"]
    x, weight = calls.empty(2048, 1024), calls.empty(4096, 1024)
    monkeypatch.setitem(CHIPS, "small", (target, 99 * 1024))
    monkeypatch.setitem(CHIPS, "tiny", (target, 1024))
    with standing_in("small") as launches, kitchen.use(NAME):
        kitchen.linear(x, weight)
    assert [launch.metadata.num_stages for launch in launches] == [3]
    with standing_in("tiny"), kitchen.use(NAME), pytest.raises(OutOfResources):
        kitchen.linear(x, weight)


def test_the_tensors_device_is_current_while_a_program_is_made_and_run(monkeypatch):
    events = []
    guard = mock.MagicMock()
    guard.__enter__.side_effect = lambda: events.append("enter")
    guard.__exit__.side_effect = lambda *error: events.append("leave")
    module = types.SimpleNamespace(current_device=lambda: 0, device={1: guard}.__getitem__)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    meta = TensorMeta.contiguous((2, 2), torch.float32, "cuda:1")
    with standing_in("sm_90"):
        target = driver.active.target
        driver.active.get_current_target = lambda: events.append("target") or target
        program = Program(Call(ops.linear, (meta, meta, None), (None, 8)))
    program.fill(program.views[0], 0)
    program(types.SimpleNamespace(fill_=lambda value: events.append("step")))
    assert events == ["enter", "target", "leave", "enter", "step", "leave"]
