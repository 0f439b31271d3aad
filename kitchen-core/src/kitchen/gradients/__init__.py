"""Gradients of parameters whose bits do not depend on how the samples are batched."""

from kitchen.gradients.block import invariant_gradients

__all__ = ["invariant_gradients"]
