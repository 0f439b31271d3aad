"""A pool of real processes in one gloo world, kept from test to test."""

import datetime
import multiprocessing
import os
import pickle
import pkgutil
import tempfile
import traceback
from pathlib import Path

import torch
from torch import distributed as dist

_PATIENCE = 240
# The server imports these once for all ranks, and passes over any that is not installed.
_PRELOADED = [
    "kitchen.distributed",
    "pytest",
    "torch.distributed.fsdp",
    "transformers.models.qwen3.modeling_qwen3",
]


def _serve(rank, size, folder, timeout, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=timeout)
    store = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=timeout)
    groups = {n: dist.new_group(list(range(n)), timeout=timeout) for n in range(1, size + 1)}
    while True:
        message = pipe.recv_bytes()
        try:
            count, name, args = pickle.loads(message)
            answer = pickle.dumps((None, pkgutil.resolve_name(name)(groups[count], *args)))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)


class Ranks:
    """`run(size, function, *args)` returns `function(group, *args)` of each of `size` ranks."""

    def __init__(self, size=8, timeout=90):
        self.size, self.timeout, self.workers = size, timeout, []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self.folder.name, self.timeout, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def run(self, size, function, *args, may_die=False):
        if not self.workers:
            self.start()
        results = []
        try:
            # pytest's name for a test's module is none that a rank can import.
            name = f"{function.__module__.removeprefix('tests.')}:{function.__name__}"
            for _, pipe in self.workers[:size]:
                pipe.send_bytes(pickle.dumps((size, name, args)))
            for rank, (_, pipe) in enumerate(self.workers[:size]):
                assert pipe.poll(_PATIENCE), f"rank {rank} did not answer"
                try:
                    error, result = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    error, result = None if may_die else "it died", None
                assert error is None, f"rank {rank}:\n{error}"
                results.append(result)
        except BaseException:
            self.close()
            raise
        return results

    def close(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        if self.workers:
            self.folder.cleanup()
        self.workers = []
