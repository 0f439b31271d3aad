"""The benchmark's arithmetic, on given numbers and a fake clock."""

import pytest
import torch

from kitchen.testing.benchmark import Report, Result, Settings, contest, machine, tables, targets
from kitchen.testing.benchmark.peers import STANDARD
from kitchen.testing.benchmark.results import Figure
from kitchen.testing.benchmark.timing import SAMPLE_SECONDS, Recorder, interleave


@pytest.mark.parametrize(
    ("target", "figures", "status"),
    [
        (targets.ROPE, {"copy": 0.78, "comfy": 15.1}, "met"),
        (targets.ROPE, {"copy": 0.76, "comfy": 99}, "missed"),
        (targets.ROPE, {"copy": 9, "comfy": 14.9}, "missed"),
        (targets.ROPE, {"copy": 9}, "not judged"),
        (targets.ROPE, {"copy": 0.5}, "missed"),
        (targets.RMS_ROPE, {"compile": 4, "comfy": 15.1}, "met"),
        (targets.RMS_ROPE, {"compile": 3.9, "comfy": 99}, "missed"),
        (targets.RMS_ROPE, {"eager": 99, "comfy": 99}, "not judged"),
        (targets.FUSED, {"eager": 9, "compile": 2, "copy": 0.1}, "met"),
        (targets.FUSED, {"eager": 9, "compile": 1.9, "copy": 0.76}, "missed"),
        (targets.FUSED, {"eager": 1.9, "compile": 9, "copy": 0.76}, "missed"),
        (targets.FUSED, {"eager": 1, "copy": 0.78}, "met"),
        (targets.FUSED, {"eager": 9, "copy": 0.1}, "not judged"),
        (targets.FUSED, {"eager": 1, "compile": 1}, "not judged"),
        (targets.NO_SLOWER, {"eager": 1, "compile": 1}, "met"),
        (targets.NO_SLOWER, {"eager": 9, "compile": 0.99}, "missed"),
        (targets.NO_SLOWER, {"eager": 9}, "not judged"),
        (targets.NO_SLOWER, {}, "not judged"),
        (targets.PRODUCT, {"fp32": 0.91, "matrix": 0.1}, "met"),
        (targets.PRODUCT, {"fp32": 0.89}, "missed"),
        (targets.ONE_ROW, {"read": 0.76, "stock": 1}, "met"),
        (targets.ONE_ROW, {"read": 0.74, "stock": 9}, "missed"),
        (targets.ONE_ROW, {"read": 9, "stock": 0.99}, "missed"),
        (targets.DET_GEMM, {"linear": 1 / 2.19}, "met"),
        (targets.DET_GEMM, {"linear": 1 / 2.21}, "missed"),
        (targets.ATTENTION, {"fp32": 1.19, "stock": 9}, "missed"),
        (targets.ONE_QUERY, {"fp32": 1.51, "stock": 1.51}, "met"),
        (targets.ONE_QUERY, {"fp32": 9, "stock": 1.49}, "missed"),
        (targets.LOGP, {"eager": 99, "compile": 1.99}, "missed"),
        (targets.LINEAR_LOGP, {"product": 1 / 1.16}, "missed"),
        (targets.LINEAR_LOGP_MEMORY, {"unfused": 10.1}, "met"),
        (targets.LINEAR_LOGP_MEMORY, {"unfused": 9.9}, "missed"),
        (targets.MODEL, {"fp32": 1.09}, "missed"),
        (targets.DECODING, {"fp32": 1.49, "stock": 9}, "missed"),
        (targets.CONVERSION, {"comfy": 5.1, "copy": 0.1}, "met"),
        (targets.CONVERSION, {"copy": 0.78}, "met"),
        (targets.CONVERSION, {"comfy": 4.9, "copy": 0.76}, "missed"),
        (targets.CONVERSION, {"copy": 0.76}, "not judged"),
        (targets.TINY, {"torch.add": 1 / 4.9}, "met"),
        (targets.TINY, {"torch.add": 1 / 5.1}, "missed"),
        (targets.NEW_SHAPE, {"torch.add": 1 / 14.9}, "met"),
        (targets.NEW_SHAPE, {"torch.add": 1 / 15.1}, "missed"),
        (targets.CUDA_BANDWIDTH, {"copy": 0.86, "compile": 1.01}, "met"),
        (targets.CUDA_BANDWIDTH, {"copy": 0.84, "compile": 9}, "missed"),
        (targets.CUDA_BANDWIDTH, {"copy": 9, "compile": 0.99}, "missed"),
        (targets.CUDA_PRODUCT, {"fp32": 0.71}, "met"),
        (targets.CUDA_PRODUCT, {"fp32": 0.69}, "missed"),
        (targets.CUDA_LAUNCH, {"torch.add": 1 / 1.9}, "met"),
        (targets.CUDA_LAUNCH, {"torch.add": 1 / 2.1}, "missed"),
        (targets.IMPORT, {"torch": 20.1}, "met"),
        (targets.IMPORT, {"torch": 19.9}, "missed"),
    ],
)
def test_a_target_judges_a_time_of_one(target, figures, status):
    assert target.judge(1.0, figures) == status


def test_other_dtypes_and_devices_must_only_be_no_slower():
    cpu = torch.device("cpu")
    assert targets.ROPE.on(cpu, torch.bfloat16) is targets.ROPE
    assert targets.ROPE.on(cpu, torch.float16) is targets.NO_SLOWER
    assert targets.ROPE.on(torch.device("xla"), torch.bfloat16) is targets.NO_SLOWER
    assert targets.TINY.on(cpu, torch.float16) is targets.TINY


class Clock:
    """A stopwatch for runs that return their own cost. Every seventh reading has a stall in it."""

    def __init__(self):
        self.readings = []

    def __call__(self, run, count):
        self.readings.append((run, count))
        return run() * count + (0.02 if len(self.readings) % 7 == 0 else 0)


def test_contenders_take_turns_and_short_calls_are_batched():
    clock, runs = Clock(), {"short": lambda: 1e-6, "long": lambda: 0.1}
    samples = interleave(runs, clock, rounds=9, seconds=0)
    assert [len(found) for found in samples.values()] == [9, 9]
    assert Figure.of(samples["short"]).value == pytest.approx(1e-6)
    assert Figure.of(samples["long"]).value == pytest.approx(0.1)

    timed = [run for run, count in clock.readings if run() * count >= SAMPLE_SECONDS * 0.99][-18:]
    rounds = list(zip(timed[::2], timed[1::2], strict=True))
    assert all(first is not second for first, second in rounds)
    assert len(set(rounds)) == 2


def test_cheap_rows_take_more_samples():
    samples = interleave({"a": lambda: 0.1}, lambda run, n: run() * n, rounds=2, seconds=0.95)
    assert len(samples["a"]) == 10


@pytest.mark.parametrize(("seconds", "calls", "count"), [(4, 1, 1), (1, 3, 2), (0.1, 10, 9)])
def test_a_slow_peer_gets_few_calls_and_takes_none_from_the_others(seconds, calls, count):
    made = []
    field = {"comfy": {"": lambda: made.append(1) or seconds}}
    samples, figures = contest.race(lambda: 0.1, field, lambda run, n: run() * n, Settings())
    assert (len(samples), len(made), figures["comfy"].samples) == (9, calls, count)
    assert figures["comfy"].value == seconds


def test_each_peer_counts_at_its_fastest_spelling():
    field = {
        "eager": {"slow": lambda: 9e-3, "near": lambda: 3.3e-3, "fast": lambda: 3e-3},
        "copy": {"": lambda: 5e-4},
    }
    samples, figures = contest.race(lambda: 1e-3, field, Clock(), Settings())
    assert Figure.of(samples).value == pytest.approx(1e-3)
    assert (figures["eager"].value, figures["eager"].spelling) == (pytest.approx(3e-3), "fast")
    assert (figures["copy"].value, figures["copy"].spelling) == (pytest.approx(5e-4), None)


@pytest.mark.parametrize(("budget", "count"), [(1, 1), (10, 2), (16, 3), (1000, 9)])
def test_long_rows_waste_no_call_and_keep_to_their_budget(budget, count):
    calls = []

    def stopwatch(run, _):
        run()
        return calls[-1]

    ours = Recorder(lambda: calls.append(2), stopwatch)
    ours()  # As the survey does.
    field = {"product": {"": lambda: calls.append(3)}}
    samples, figures = contest.long_race(ours, field, stopwatch, Settings(long_seconds=budget))
    assert (samples, calls) == ([2] * count, [2, 3] * count)
    assert (figures["product"].value, figures["product"].samples) == (3, count)


def test_a_table_shows_the_peak_where_it_was_measured():
    report = report_of(copy=2e-3)
    report.results[0].peak_bytes = 3 << 20
    (section,) = tables.sections(report)
    assert (section.columns[-2], section.rows[0][-2]) == ("peak", "3.00 MiB")
    assert report.to_json()["results"][0]["peak_bytes"] == 3 << 20


def report_of(name="rope", notes=None, **peers):
    figures = {peer: Figure.of([seconds]) for peer, seconds in peers.items()}
    result = Result(name, "bf16", targets.ROPE, kitchen=Figure.of([2e-3]), peers=figures)
    result.kernels, result.notes = ("fast",), notes or {}
    return Report(machine.describe(Settings()), [result], STANDARD)


def test_a_table_shows_ratios_and_marks_the_miss():
    report = report_of(eager=50e-3, comfy=40e-3, copy=1e-3, notes={"compile": "no compiler"})
    (section,) = tables.sections(report)
    assert section.title == "RoPE in bf16, served by fast"
    assert section.columns == ["work", "Kitchen", "eager", "compile", "comfy", "copy", "target"]
    assert section.rows == [["rope", "2.00 ms", "25.0x", "n/a", "20.0x", "!2.00x", "missed"]]
    assert "compile (rope): no compiler" in tables.notes(report)
    assert tables.tally(report) == "Targets: 0 met, 1 missed"


def test_names_and_errors_stay_text_in_markdown():
    page = tables.markdown(report_of("a|b rope_ _x_", {"comfy": "<b>[x](y)\n# z"}, copy=2e-3))
    assert r"| a\|b rope_ \_x_ | 2.00 ms | n/a | 1.00x | not judged |" in page
    assert r"\<b\>\[x\](y) # z" in page
