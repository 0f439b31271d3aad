"""Finds the arithmetic that deterministic mode does not cover, by watching a model run.

exact.py        the PyTorch operators that give the same bits everywhere
watch.py        notes all other operators, with the module that ran them
rehearsal.py    watches a copy of a model that has no weights, before the model is changed
entrance.py     watches the first real call of each kind
"""
