"""On a CPU with matrix instructions, PyTorch serves the products that it wins, by default only."""

import dataclasses

import pytest
import torch

import kitchen
import kitchen.backend
from kitchen_cpu import plugin


@pytest.fixture
def with_capabilities(monkeypatch):
    def register(**capabilities):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        # No child process could import this plugin for a first-use check.
        table = [dataclasses.replace(k, untested=False) for k in plugin.kitchen_backend().kernels()]
        monkeypatch.undo()

        class Plugin:
            KITCHEN_API = 1

            @kitchen.backend.hookimpl
            def kitchen_backend(self):
                return kitchen.backend.Backend(
                    "ranked", devices=("cpu",), priority=100, kernels=table.copy
                )

            @kitchen.backend.hookimpl
            def kitchen_select(self, candidates):
                return next(c for c in candidates if c.backend != "cpu")

        kitchen.backend.register(Plugin(), "ranked")

    yield register
    kitchen.backend.unregister("ranked")


def served(rows, dtype, **options):
    x, q = torch.ones(rows, 8, dtype=dtype), torch.ones(1, 2, rows, 8, dtype=dtype)
    with kitchen.trace() as calls:
        kitchen.linear(x, x, **options)
        kitchen.gemm(x, x.T, **options)
        kitchen.attention(q, q, q, **options)
    return {call.backend for call in calls}


@pytest.mark.parametrize("instructions", ["amx_bf16", "bf16"])
def test_torch_serves_only_many_rows_in_their_dtype(with_capabilities, instructions):
    with_capabilities(**{instructions: True})
    assert served(64, torch.bfloat16) == {"torch"}
    assert served(4, torch.bfloat16) == {"ranked"}
    assert served(64, torch.float16) == served(64, torch.float32) == {"ranked"}
    assert served(64, torch.bfloat16, out_dtype=torch.float32) == {"ranked"}
    with kitchen.deterministic():
        assert served(64, torch.bfloat16) == served(4, torch.bfloat16) == {"ranked"}


def test_attention_stays_ours_with_only_avx512_bf16(with_capabilities):
    with_capabilities(avx512_bf16=True)
    x = torch.ones(1, 2, 64, 8, dtype=torch.bfloat16)
    assert kitchen.explain(kitchen.linear, x, x[0, 0]).backend == "torch"
    assert kitchen.explain(kitchen.attention, x, x, x).backend == "ranked"


def test_without_them_our_kernels_serve_all(with_capabilities):
    with_capabilities(avx2=True, amx_bf16=False)
    assert served(64, torch.bfloat16) == {"ranked"}
