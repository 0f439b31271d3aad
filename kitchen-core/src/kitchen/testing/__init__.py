"""The conformance kit: it holds any backend to the specs of the ops. See docs/testing.md."""

from kitchen.testing.accuracy import Accuracy, Arguments, rounded
from kitchen.testing.sample import Channels, Input, Invalid, Packed, Sample, Tokens
from kitchen.testing.suite import Samples, samples_of

__all__ = [
    "Accuracy",
    "Arguments",
    "Channels",
    "Input",
    "Invalid",
    "Packed",
    "Sample",
    "Samples",
    "Tokens",
    "rounded",
    "samples_of",
]
