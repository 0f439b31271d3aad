"""What a long-running program does to a library: it forks, spawns, and never repeats a shape."""

import functools
import gc
import multiprocessing
import os
import pickle
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import kitchen
from kitchen.backend import ops
from kitchen.dispatch import plan, registry

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def load(rows, transform, method, workers=2):
    """Return what a DataLoader's workers make of the rows."""
    options = {"multiprocessing_context": method, "timeout": 120}
    loaded = iter(DataLoader(rows, None, num_workers=workers, collate_fn=transform, **options))
    try:
        return list(loaded)
    finally:
        loaded._shutdown_workers()  # After an error, a garbage collection in a later test would.


@needs_fork
def test_forked_workers_give_the_bits_of_a_parent_whose_threads_have_run():
    rows = list(torch.randn(4, 64, 4096))  # Large enough for several threads.
    expected = [kitchen.rms_norm(row) for row in rows]
    assert all(map(torch.equal, load(rows, kitchen.rms_norm, "fork"), expected))


@needs_fork
def test_a_worker_that_is_forked_while_another_thread_loads_a_backend_does_not_hang(add_backend):
    probing = threading.Event()

    def probe():
        probing.set()
        time.sleep(0.5)

    def served(x):
        with kitchen.trace() as calls:
            kitchen.silu(x)
        return calls[0].backend

    add_backend("slow_to_load", ops.silu, priority=900, probe=probe)
    thread = threading.Thread(target=kitchen.backends)
    thread.start()
    probing.wait()
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(served(torch.ones(3)) != "slow_to_load"))
    child.start()
    child.join(30)
    child.kill()
    thread.join()
    assert child.exitcode == 0


@needs_fork
def test_an_error_in_a_worker_keeps_its_type_and_its_words():
    with pytest.raises(ValueError, match="`weight`"):
        load([torch.ones(8)], functools.partial(kitchen.rms_norm, weight=torch.ones(3)), "fork")
    with kitchen.use("torch"), pytest.raises(kitchen.NoKernelError, match="rms_norm"):
        load([torch.ones(8)], kitchen.rms_norm, "fork")


def test_a_spawned_worker_runs_a_module_that_has_been_used():
    module = torch.nn.Sequential(kitchen.nn.Linear(64, 32), kitchen.nn.RMSNorm(32))
    module.requires_grad_(False)
    rows = list(torch.randn(2, 5, 64))
    expected = [module(row) for row in rows]
    # Without kitchen-cpu the product is PyTorch's, whose bits depend on the threads.
    torch.testing.assert_close(load(rows, module, "spawn", workers=1), expected)


def test_every_public_function_can_be_sent_to_another_process():
    functions = [function for op in ops for function in op.functions.values()]
    assert kitchen.rms_norm in functions
    for function in functions:
        assert pickle.loads(pickle.dumps(function)) is function


def test_what_a_worker_found_out_can_be_sent_back(x):
    with kitchen.trace() as calls:
        kitchen.rms_norm(x)
    for found in (list(calls), kitchen.explain(kitchen.rms_norm, x), kitchen.backends()):
        assert pickle.loads(pickle.dumps(found)) == found


def new_shapes(start, stop):
    """Make one call for each number, with a shape that no other has. A third have gradients."""
    memory = torch.ones(1 << 16)
    for number in range(start, stop):
        rows, rest = divmod(number, 4096)
        x = memory.as_strided((2, 1 + rest % 64, 2 + 2 * (rest // 64)), (rows, 128, 1))
        if number % 3 == 0:
            kitchen.rms_norm(x.requires_grad_()).backward(x)
        elif number % 3 == 1:
            kitchen.swiglu(x, x)
        else:
            kitchen.linear(x, x[0])


def test_ever_new_shapes_hold_no_more_objects():
    def held():
        """Count the objects, apart from those of the plans, which are counted by themselves."""
        assert max(len(op.plans) for op in ops) <= plan.MAX_PLANS
        registry.forget_choices()
        gc.collect()
        return sys.getallocatedblocks()

    new_shapes(0, 600)
    before = held()
    new_shapes(600, 3600)
    assert held() - before < 500  # A leak in one of the ops would be at least 1000.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the size of the process in /proc")
def test_a_million_new_shapes_take_no_more_memory():
    def resident():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    new_shapes(0, 50_000)
    before = resident()
    new_shapes(50_000, 1_050_000)
    assert resident() - before < 8 << 20  # The least that malloc gives is 32 bytes a call.
