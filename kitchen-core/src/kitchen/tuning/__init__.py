"""Measures which kernels are fastest on this machine, and makes later calls choose them.

A process that has a tuning file imports only the first group:

    plugin.py       the `kitchen_select` hook
    winners.py      the tuning file: reading, merging, removing
    identity.py     the machine and the software for which results hold
    nearness.py     which calls count as alike
    calls.py        a call as JSON
    files.py        versioned JSON, written whole or not at all

The rest is `kitchen.tune`:

    procedure.py    the order of the work
    traces.py       saved traces
    model.py        the calls of a language model
    entrants.py     which calls are measured, and with which kernels
    inputs.py       tensors for a call, with the valid data of values.py
    race.py         times the kernels, and holds them to the default's result by agreement.py
    report.py       what was found
    contents.py     what `kitchen tune --show` lists
"""
