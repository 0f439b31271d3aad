"""The benchmark's rows for one block of a diffusion transformer: patched, against stock diffusers.

A block has the width of the released model and random parameters, so nothing is downloaded.
"""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kitchen.integrations.model_rows import INT8, PatchedRow
from kitchen.testing.benchmark import targets
from kitchen.testing.benchmark.matrix_units import MATRIX
from kitchen.testing.benchmark.peers import FP32, UnavailableError
from kitchen.testing.benchmark.quantized import BF16_PRODUCT as BF16
from kitchen.testing.benchmark.results import Result
from kitchen.testing.benchmark.settings import Settings
from kitchen.testing.benchmark.tensors import Tensors

_HEAD = 128
_WAN_TEXT_TOKENS = 512  # Its prompts are padded to this length.
_Z_IMAGE_TIME_WIDTH = 256


def _angles(make: Tensors, *shape: int) -> Tensor:
    return make.normal(*shape, _HEAD // 2, dtype=torch.float32)


def _wan(heads: int) -> Any:
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    width = heads * _HEAD
    return WanTransformerBlock(width, width * 27 // 10, heads, cross_attn_norm=True)


def _wan_inputs(make: Tensors, tokens: int, width: int) -> tuple[Any, ...]:
    angles = _angles(make, 1, tokens, 1).repeat_interleave(2, -1)
    video, text = make.normal(1, tokens, width), make.normal(1, _WAN_TEXT_TOKENS, width)
    return video, text, 0.3 * make.normal(1, 6, width), (angles.cos(), angles.sin())


def _z_image(heads: int) -> Any:
    from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock

    return ZImageTransformerBlock(0, heads * _HEAD, heads, heads, norm_eps=1e-5, qk_norm=True)


def _z_image_inputs(make: Tensors, tokens: int, width: int) -> tuple[Any, ...]:
    table = torch.polar(torch.ones((), device=make.device), _angles(make, 1, tokens))
    return make.normal(1, tokens, width), None, table, make.normal(1, _Z_IMAGE_TIME_WIDTH)


class Block(NamedTuple):
    """`build` takes the number of heads, and `inputs` the numbers of tokens and of channels."""

    model: str
    heads: int
    build: Callable[[int], Any]
    inputs: Callable[[Tensors, int, int], tuple[Any, ...]]


def _random_block(block: Block, make: Tensors) -> nn.Module:
    if importlib.util.find_spec("diffusers") is None:
        raise UnavailableError("diffusers is not installed")
    with torch.device("meta"):
        module = block.build(block.heads)

    def values(name: str, shape: torch.Size) -> Tensor:
        if len(shape) == 2:
            return make.matrix(*shape)
        return make.weight(*shape) if name.endswith("weight") else 0.02 * make.normal(*shape)

    state = {name: values(name, empty.shape) for name, empty in module.state_dict().items()}
    module.load_state_dict(state, assign=True)
    return module.eval()


@dataclass(frozen=True)
class BlockRow(PatchedRow):
    """The forward pass of one block, for one sample."""

    block: Block

    @property
    def name(self) -> str:
        return f"{self.block.model} {self.label}"

    def describe(self, dtype: torch.dtype) -> str:
        return f"one block of {self.block.heads} heads of {_HEAD} on {self.tokens} tokens"

    def measure(self, dtype: torch.dtype, settings: Settings, result: Result) -> None:
        def work(module: nn.Module, wanted: torch.dtype) -> Callable[[], Tensor]:
            make = Tensors(wanted, settings.device)
            inputs = self.block.inputs(make, self.tokens, self.block.heads * _HEAD)
            return torch.inference_mode()(lambda: module(*inputs))

        loaded = _random_block(self.block, Tensors(dtype, settings.device))
        self.race(loaded, work, dtype, settings, result)


_BLOCK = targets.Target(
    "A block of a diffusion model", (targets.faster(1, "fp32"),), cpu_only=True, after=targets.MODEL
)
_WAN = Block("Wan", 40, _wan, _wan_inputs)
_Z_IMAGE = Block("Z-Image", 30, _z_image, _z_image_inputs)

# Without matrix instructions stock is fastest in fp32, and in bf16 would take many times as long.
ROWS = [
    row
    for block, tokens in ((_WAN, 512), (_Z_IMAGE, 1024))
    for row in (
        BlockRow("block", tokens, _BLOCK, (FP32, MATRIX), block, long=True),
        BlockRow("block int8", tokens, INT8, (BF16, FP32), block, long=True, quantize="int8"),
    )
]
