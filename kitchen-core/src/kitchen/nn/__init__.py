"""Modules that run on Kitchen's ops."""

from kitchen.nn.norm import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
