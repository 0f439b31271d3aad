"""Benchmark reports with made-up figures, in which Kitchen always takes a tenth of a second."""

from kitchen.testing import benchmark
from kitchen.testing.benchmark import Report, Result, machine, peers
from kitchen.testing.benchmark.results import Figure


def result_of(name, target, /, **figures):
    measured = {peer: Figure.of([seconds]) for peer, seconds in figures.items()}
    return Result(name, "bf16", target, kitchen=Figure.of([0.1]), peers=measured, kernels=("cpu",))


def report_of(results):
    return Report(machine.describe(benchmark.Settings()), results, peers.STANDARD)
