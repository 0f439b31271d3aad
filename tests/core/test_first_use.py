"""The first-use check. Each child process imports torch, so tests share verdicts where they can."""

import concurrent.futures
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import kitchen
import kitchen.testing
from core import untested_plugin
from kitchen.backend import Backend, Kernel, ops, register, unregister
from kitchen.cli import main
from kitchen.dispatch import examination, modes, registry

pytestmark = [
    pytest.mark.usefixtures("core_alone"),
    pytest.mark.filterwarnings("error:Kitchen's kernel"),
]

COMMAND = "kitchen check --first-use vendor --device cpu"


class Vendor:
    """Installs `untested_plugin` with a cache folder of its own, and counts the children."""

    def __init__(self, patch, folder):
        self.children = 0
        self.log = folder / "log"
        self.log.touch()
        self._patch = patch
        patch.setenv("KITCHEN_CACHE_DIR", str(folder / "cache"))
        patch.setenv("VENDOR_LOG", str(self.log))
        patch.setenv("VENDOR_DRIVER", "driver 1")
        start = examination._start

        def counted():
            self.children += 1
            return start()

        patch.setattr(examination, "_start", counted)

    def install(self, **behaviours):
        """A plugin that is registered again knows only what a new process would."""
        self.remove()
        self._patch.setenv("VENDOR_KERNELS", json.dumps(behaviours))
        register(untested_plugin, "vendor")

    def remove(self):
        if any(plugin.name == "vendor" for plugin in registry.plugins()):
            unregister("vendor")

    def runs(self):
        return [(int(pid), op) for pid, op in map(str.split, self.log.read_text().splitlines())]


@pytest.fixture
def vendor(core_alone, monkeypatch, tmp_path):
    made = Vendor(monkeypatch, tmp_path)
    yield made
    made.remove()


def verdict(function, *arguments):
    return next(v for v in kitchen.explain(function, *arguments).candidates if v.kernel == "vendor")


def standings(capsys):
    capsys.readouterr()
    assert main(["ops", "--backend", "vendor", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["ops"]
    return {op["name"]: kernel["first_use"] for op in listed for kernel in op["kernels"]}


def test_one_child_checks_a_family_and_the_verdict_is_kept(vendor, monkeypatch, served, capsys, x):
    kernels = {"silu": "right", "silu_backward": "right", "gelu": "tested", "rms_norm": "right"}
    vendor.install(**kernels)
    assert verdict(kitchen.silu, x).reason.endswith("untested until its first use")
    modes.parse("")  # This process has now read its variables. They must not hinder the child.
    monkeypatch.setenv("KITCHEN_DETERMINISTIC", "portable")
    monkeypatch.setenv("KITCHEN_DISABLE", "reference")
    assert (served(kitchen.gelu, x), vendor.children) == ("vendor", 0)

    assert (served(kitchen.silu, x), vendor.children) == ("vendor", 1)
    *checks, use = vendor.runs()
    assert use == (os.getpid(), "silu")
    assert {op for pid, op in checks if pid != os.getpid()} == {"silu", "silu_backward"}
    assert verdict(kitchen.silu, x).reason.endswith("passed its first-use check")

    vendor.install(**kernels)
    with kitchen.trace() as calls, kitchen.deterministic():
        kitchen.silu(x.requires_grad_()).sum().backward()
    assert ([call.backend for call in calls], vendor.children) == (["vendor"] * 2, 1)
    assert standings(capsys) == {
        "silu": "passed",
        "silu_backward": "passed",
        "gelu": None,
        "rms_norm": "untested",
    }

    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "99.0")
        vendor.install(**kernels)
        assert standings(capsys)["silu"] == "untested"
    monkeypatch.setenv("VENDOR_DRIVER", "driver 2")
    vendor.install(**kernels)
    assert (served(kitchen.silu, x), vendor.children) == ("vendor", 2)


FAULTY = {
    "silu": "wrong",
    "gelu": "crashes",
    "swiglu": "other bits",
    "geglu": "poisons",
    "add": "right",
    "silu_backward": "right",
    "gelu_backward": "wrong in fp16",
    "swiglu_backward": "hangs",
    "geglu_backward": "declines",
    "broadcast_backward": "starves",
    "rms_norm": "wrong if wide",
    "layer_norm": "writes too far",
    "attention": "saves wrongly",
}


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    """The folder with the verdicts on `FAULTY`, and those verdicts by op."""
    folder = tmp_path_factory.mktemp("faulty")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(examination, "CASE_SECONDS", 6.0)
        vendor = Vendor(patch, folder)
        vendor.install(**FAULTY)
        try:
            results = kitchen.testing.check_first_use("vendor")
        finally:
            vendor.remove()
    assert vendor.children == 4
    return folder, {result.op: result for result in results}


@pytest.fixture
def faulty(examined, core_alone, monkeypatch):
    vendor = Vendor(monkeypatch, examined[0])
    vendor.install(**FAULTY)
    yield vendor
    vendor.remove()
    assert vendor.children == 0


@pytest.mark.parametrize(
    ("op", "status", "details"),
    [
        ("silu", "withdrawn", ["vendor/silu/values/small.fp32: result 0 is"]),
        ("gelu", "withdrawn", ["vendor/gelu/values/small", "SIGSEGV", "untested_plugin.py"]),
        ("swiglu", "withdrawn", ["vendor/swiglu/portable/", "has the digest"]),
        ("geglu", "withdrawn", ["RuntimeError: illegal instruction"]),
        ("add", "passed", []),
        ("silu_backward", "passed", []),
        ("gelu_backward", "withdrawn", ["vendor/gelu/gradients/small", ".fp16: the gradient"]),
        ("swiglu_backward", "withdrawn", ["vendor/swiglu/gradients/small", "hung for 6 s"]),
        ("geglu_backward", "unreached", ["it accepts no sample"]),
        ("broadcast_backward", "unchecked", ["out of memory"]),
        ("rms_norm", "withdrawn", ["vendor/rms_norm/values/qwen3.fp32"]),
        ("layer_norm", "withdrawn", ["vendor/layer_norm/memory/", "wrote outside"]),
        ("attention", "withdrawn", ["vendor/attention/"]),
    ],
)
def test_each_kernel_answers_for_its_own_fault(examined, faulty, capsys, op, status, details):
    result = examined[1][op]
    assert result.status == status, result.detail
    assert [part for part in details if part not in result.detail] == [], result.detail
    assert standings(capsys)[op] == ("untested" if status == "unchecked" else status)


def test_a_withdrawn_kernel_warns_once_and_the_next_serves(faulty, served, x):
    with pytest.warns(RuntimeWarning, match="'vendor' for gelu on cpu failed") as caught:
        assert served(kitchen.gelu, x) == "torch"
    for part in ("SIGSEGV", "driver 1", torch.__version__, kitchen.__version__, COMMAND):
        assert part in str(caught[0].message)
    assert served(kitchen.gelu, x[:1]) == "torch"
    assert served(kitchen.add, x, x) == "vendor"
    assert kitchen.explain(kitchen.gelu, x).backend == "torch"
    assert verdict(kitchen.gelu, x).status == "withdrawn"


def test_in_deterministic_mode_it_is_an_error(faulty, add_backend, x):
    add_backend("twin", ops.silu, guarantee=kitchen.backend.INVARIANT, order="vendor")
    with kitchen.deterministic():
        assert kitchen.explain(kitchen.silu, x).backend is None
        assert [v.status for v in kitchen.explain(kitchen.silu, x).candidates][1] == "able"
        with pytest.raises(kitchen.NoKernelError, match="failed its first-use check"):
            kitchen.silu(x)


def test_by_name_it_is_an_error(faulty, x):
    failure = pytest.raises(kitchen.NoKernelError, match=r"vendor +withdrawn")
    with kitchen.use("vendor"), pytest.warns(RuntimeWarning), failure:
        kitchen.silu(x)


def test_the_kit_runs_a_withdrawn_kernel_from_the_id_in_its_verdict(examined, faulty, served, x):
    case = examined[1]["silu"].detail.partition(":")[0]
    assert [failure.id for failure in kitchen.testing.check(case).failures] == [case]
    with pytest.warns(RuntimeWarning):
        assert served(kitchen.silu, x) == "torch"


def test_ops_shows_the_verdicts(faulty, capsys):
    main(["ops", "silu", "add", "--backend", "vendor"])
    assert "add invariant (passed) silu invariant (withdrawn)" in " ".join(
        capsys.readouterr().out.split()
    )


def test_what_runs_no_kernel_and_the_kit_start_no_child(vendor, x):
    vendor.install(silu="right", silu_backward="right")
    assert kitchen.explain(kitchen.silu, x).backend == "vendor"
    kitchen.silu(x.to("meta"))
    make_fx(lambda x: kitchen.silu(x), tracing_mode="symbolic")(x)
    with FakeTensorMode():
        kitchen.silu(torch.ones(3))
    assert vendor.runs() == []
    kitchen.testing.check("vendor/silu/*/small.fp32", checks=("values", "required")).assert_passed()
    assert (vendor.children, bool(vendor.runs())) == (0, True)


def test_a_trace_with_real_tensors_is_a_real_call(vendor, x):
    vendor.install(silu="right")
    make_fx(lambda x: kitchen.silu(x))(x)
    assert (vendor.children, vendor.runs()[-1]) == (1, (os.getpid(), "silu"))


def test_the_child_has_no_tf32_whatever_the_environment(vendor, monkeypatch, served, x):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    vendor.install(silu="wrong with tf32")
    assert served(kitchen.silu, x) == "vendor"


def test_the_check_can_be_skipped(vendor, monkeypatch, served, x):
    vendor.install(silu="wrong")
    monkeypatch.setattr(modes, "_process_mode", modes._process_mode.__wrapped__)
    monkeypatch.setenv("KITCHEN_FIRST_USE", "never")
    with pytest.raises(ValueError, match="KITCHEN_FIRST_USE must be check or skip, but is 'never'"):
        kitchen.silu(x)
    monkeypatch.setenv("KITCHEN_FIRST_USE", "skip")
    assert (served(kitchen.silu, x), vendor.children) == ("vendor", 0)


def test_during_capture_an_unchecked_kernel_is_passed_over(vendor, monkeypatch, served, x):
    vendor.install(silu="right")
    capturing = True
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: capturing, raising=False)
    with pytest.warns(RuntimeWarning, match="while a graph is captured"):
        assert served(kitchen.silu, x) == "torch"
    for mode in (kitchen.deterministic(), kitchen.use("vendor", "torch")):
        with mode, pytest.raises(kitchen.NoKernelError, match=COMMAND):
            kitchen.silu(x)
    assert (vendor.children, vendor.runs()) == (0, [])

    capturing = False
    assert served(kitchen.silu, x) == "vendor"
    capturing = True
    vendor.install(silu="right")
    assert (served(kitchen.silu, x), vendor.children) == ("vendor", 1)


def assert_unchecked(vendor, served, x, cause):
    """It is not used, it says so, the process tries only once, and nothing is stored."""
    with pytest.warns(RuntimeWarning, match=f"could not have its first-use check.*{cause}"):
        assert served(kitchen.silu, x) == "torch"
    assert verdict(kitchen.silu, x).status == "unavailable"
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match=cause):
        kitchen.silu(x)
    assert vendor.children <= 1
    cache = vendor.log.with_name("cache")
    assert [path for path in cache.glob("*/*") if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("VENDOR_MISSING", "unavailable there: busy"), ("VENDOR_DRIVER", "other code")],
)
def test_a_child_that_lacks_the_parents_backend(vendor, monkeypatch, served, x, variable, cause):
    vendor.install(silu="right")
    kitchen.explain(kitchen.silu, x)
    monkeypatch.setenv(variable, "busy")
    assert_unchecked(vendor, served, x, cause)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGUSR1"])
def test_a_child_that_is_killed_from_outside(vendor, served, x, name):
    vendor.install(silu=name, gelu="right")
    assert_unchecked(vendor, served, x, name)


@pytest.mark.parametrize(("program", "cause"), [("absent", "be started"), ("fails", "code 3")])
def test_a_child_that_does_not_start(vendor, monkeypatch, tmp_path, served, x, program, cause):
    vendor.install(silu="right", gelu="right")
    (tmp_path / "fails").write_text("#!/bin/sh\nexit 3\n")
    (tmp_path / "fails").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / program))
    assert_unchecked(vendor, served, x, cause)


def test_a_fingerprint_that_raises(vendor, monkeypatch, served, x):
    vendor.install(silu="right")
    monkeypatch.delenv("VENDOR_DRIVER")
    assert_unchecked(vendor, served, x, "fingerprint raised KeyError")


def test_a_plugin_that_no_child_can_import(vendor, add_backend, served, x):
    add_backend("vendor", ops.silu, untested=True, guarantee=kitchen.backend.INVARIANT)
    assert_unchecked(vendor, served, x, "an entry point or a module")


def test_threads_share_one_child_even_without_a_disk(vendor, monkeypatch, served, x):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(vendor.log / "below a file"))
    vendor.install(silu="right", gelu="right")
    unkept = pytest.warns(RuntimeWarning, match="cannot write to .* KITCHEN_CACHE_DIR")
    with unkept, concurrent.futures.ThreadPoolExecutor(8) as pool:
        kernels = set(pool.map(lambda f: served(f, x), [kitchen.silu, kitchen.gelu] * 4))
    assert (kernels, vendor.children) == ({"vendor"}, 1)


RANKS = """
import os, torch, kitchen
for rank in range(8):
    if os.fork() == 0:
        with kitchen.trace() as calls:
            kitchen.silu(torch.ones(3))
        os._exit(calls[0].backend != "vendor")
assert [os.wait()[1] for rank in range(8)] == [0] * 8
"""


def test_ranks_that_start_at_once_share_one_child(vendor, tmp_path):
    vendor.install(silu="right")
    installed = tmp_path / "site" / "kitchen_vendor-1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: kitchen-vendor\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[kitchen]\nvendor = core.untested_plugin\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed.parent), *sys.path])}
    subprocess.run([sys.executable, "-c", RANKS], env=environment, check=True, timeout=300)
    assert len({pid for pid, _ in vendor.runs()}) == 8 + 1


def test_the_command_checks_ahead_of_time_and_again(vendor, served, capsys, x):
    vendor.install(silu="wrong", gelu="right", rms_norm="right")
    assert main(["check", "--first-use", "--op", "silu,rms_norm", "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)["kernels"]
    assert {k["op"]: k["status"] for k in printed} == {"silu": "withdrawn", "rms_norm": "passed"}

    vendor.install(silu="right")
    with warnings.catch_warnings(action="ignore"):
        assert (served(kitchen.silu, x), vendor.children) == ("torch", 1)
    capsys.readouterr()
    assert main(COMMAND.split()[1:]) == 0
    assert "vendor silu passed" in " ".join(capsys.readouterr().out.split())
    assert (served(kitchen.silu, x), vendor.children) == ("vendor", 2)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 0, "No available kernel in scope is untested"),
        (["absent"], 2, "absent is unavailable: no driver"),
        (["remote"], 2, "remote does not serve cpu"),
        (["nobody"], 2, "no backend is named"),
        (["torch/silu"], 2, "only --op and --device"),
        (["--device", "xla"], 2, "must be a device that is here"),
    ],
)
def test_the_command_with_nothing_to_check(add_backend, capsys, words, code, message):
    add_backend("absent", ops.silu, untested=True, probe=lambda: "no driver")
    add_backend("remote", ops.silu, untested=True, devices=("xla",))
    assert main(["check", "--first-use", *words]) == code
    assert message in "".join(capsys.readouterr())


def test_mistaken_fields_are_refused():
    with pytest.raises(TypeError, match="`untested` of the kernel for silu must be a bool"):
        Kernel(ops.silu, ops.silu.reference, untested="yes")
    with pytest.raises(TypeError, match="`fingerprint` must be a function"):
        Backend("vendor", devices=None, priority=1, kernels=list, fingerprint="driver 1")
