"""Says whether a model's rollout and training agree bit for bit, and where they first part.

procedure.py    `verify`: the order of the work
settings.py     checks the options
records.py      reads text and JSON as people save them, for prompts.py and rollouts.py
prompts.py      the prompts, as tokens
rollouts.py     what another engine recorded
sampling.py     lets the model answer the prompts
tokens.py       numbers the tokens of all sequences
layouts.py      arranges them in calls: padded, packed, in chunks
subject.py      the copy of the model that runs
running.py      runs a layout, and keeps what a comparison needs
passes.py       shares out the parameters among its backward passes
recorder.py     notes what each module took and gave for each token
digests.py      stands in for tensors that are too large to keep
judge.py        the unpatched model in fp32
ranks.py        starts tensor-parallel ranks, whose side is in launcher.py and sharding.py
comparison.py   turns a run into a cell
drift.py        finds the first module that differs
elsewhere.py    compares with another machine's report
report.py       the result and its stored form, with provenance.py; page.py shows it as HTML
"""

from kitchen.integrations.verification.procedure import verify
from kitchen.integrations.verification.report import Cell, Report

__all__ = ["Cell", "Report", "verify"]
