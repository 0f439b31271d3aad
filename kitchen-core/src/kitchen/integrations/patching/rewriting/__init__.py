"""Fuses arithmetic that is written inline, as in diffusion transformers, where no child holds it.

A function's own source is compiled again with a few expressions changed. All its other lines, and
so all its branches, stay the stock ones.

source.py       finds a function's syntax tree, and compiles a changed one
syntax.py       says what an expression is
fusion.py       changes the tree, so that a norm waits for the step that follows it
deferred.py     such a waiting norm, at run time
modulation.py   the step that makes it `adaln` or `rms_adaln`
rotation.py     the step that makes it `rms_rope`, and the probe of a model's RoPE function
reach.py        what such a function depends on, besides its arguments
attention.py    sends PyTorch's attention to Kitchen's
"""
