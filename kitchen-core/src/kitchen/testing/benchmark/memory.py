"""The rows that measure how much memory a call takes beyond its outputs."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch

from kitchen.dispatch.tracing import trace
from kitchen.testing.benchmark import gauge, targets
from kitchen.testing.benchmark.case import Case, kernels_in
from kitchen.testing.benchmark.peers import EAGER, Peer, UnavailableError
from kitchen.testing.benchmark.results import Figure, Result
from kitchen.testing.benchmark.settings import Settings
from kitchen.testing.benchmark.tensors import Tensors
from kitchen.testing.benchmark.timing import Run
from kitchen.testing.benchmark.workload import TINY_SHAPE, Workload

SCRATCH_PER_THREAD = 256 << 10


def _scratch(case: Case) -> int:
    return gauge.RESOLUTION + SCRATCH_PER_THREAD * torch.get_num_threads()


@dataclass(frozen=True)
class MemoryWorkload(Workload):
    """One call whose peak memory is measured. Its tensors should have tens of megabytes.

    Attributes:
        allowed: Returns the bytes of the column `allowed`, for a target that names it.
        both_passes: With `gradients`, the forward pass is measured too, with what it saves.
    """

    _: KW_ONLY
    target: targets.Target = targets.MEMORY
    peers: tuple[Peer, ...] = (EAGER,)
    allowed: Callable[[Case], int] | None = _scratch
    both_passes: bool = False

    @property
    def name(self) -> str:
        return f"{super().name} memory"

    def _beyond_outputs(self, case: Case, set_up: Callable[[], Run]) -> int:
        run = (lambda: set_up()()) if self.both_passes else set_up()
        with gauge.small_pages(case.make.device):
            held, returned = gauge.peak(run, case.make.device)
        return max(0, held - sum(case.fresh_sizes(returned)))

    def measure(self, dtype: torch.dtype, settings: Settings, result: Result) -> None:
        """:meta private:"""
        result.unit = "bytes"
        gauge.check_gauge(settings.device)
        make = Tensors(dtype, settings.device)
        # A small call loads the backend. The first large one is measured, since a kernel may keep
        # its scratch for the next.
        self.case(make, self.small or TINY_SHAPE[-len(self.shape) :]).run()
        case = self.case(make, self.shape)
        with trace() as records:
            held = self._beyond_outputs(case, lambda: case.bind(case.function))
        result.kitchen, result.kernels = Figure.of([held]), kernels_in(records)
        for peer in self.peers:
            try:
                entries = {} if peer.name in settings.without else peer.entries(case)
            except UnavailableError as error:
                result.notes[peer.name] = str(error)
                continue
            figures = [Figure.of([self._beyond_outputs(case, s)], n) for n, s in entries.items()]
            if figures:
                result.peers[peer.name] = min(figures, key=lambda figure: figure.value)
        if self.allowed and result.target.limits:
            result.peers["allowed"] = Figure.of([self.allowed(case)])
