"""Modules that run on Kitchen's ops."""

from kitchen.nn.embedding import Embedding
from kitchen.nn.int8_linear import Int8Linear
from kitchen.nn.linear import Linear
from kitchen.nn.norm import LayerNorm, RMSNorm

__all__ = ["Embedding", "Int8Linear", "LayerNorm", "Linear", "RMSNorm"]
