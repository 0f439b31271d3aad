"""One recogniser for each kind of module.

Each is asked about every module. If several confirm one, each builds on the one before it.
"""

from kitchen.integrations.patching.recogniser import Recogniser
from kitchen.integrations.patching.recognisers import activation, mlp, norm, rope

RECOGNISERS: tuple[Recogniser, ...] = (
    norm.recognise,
    activation.recognise,
    mlp.recognise,
    rope.recognise,
)
