"""Who wins: only a kernel that is clearly faster, and right."""

import itertools
import time

import pytest
import torch

import kitchen
from kitchen.backend import DeclinedError, TensorMeta, ops
from kitchen.dispatch.explain import describe_call
from kitchen.dispatch.tracing import Record
from kitchen.testing.benchmark.timing import wall_clock
from kitchen.tuning import entrants, race
from kitchen.tuning.traces import Counted


def result_of(calls):
    (result,) = kitchen.tune(calls, store=False).results
    return result


@pytest.mark.parametrize(
    ("usual", "other", "winner"),
    [
        (4e-3, 3.5e-3, "other"),
        (4e-3, 3.8e-3, "usual"),
        (4e-3, 5e-3, "usual"),
        (1.5e-6, 1e-6, "usual"),
        (2.0, 1.0, "other"),
    ],
)
def test_only_a_clear_margin_displaces_the_default(contest, silu_calls, usual, other, winner):
    contest.add("usual", usual, function=lambda x: x)  # So that the built-in kernels drop out.
    contest.add("other", other, function=lambda x: x)
    result = result_of(silu_calls((4, 8)))
    assert (result.default, result.winner) == ("usual", winner)
    assert result.seconds == pytest.approx({"usual": usual, "other": other})


def test_the_fastest_of_several_wins(contest, silu_calls):
    for name, seconds in {"usual": 8e-3, "good": 4e-3, "best": 2e-3, "fair": 6e-3}.items():
        contest.add(name, seconds)
    result = result_of(silu_calls((4, 8)))
    assert (result.winner, result.gain) == ("best", pytest.approx(4))


@pytest.mark.parametrize(
    ("default", "challenger"),
    [
        ([10] * 9, [5] * 5 + [20] * 4),  # It is faster only at times.
        ([5] + [10] * 8, [5] * 9),  # The default was disturbed.
        ([10] * 9, [5] + [9.5] * 8),  # It had luck once.
    ],
)
def test_noise_makes_no_winner(default, challenger):
    assert not race.is_clear(default, challenger)
    assert race.is_clear([10] * 9, [5] * 8 + [50])


def test_a_machine_that_slows_down_makes_no_winner(contest, silu_calls):
    steps = itertools.count()
    for name in ("usual", "other"):
        contest.add(name, lambda x: 2e-3 * (1 + next(steps) / 50))
    assert result_of(silu_calls((4, 8))).winner == "usual"


@pytest.mark.parametrize(
    ("seconds", "lag", "layout", "is_run"),
    [(1, 5, "same", False), (0.1, 5, "same", True), (1, 2, "same", True), (1, 5, "other", True)],
)
def test_a_kernel_far_behind_is_spared_only_a_long_call(contest, seconds, lag, layout, is_run):
    contest.add("usual", lambda x: seconds if len(x) == 64 else 1e-3)
    contest.add("slow", lag * 1e-3)
    with kitchen.trace() as calls:
        for _ in range(100):
            kitchen.silu(torch.ones(4, 8))
        kitchen.silu(torch.ones(64, 8) if layout == "same" else torch.ones(8, 64).T)
    _, long = kitchen.tune(calls, store=False).results
    assert ("slow" in long.seconds) == is_run
    assert any(note.startswith("slow was left out") for note in long.notes) != is_run
    assert long.seconds["usual"] == seconds


def test_unsteady_times_are_reported(contest, silu_calls):
    contest.add("usual", contest.in_turn(2e-3, 2e-3, 9e-3))
    assert "were unsteady" in str(kitchen.tune(silu_calls((4, 8)), store=False))


def test_a_winner_must_also_win_on_a_cache_that_is_nearly_empty(contest):
    op = ops.decode_attention
    contest.add("usual", lambda q, k, v, lengths: 1e-4 * lengths.max().item(), op=op)
    contest.add("blind", 3e-3, op=op)  # It always reads all 64 keys.
    q, k = torch.ones(2, 2, 1, 8), torch.ones(2, 2, 64, 8)
    with kitchen.trace() as calls:
        kitchen.decode_attention(q, k, k, torch.tensor([3, 5]))
    result = result_of(calls)
    assert result.seconds["blind"] < result.seconds["usual"] / 2
    assert result.winner == "usual"


def test_the_real_clock_finds_a_slow_default(contest, silu_calls, monkeypatch):
    monkeypatch.setattr(race, "wall_clock", wall_clock)
    contest.add("sleepy", 0, function=lambda x: time.sleep(0.02) or ops.silu.reference(x))
    result = result_of(silu_calls((4, 8)))
    assert result.seconds["sleepy"] >= 0.02
    assert result.winner != "sleepy"


def without_last(x):
    result = ops.silu.reference(x)
    result[-1] = 0
    return result


WRONG = {
    "nothing": torch.zeros_like,
    "a wrong tail": without_last,
    "NaN": lambda x: ops.silu.reference(x).where(x < 2, torch.nan),
    "a wrong factor": lambda x: ops.silu.reference(x) * 1.03,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_does_not_win(contest, function, dtype):
    contest.add("usual", 8e-3)
    contest.add("wrong", 1e-3, function=function)
    contest.add("right", 4e-3, function=lambda x: (x.double() * x.double().sigmoid()).to(x.dtype))
    with kitchen.trace() as calls:
        kitchen.silu(torch.ones(8192, 8, dtype=dtype))
    result = result_of(calls)
    assert (result.winner, result.failed) == ("right", True)
    (note,) = result.notes
    assert note.startswith("wrong does not agree with usual")


@pytest.mark.parametrize("fault", ["wrong", "raises", "raises later"])
def test_a_kernel_that_fails_at_one_shape_wins_no_other(contest, silu_calls, served, fault):
    runs = itertools.count()

    def only_even_rows(x):
        if len(x) % 2 and fault == "wrong":
            return without_last(x)
        if len(x) % 2 and (fault == "raises" or next(runs)):
            raise IndexError("the tail")
        return ops.silu.reference(x)

    contest.add("usual", 8e-3)
    contest.add("careless", 1e-3, function=only_even_rows)
    kitchen.tune(silu_calls((8, 16)))
    assert served(8, 16) == "careless"
    report = kitchen.tune(silu_calls((200, 16), (51, 16)))
    assert [result.faulty for result in report.results] == [(), ("careless",)]
    assert not report.changed
    assert {served(rows, 16) for rows in (9, 51, 201)} == {"usual"}


def test_lower_precision_does_not_win_in_fp32(contest, silu_calls):
    contest.add("usual", 8e-3)
    contest.add("coarse", 1e-3, function=lambda x: ops.silu.reference(x.half()))
    assert result_of(silu_calls((32, 8))).winner == "usual"


def test_kernels_in_place_are_judged_by_what_they_write(contest):
    contest.add("usual", 8e-3, op=ops.rope_)
    contest.add("idle", 1e-3, op=ops.rope_, function=lambda *arguments: None)
    contest.add("right", 4e-3, op=ops.rope_)
    with kitchen.trace() as calls:
        kitchen.apply_rope1_(torch.ones(3, 8), torch.ones(3, 4, 2, 2))
    result = result_of(calls)
    assert result.winner == "right"
    assert [note.split()[0] for note in result.notes] == ["idle"]


@pytest.mark.parametrize(
    ("error", "note", "failed"),
    [
        (ZeroDivisionError("oops"), "odd raised ZeroDivisionError: oops", True),
        (torch.OutOfMemoryError("full"), "odd ran out of memory", False),
        (DeclinedError("no compiler"), "odd declined: no compiler", False),
    ],
)
def test_a_kernel_that_raises_is_reported(contest, silu_calls, error, note, failed):
    def prepare(call):
        raise error

    contest.add("usual", 8e-3)
    contest.add("odd", 0, prepare=prepare)
    contest.add("right", 4e-3)
    result = result_of(silu_calls((4, 8)))
    assert (result.winner, result.failed) == ("right", failed)
    assert result.notes[0].startswith(note)


def test_a_kernel_without_its_first_use_check_does_not_run(contest, silu_calls):
    contest.add("usual", 8e-3)
    contest.add("new", 1e-3, untested=True, function=lambda x: pytest.fail("it ran"))
    with pytest.warns(RuntimeWarning, match="could not have its first-use check"):
        result = result_of(silu_calls((4, 8)))
    assert "new" not in result.seconds


def test_a_call_too_large_for_this_machine_is_left_out(contest):
    contest.add("usual", 4e-3)
    call = describe_call(kitchen.silu, TensorMeta.contiguous((2**30, 2**28), torch.float32))
    report = kitchen.tune([Record("silu", "", "", call)], store=False)
    assert not any(result.seconds or result.failed for result in report.results)
    assert "memory" in str(report)


def test_the_reference_is_left_out_where_its_scores_would_fill_the_memory(contest):
    def entered(tokens):
        q = TensorMeta.contiguous((1, 8, tokens, 16), torch.float32)
        (heat,) = entrants.heats([Counted(describe_call(kitchen.attention, q, q, q), 1)])
        return [kernel.name for kernel in heat.kernels]

    assert "reference" in entered(512)
    assert "reference" not in entered(32768)


@pytest.mark.parametrize(("device", "is_entered"), [("cpu", True), ("xpu:0", False)])
def test_the_reference_is_left_out_where_it_would_wait_for_a_device(contest, device, is_entered):
    contest.add("usual", 4e-3, op=ops.attention_varlen, devices=("cpu", "xpu"))
    q = TensorMeta.contiguous((6, 2, 16), torch.float32, device)
    offsets = TensorMeta.contiguous((3,), torch.int32, device)
    call = describe_call(kitchen.attention_varlen, q, q, q, offsets, offsets)
    (heat,) = entrants.heats([Counted(call, 1)])
    assert ("reference" in [kernel.name for kernel in heat.kernels]) == is_entered


def test_tuning_leaves_the_random_state_alone(contest, silu_calls):
    contest.add("usual", 4e-3)
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert result_of(silu_calls((4, 8))).seconds
    assert torch.equal(torch.get_rng_state(), before)
