"""The conformance kit: it holds any backend to the specs of the ops. See docs/testing.md."""

from kitchen.testing.accuracy import Accuracy, Arguments, rounded
from kitchen.testing.report import Outcome, Report
from kitchen.testing.runner import check, record_digests
from kitchen.testing.sample import Channels, Input, Invalid, Packed, Sample, Tokens
from kitchen.testing.suite import Samples, samples_of

__all__ = [
    "Accuracy",
    "Arguments",
    "Channels",
    "Input",
    "Invalid",
    "Outcome",
    "Packed",
    "Report",
    "Sample",
    "Samples",
    "Tokens",
    "check",
    "record_digests",
    "rounded",
    "samples_of",
]
