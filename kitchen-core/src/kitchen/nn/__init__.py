"""Modules that run on Kitchen's ops."""

from kitchen.nn.embedding import Embedding
from kitchen.nn.linear import Linear
from kitchen.nn.norm import LayerNorm, RMSNorm

__all__ = ["Embedding", "LayerNorm", "Linear", "RMSNorm"]
