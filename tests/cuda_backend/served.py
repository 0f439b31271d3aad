"""The names of the ops that the backend must serve: all but the quantized products."""

from kitchen.backend import ops

PRODUCTS = {
    "quant_gemm",
    "int8_linear",
    "scaled_mm_nvfp4",
    "scaled_mm_mxfp8",
    "convrot_w4a4_linear",
}
SERVED = {op.name for op in ops if op.reference.__module__.startswith("kitchen.")} - PRODUCTS
