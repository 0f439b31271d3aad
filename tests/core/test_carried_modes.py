"""A mode reaches code that runs later or elsewhere, and no code besides."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kitchen
from kitchen.backend import unregister


def layer(x):
    return kitchen.rms_norm(kitchen.rms_norm(x))


def backends_in(function, *arguments):
    with kitchen.trace() as calls:
        function(*arguments)
    return {call.backend for call in calls}


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_on_another_thread_has_the_mode_of_forward(understudy, x, reentrant):
    with kitchen.use(understudy):
        loss = checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).sum()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(backends_in, loss.backward).result() == {understudy}


def test_a_new_thread_starts_with_no_mode(understudy, default_backend, x):
    with kitchen.use(understudy), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backends_in, layer, x).result() == {default_backend}


def test_each_node_of_a_graph_keeps_its_own_mode(understudy, default_backend, x):
    inner = kitchen.rms_norm(x.requires_grad_())
    with kitchen.use(understudy):
        outer = kitchen.rms_norm(inner)
    with kitchen.trace() as calls:
        outer.sum().backward()
        layer(x)
    assert [call.backend for call in calls] == [understudy] + [default_backend] * 3


def test_the_mode_of_forward_beats_a_block_round_backward(understudy, x):
    with kitchen.use(understudy):
        loss = layer(x.requires_grad_()).sum()
    with kitchen.use("reference"):
        assert backends_in(loss.backward) == {understudy}


def test_a_block_round_backward_binds_a_forward_that_had_none(understudy, x):
    loss = layer(x.requires_grad_()).sum()
    with kitchen.use(understudy):
        assert backends_in(loss.backward) == {understudy}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_outside_every_block_is_left_alone(understudy, default_backend, x, reentrant):
    with kitchen.use(understudy):
        checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    loss = checkpoint(layer, x, use_reentrant=reentrant).sum()
    assert backends_in(loss.backward) == {default_backend}


def test_nested_checkpoints_keep_the_mode(understudy, x):
    def outer(x):
        return layer(checkpoint(layer, x, use_reentrant=False))

    with kitchen.use(understudy):
        loss = checkpoint(outer, x.requires_grad_(), use_reentrant=False).sum()
    assert backends_in(loss.backward) == {understudy}


def test_compiled_code_follows_the_mode_of_each_call(compiled, understudy, default_backend, x):
    function = compiled(layer)
    for _ in range(2):
        assert backends_in(function, x) == {default_backend}
        with kitchen.use(understudy):
            assert backends_in(function, x) == {understudy}


def test_compiled_code_follows_the_mode_of_each_thread(compiled, understudy, default_backend, x):
    function = compiled(layer)
    with kitchen.use(understudy), ThreadPoolExecutor(1) as pool:
        assert backends_in(function, x) == {understudy}
        assert pool.submit(backends_in, function, x).result() == {default_backend}


def test_a_block_inside_compiled_code(compiled, understudy, default_backend, x):
    def function(x):
        with kitchen.use(understudy, ops=kitchen.rms_norm), kitchen.deterministic():
            x = kitchen.rms_norm(x)
        return kitchen.rms_norm(x)

    with kitchen.trace() as calls:
        compiled(function)(x.requires_grad_()).sum().backward()
    expected = [understudy, default_backend, default_backend, understudy]
    assert [call.backend for call in calls] == expected


def test_a_decorated_function_compiles_whole(compiled, understudy, x):
    assert backends_in(compiled(kitchen.use(understudy)(layer)), x) == {understudy}


def test_a_graph_break_inside_a_block(compiled, understudy, default_backend, x):
    def function(x):
        with kitchen.use(understudy):
            x = kitchen.rms_norm(x)
            torch._dynamo.graph_break()
            return kitchen.rms_norm(x)

    assert backends_in(compiled(function, fullgraph=False), x) == {understudy}
    assert backends_in(layer, x) == {default_backend}


def test_an_exported_program_keeps_its_mode_or_fails(understudy, x):
    with kitchen.use(understudy):
        program = torch.export.export(kitchen.nn.RMSNorm(8), (x,)).module()
    assert backends_in(program, x) == {understudy}
    unregister(understudy)
    with pytest.raises(kitchen.NoKernelError, match=r"understudy .* it is not installed"):
        program(x)


def test_a_program_exported_without_a_mode_takes_the_callers(understudy, x):
    program = torch.export.export(kitchen.nn.RMSNorm(8), (x,)).module()
    with kitchen.use(understudy):
        assert backends_in(program, x) == {understudy}
