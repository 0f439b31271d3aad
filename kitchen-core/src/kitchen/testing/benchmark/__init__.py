"""The benchmark: Kitchen against its peers, interleaved in one run and judged by ratios.

    report = run(select(["rms_norm"]), Settings())

The rows are data, in `kitchen.testing.workloads`. docs/cli.md describes the method.
"""

from kitchen.testing.benchmark.case import Case
from kitchen.testing.benchmark.catalog import rows, select
from kitchen.testing.benchmark.memory import MemoryWorkload
from kitchen.testing.benchmark.peers import COMPILE, EAGER, Peer, UnavailableError
from kitchen.testing.benchmark.results import Figure, Report, Result
from kitchen.testing.benchmark.runner import quick, run
from kitchen.testing.benchmark.settings import QUICK, Settings
from kitchen.testing.benchmark.targets import Limit, Target, at_most, faster
from kitchen.testing.benchmark.tensors import Shape, Tensors
from kitchen.testing.benchmark.workload import Workload, overhead

__all__ = [
    "COMPILE",
    "EAGER",
    "QUICK",
    "Case",
    "Figure",
    "Limit",
    "MemoryWorkload",
    "Peer",
    "Report",
    "Result",
    "Settings",
    "Shape",
    "Target",
    "Tensors",
    "UnavailableError",
    "Workload",
    "at_most",
    "faster",
    "overhead",
    "quick",
    "rows",
    "run",
    "select",
]
