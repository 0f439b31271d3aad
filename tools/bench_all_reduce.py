"""Time `kitchen.distributed.all_reduce` beside gloo's own, on processes of this machine.

Usage: python bench_all_reduce.py [RANKS ...]

The two take turns. A time is the median over the rounds of the slowest rank's.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import distributed as dist

from kitchen import distributed

ROUNDS = 41
ROWS = ((16 << 20, torch.float32), (16 << 20, torch.bfloat16), (16 << 10, torch.float32))


def _measure(rank: int, size: int, folder: str) -> None:
    torch.set_num_threads(1)
    store = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    for count, dtype in ROWS:
        source = torch.randn(count // dtype.itemsize).to(dtype)
        x, seconds = source.clone(), torch.zeros(ROUNDS, 2)
        for round_ in range(ROUNDS):
            for column, function in enumerate((distributed.all_reduce, dist.all_reduce)):
                x.copy_(source)
                dist.barrier()
                start = time.perf_counter()
                function(x)
                seconds[round_, column] = time.perf_counter() - start
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        ours, gloo = (1000 * seconds.median(0).values).tolist()
        if rank == 0:
            what = f"{count >> 10} KiB of {str(dtype).removeprefix('torch.')}"
            print(f"| {size} | {what} | {ours:.2f} ms | {gloo:.2f} ms | {ours / gloo:.2f}x |")
    dist.destroy_process_group()


if __name__ == "__main__":
    print("| Ranks | Tensor | Kitchen | gloo | Ratio |\n|--:|---|--:|--:|--:|", flush=True)
    for ranks in map(int, sys.argv[1:] or ("2", "4")):
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(_measure, (ranks, scratch), ranks)
