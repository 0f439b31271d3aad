"""Tile kernels in Triton: products, log-probabilities and attention. See docs/uc-triton.md."""
