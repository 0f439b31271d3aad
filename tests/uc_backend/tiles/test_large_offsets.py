"""Offsets past 2^31 elements, in the interpreter: such memory is reserved and hardly touched."""

import pytest

import kitchen
from cpu import test_large_offsets as on_the_cpu
from uc_backend.tiles.interpreter import interpreted
from uc_backend.tiles.stand_in import NAME

CALLS = {
    **{name: on_the_cpu.CALLS[name] for name in ("linear", "logp", "linear_logp")},
    "gemm": (kitchen.gemm, (3, 9, 24), (3, 24, 17), (3, 9, 17)),
    "attention": (on_the_cpu.causal(kitchen.attention), (3, 3, 5, 8), *[(3, 1, 9, 8)] * 2),
    "attention, masks": (on_the_cpu.masked, *[(1, 3, 9, 8)] * 3, (3, 9, 9)),
    "attention_varlen": on_the_cpu.CALLS["attention_varlen"],
    "prefix_shared_attention": (
        on_the_cpu.causal(kitchen.prefix_shared_attention),
        (1, 3, 3, 4, 8),
        *[(1, 3, 9, 8)] * 2,
        *[(1, 3, 3, 4, 8)] * 2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_each_axis_of_each_input_may_reach_past_the_limit(name):
    function, *shapes = CALLS[name]
    with interpreted(), kitchen.use(NAME, "reference"), kitchen.trace() as calls:
        on_the_cpu.check_every_axis(function, shapes)
    assert calls[0].backend == NAME
