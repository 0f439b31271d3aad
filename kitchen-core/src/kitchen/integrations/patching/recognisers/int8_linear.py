"""`Int8Linear`, which calls Kitchen by itself. It needs only a bound mode, and fp32 logits."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from kitchen.integrations.patching.mode import is_deterministic
from kitchen.integrations.patching.recogniser import Function, Replacement, Site
from kitchen.integrations.patching.recognisers.linear import is_head
from kitchen.nn.int8_linear import Int8Linear, project


@dataclass(frozen=True)
class Int8(Replacement):
    group: int | None
    head: bool

    @property
    def description(self) -> str:
        rotation = f", ConvRot in groups of {self.group}" if self.group else ""
        return "int8_linear" + rotation + ", for the logits" * self.head

    @property
    def is_stock(self) -> bool:
        return not self.head

    def build(self, stock: Function) -> Function:
        def forward(module: Int8Linear, x: Tensor) -> Tensor:
            return project(module, x, torch.float32 if is_deterministic() else module.out_dtype)

        return forward if self.head else stock


def recognise(site: Site) -> Int8 | None:
    module = site.module
    if not isinstance(module, Int8Linear) or type(module).forward is not Int8Linear.forward:
        return None
    return Int8(module.convrot_groupsize, is_head(site))
