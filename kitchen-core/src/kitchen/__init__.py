"""Kitchen: PyTorch operators with one definition, the fastest kernel and the same bits."""

from pkgutil import resolve_name as _resolve_name
from typing import TYPE_CHECKING

from kitchen import nn, quant
from kitchen._version import __version__
from kitchen.dispatch import library as _library
from kitchen.dispatch import registry as _registry
from kitchen.dispatch.explain import explain
from kitchen.dispatch.modes import deterministic, use
from kitchen.dispatch.registry import backends
from kitchen.dispatch.selection import NoKernelError
from kitchen.dispatch.tracing import trace
from kitchen.ops import binned as _binned  # noqa: F401 (ops with no public function)
from kitchen.ops import vocabulary as _vocabulary  # noqa: F401
from kitchen.ops.activation import add, geglu, gelu, silu, swiglu
from kitchen.ops.attention import (
    attention,
    attention_varlen,
    decode_attention,
    int8_attention,
    paged_attention,
    prefix_shared_attention,
)
from kitchen.ops.cache import store_kv_
from kitchen.ops.norm import adaln, add_layer_norm, add_rms_norm, layer_norm, rms_adaln, rms_norm
from kitchen.ops.positions import rotary_tables, varlen_positions
from kitchen.ops.product import det_gemm, gemm, linear
from kitchen.ops.rope_functions import (
    apply_rope,
    apply_rope1,
    apply_rope1_,
    apply_rope_,
    apply_rope_split_half,
    apply_rope_split_half1,
    apply_rope_split_half1_,
    apply_rope_split_half_,
    rms_rope,
    rms_rope1,
    rms_rope1_,
    rms_rope_,
    rms_rope_split_half,
    rms_rope_split_half1,
    rms_rope_split_half1_,
    rms_rope_split_half_,
    rotary,
    rotary_,
)
from kitchen.ops.softmax import causal_softmax
from kitchen.ops.tokens import embedding, linear_logp, logp

_registry.builtin.update(torch="kitchen.builtin.fused", reference="kitchen.builtin.reference")
_library.subclass_callers["DTensor"] = "kitchen.distributed.dtensors:call"

if TYPE_CHECKING:
    from kitchen import distributed
    from kitchen.gradients import invariant_gradients
    from kitchen.integrations.patching import patch, unpatch
    from kitchen.integrations.verification import verify
    from kitchen.tuning.procedure import tune
    from kitchen.tuning.traces import save_trace
else:
    # Loaded on first use, so that `import kitchen` does not pay for them.
    _LATER = {
        "distributed": "kitchen.distributed",
        "invariant_gradients": "kitchen.gradients:invariant_gradients",
        "patch": "kitchen.integrations.patching:patch",
        "save_trace": "kitchen.tuning.traces:save_trace",
        "tune": "kitchen.tuning.procedure:tune",
        "unpatch": "kitchen.integrations.patching:unpatch",
        "verify": "kitchen.integrations.verification:verify",
    }

    def __getattr__(name):
        if name in _LATER:
            return _resolve_name(_LATER[name])
        raise AttributeError(f"module 'kitchen' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "NoKernelError",
    "__version__",
    "adaln",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "apply_rope",
    "apply_rope1",
    "apply_rope1_",
    "apply_rope_",
    "apply_rope_split_half",
    "apply_rope_split_half1",
    "apply_rope_split_half1_",
    "apply_rope_split_half_",
    "attention",
    "attention_varlen",
    "backends",
    "causal_softmax",
    "decode_attention",
    "det_gemm",
    "deterministic",
    "distributed",
    "embedding",
    "explain",
    "geglu",
    "gelu",
    "gemm",
    "int8_attention",
    "invariant_gradients",
    "layer_norm",
    "linear",
    "linear_logp",
    "logp",
    "nn",
    "paged_attention",
    "patch",
    "prefix_shared_attention",
    "quant",
    "rms_adaln",
    "rms_norm",
    "rms_rope",
    "rms_rope1",
    "rms_rope1_",
    "rms_rope_",
    "rms_rope_split_half",
    "rms_rope_split_half1",
    "rms_rope_split_half1_",
    "rms_rope_split_half_",
    "rotary",
    "rotary_",
    "rotary_tables",
    "save_trace",
    "silu",
    "store_kv_",
    "swiglu",
    "trace",
    "tune",
    "unpatch",
    "use",
    "varlen_positions",
    "verify",
]
