"""Fixtures that give a test its own tuning file, its own backends, and a clock that they move."""

import itertools
import json

import pytest
import torch

import kitchen
from kitchen.backend import Backend, Kernel, hookimpl, ops, register, unregister
from kitchen.cli import main
from kitchen.dispatch import registry
from kitchen.tuning import race

# What the clock reads for a kernel that no test has added.
OTHERS = 0.01


def _restart():
    with registry.retuning():
        pass


@pytest.fixture
def restart():
    """`restart()` makes this process meet the file as a new one would."""
    return _restart


@pytest.fixture(autouse=True)
def file(tmp_path):
    """The tuning file, where it lies by default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KITCHEN_CACHE_DIR", str(tmp_path / "cache"))
        patch.delenv("KITCHEN_TUNING", raising=False)
        _restart()
        yield tmp_path / "cache" / "tuning.json"
        patch.setenv("KITCHEN_TUNING", "off")
        _restart()


class Contest:
    """Adds backends for an op. Each says what its calls take, so no test waits or is unlucky."""

    def __init__(self):
        self.names = []
        self.taken = OTHERS

    def clock(self, device):
        def stopwatch(run, count):
            self.taken = OTHERS
            run()
            return self.taken * count

        return stopwatch

    def add(self, name, seconds, *, op=ops.silu, function=None, fingerprint="", **options):
        """Each ranks below those before it. `seconds` may be a function of the arguments."""

        def prepare(call):
            def launch(*tensors):
                count = op.signature.tensor_count
                self.taken = seconds(*tensors[:count]) if callable(seconds) else seconds
                results = (function or op.reference)(*tensors[:count], *call.scalars)
                results = results if isinstance(results, tuple) else (results,)
                for output, result in zip(tensors[count:], results, strict=False):
                    if output is not None:
                        output.copy_(result)

            return launch

        devices = options.pop("devices", ("cpu",))
        kernel = Kernel(op, prepare=options.pop("prepare", prepare), **options)
        backend = Backend(
            name,
            devices=devices,
            priority=900 - len(self.names),
            kernels=lambda: [kernel],
            fingerprint=lambda device: fingerprint() if callable(fingerprint) else fingerprint,
        )
        self.add_plugin(name, kitchen_backend=lambda: backend)

    def add_plugin(self, name, **hooks):
        members = {hook: staticmethod(hookimpl(function)) for hook, function in hooks.items()}
        register(type(name, (), {"KITCHEN_API": 1, **members}), name)
        self.names.append(name)

    @staticmethod
    def in_turn(*seconds):
        times = itertools.cycle(seconds)
        return lambda *tensors: next(times)


@pytest.fixture
def contest(monkeypatch):
    running = Contest()
    monkeypatch.setattr(race, "wall_clock", running.clock)
    yield running
    for name in running.names:
        unregister(name)


@pytest.fixture
def silu_calls():
    """`silu_calls((4, 8), ...)` is a trace of `silu` on these shapes."""

    def record(*shapes):
        with kitchen.trace() as calls:
            for shape in shapes:
                kitchen.silu(torch.ones(shape))
        return calls

    return record


@pytest.fixture
def served(silu_calls):
    """`served(32, 16)` names the kernel that runs `silu` on this shape."""
    return lambda *shape: silu_calls(shape)[0].kernel


@pytest.fixture
def tuned(contest, silu_calls):
    """`usual` is the default for `silu`, and `quick` has beaten it at [32, 16]."""
    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3)
    return kitchen.tune(silu_calls((32, 16)))


@pytest.fixture
def edit(file, restart):
    """`edit(function)` changes the JSON of the tuning file, and starts afresh."""

    def change(function):
        data = json.loads(file.read_text())
        function(data)
        file.write_text(json.dumps(data))
        restart()

    return change


@pytest.fixture
def command(capsys):
    """`command("tune", ...)` gives the exit code, stdout with single spaces, and stderr."""

    def run(*argv):
        code = main([str(word) for word in argv])
        out, err = capsys.readouterr()
        return code, "\n".join(" ".join(line.split()) for line in out.splitlines()), err

    return run
