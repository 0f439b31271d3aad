"""Faults to plant after a module. Ranks can import them from here."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Fault(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.change(x)


def plant(model, layer, change):
    """Put a fault after a layer's MLP, and return its name."""
    block = model.model.layers[layer]
    block.mlp = nn.Sequential(block.mlp, Fault(change))
    return f"model.layers.{layer}.mlp.1"


def by_batch_size(x):
    return x * (1 + (len(x) - 1) / 16)


def by_batch_mean(x):
    return x - x.mean(0, keepdim=True) / 2


def in_one_token_calls(x):
    return x * 1.25 if x.shape[1] == 1 else x


def by_thread_count(x):
    return x * (1 + torch.get_num_threads() / 16)


def in_the_gradient_of_a_batch(x):
    if x.requires_grad and len(x) > 1:
        x = x.clone()
        x.register_hook(lambda gradient: gradient * 1.25)
    return x


def by_degree(x):
    return x * 1.25 if dist.is_initialized() and dist.get_world_size() == 2 else x


def kills_the_second_of_two_ranks(x):
    if dist.is_initialized() and dist.get_world_size() == 2 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return x


def hangs_in_ranks(folder, x):
    if dist.is_initialized():
        Path(folder, f"pid-{os.getpid()}-{os.getppid()}").touch()
        time.sleep(600)
    return x
