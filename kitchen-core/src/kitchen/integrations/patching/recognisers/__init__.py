"""One recogniser for each kind of module.

Each is asked about every module. If several confirm one, each builds on the one before it.
"""

from kitchen.integrations.patching.recogniser import Recogniser
from kitchen.integrations.patching.recognisers import (
    activation,
    attention,
    embedding,
    experts,
    hub_kernels,
    inline,
    int8_linear,
    linear,
    loss,
    masks,
    mlp,
    modulation,
    norm,
    processor,
    projection,
    rope,
    tables,
)

RECOGNISERS: tuple[Recogniser, ...] = (
    inline.recognise,
    modulation.recognise,
    processor.recognise,
    linear.recognise,
    int8_linear.recognise,
    embedding.recognise,
    norm.recognise,
    activation.recognise,
    projection.recognise,
    mlp.recognise,
    experts.recognise,
    tables.recognise,
    rope.recognise,
    attention.recognise,
    masks.recognise,
    masks.recognise_generation,
    loss.recognise,
    hub_kernels.recognise,
)
