"""Runs an existing model on Kitchen's ops, with no code for any particular model.

model.py         walks a model, asks the recognisers, and installs what they confirm
recognisers/     one file for each kind of module, behind the interface in recogniser.py
coverage/        finds the arithmetic that deterministic mode would not cover
rewriting/       fuses what diffusion transformers write inline
quantizing/      turns linear layers into `Int8Linear`
probe.py         runs the stock code and a replacement on random inputs, and compares them
stand_in.py      the copy of a module that a probe runs, with random parameters
verdicts.py      lets like modules share one probe
forward.py       gives one instance another `forward`, and takes it away again
mode.py          tells a patched module whether a guarantee is wanted, and whether a kernel exists
tensors.py       says which tensors it may hand to an op
autocast.py      acts out an accelerator's autocast on the CPU
visibility.py    turns transformers' masks into options of `kitchen.attention`
substitution.py  catches the PyTorch functions that a `forward` calls, in deterministic mode
composed.py      what it runs instead, where Kitchen has no op
overlay.py       copies a function so that some of its global names mean something else
report.py        what `patch` returns
"""

from kitchen.integrations.patching.model import patch, unpatch
from kitchen.integrations.patching.report import Entry, Report

__all__ = ["Entry", "Report", "patch", "unpatch"]
