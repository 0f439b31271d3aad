"""Quantized formats and their products, stored byte for byte as comfy-kitchen stores them."""

from kitchen.ops.quant.convrot import dequantize_convrot_w4a4_weight, quantize_convrot_w4a4_weight
from kitchen.ops.quant.fp8 import (
    dequantize_per_tensor_fp8,
    quantize_per_tensor_fp8,
    stochastic_rounding_fp8,
)
from kitchen.ops.quant.int8 import (
    dequantize_int8_simple,
    dynamic_quant,
    quantize_int8_rowwise,
    quantize_int8_tensorwise,
)
from kitchen.ops.quant.int8_product import convrot_w4a4_linear, int8_linear, quant_gemm
from kitchen.ops.quant.mxfp8 import dequantize_mxfp8, quantize_mxfp8, scaled_mm_mxfp8
from kitchen.ops.quant.nvfp4 import dequantize_nvfp4, quantize_nvfp4, scaled_mm_nvfp4

__all__ = [
    "convrot_w4a4_linear",
    "dequantize_convrot_w4a4_weight",
    "dequantize_int8_simple",
    "dequantize_mxfp8",
    "dequantize_nvfp4",
    "dequantize_per_tensor_fp8",
    "dynamic_quant",
    "int8_linear",
    "quant_gemm",
    "quantize_convrot_w4a4_weight",
    "quantize_int8_rowwise",
    "quantize_int8_tensorwise",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "quantize_per_tensor_fp8",
    "scaled_mm_mxfp8",
    "scaled_mm_nvfp4",
    "stochastic_rounding_fp8",
]
