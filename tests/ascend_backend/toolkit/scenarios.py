"""What test_launching.py runs in a process that has the stand-in toolkit."""

import concurrent.futures
import ctypes
import gc
import sys
import weakref

import pytest
import torch

import kitchen
import kitchen_ascend
from kitchen_ascend.runtime import arenas

IDS, TABLE = torch.tensor([2, 0]), torch.arange(24.0).view(3, 8)


def look_up(ids=IDS):
    with kitchen.deterministic(), kitchen.trace() as trace:
        found = kitchen.embedding(ids.to("npu"), TABLE.to("npu"))
    assert trace[0].kernel == "ascend.c"
    assert torch.equal(found.cpu(), TABLE[ids])


def multiply(rows=3):
    x = torch.randint(-9, 9, (rows, 40)).float()
    with kitchen.deterministic():
        assert torch.equal(kitchen.linear(x.to("npu"), x.to("npu")).cpu(), x @ x.T)


def parts_arena():
    return arenas.pool_of((0, torch.npu.current_stream().npu_stream))._arenas.get("parts")


def streams_errors_and_scratch():
    runtime = ctypes.CDLL("libascendcl.so")
    last_stream = ctypes.c_void_p.in_dll(runtime, "mock_last_stream")
    multiply()
    first = weakref.ref(parts_arena())
    assert last_stream.value == torch.npu.default_stream().npu_stream
    with torch.npu.stream(other := torch.npu.Stream()):
        multiply()
        assert last_stream.value == other.npu_stream and parts_arena() is not first()
    multiply(2)
    assert parts_arena() is first()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
        multiply(50)
    assert parts_arena() is first()
    kitchen_ascend.clear_caches()
    gc.collect()
    assert first() is None
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(multiply, range(1, 60)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch_npu.get_npu_format", lambda tensor: 29 if tensor.ndim == 2 else 2)
        with pytest.raises(ValueError, match=r"`weight` is stored as 29, but .* format ND"):
            look_up()

    runtime.mock_leave_error()
    look_up()
    with pytest.raises(RuntimeError, match=r"launching embedding failed .*507035.*device assert"):
        look_up(torch.tensor([3]))


def compiler_error():
    with pytest.raises(RuntimeError, match=r"(?s)bisheng failed with the code 1.*error: planted"):
        look_up()


def first_use():
    look_up()
    verdict = kitchen.explain(kitchen.embedding, IDS.to("npu"), TABLE.to("npu"))
    assert "passed its first-use check" in str(verdict), verdict


if __name__ == "__main__":
    globals()[sys.argv[1]]()
