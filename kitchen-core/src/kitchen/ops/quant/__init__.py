"""Quantization: the stored formats, and products on them. `kitchen.quant` has the functions.

A quantizer computes in fp32 whatever its input, fp64 included, so that its codes have one
definition. None of these ops has a backward pass.
"""
