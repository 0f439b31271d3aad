"""The conformance kit: it holds any backend to the specs of the ops. See docs/testing.md."""

from kitchen.testing.accuracy import Accuracy, Arguments, Terms, rounded
from kitchen.testing.first_use import FirstUse, check_first_use
from kitchen.testing.report import Outcome, Report
from kitchen.testing.runner import check, record_digests
from kitchen.testing.sample import Channels, Equivalent, Input, Invalid, Packed, Sample, Tokens
from kitchen.testing.suite import Samples, samples_of

__all__ = [
    "Accuracy",
    "Arguments",
    "Channels",
    "Equivalent",
    "FirstUse",
    "Input",
    "Invalid",
    "Outcome",
    "Packed",
    "Report",
    "Sample",
    "Samples",
    "Terms",
    "Tokens",
    "check",
    "check_first_use",
    "record_digests",
    "rounded",
    "samples_of",
]
