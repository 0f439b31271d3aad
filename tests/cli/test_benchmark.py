"""The benchmark on real calls, at small shapes. No test depends on how long anything takes."""

import dataclasses
import functools
import importlib
import sys
import textwrap

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kitchen
from kitchen.backend import Kernel, Op, ops
from kitchen.dispatch import modes, plan, registry
from kitchen.testing import benchmark
from kitchen.testing.benchmark import MemoryWorkload, Result, Tensors, Workload, contest, peers

BRIEF = benchmark.Settings(without=frozenset({"compile"}), threads=1, rounds=1, seconds=0)
TIMED = [row for row in benchmark.rows() if isinstance(row, Workload)]
TIMED = [row for row in TIMED if row.target != benchmark.targets.DEFAULT_MODE]


def small(row):
    """Shrink a row, and keep its axes of different sizes so that a mix-up shows."""
    return dataclasses.replace(row, shape=row.shrunk((1, 5, 3, 16)))


def named(name, **changes):
    (row,) = [row for row in TIMED if row.name == name]
    return dataclasses.replace(small(row), **changes)


def surveyed(row, dtype=torch.bfloat16):
    case = row.case(Tensors(dtype, torch.device("cpu")), row.shape)
    case.survey()
    return case


def measure(row, **changes):
    (result,) = benchmark.run([row], dataclasses.replace(BRIEF, **changes)).results
    return result


def test_every_op_with_a_public_function_has_rows():
    covered = {modes.op_name(row.function) for row in TIMED}
    assert covered == {op.name for op in ops if op.functions}
    backward = {modes.op_name(row.function) for row in TIMED if row.gradients}
    assert backward >= {op.name for op in ops if op.backward} - {"rotary_tables"}


def test_no_row_hides_another_of_the_same_name():
    families = {op.samples.partition(":")[0].rpartition(".")[2] for op in ops if op.samples}
    modules = [importlib.import_module(f"kitchen.testing.workloads.{name}") for name in families]
    assert sum(len(module.WORKLOADS) for module in modules) == len(TIMED)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_spelling_computes_what_kitchen_does(dtype, monkeypatch):
    if dtype == torch.float32:
        monkeypatch.setattr("kitchen.testing.benchmark.case.AGREEMENT", 1e-5)
    for row in TIMED:
        if row.function is kitchen.det_gemm and dtype == torch.float32:
            continue
        result = Result(row.name, None, row.target)
        entered = contest.enter(surveyed(small(row), dtype), [peers.EAGER], result)
        assert result.notes == {}, row.name
        assert list(entered.get("eager", ())) == list(row.spellings)
        assert row.spellings or peers.EAGER not in row.peers


def test_comfy_kitchen_enters_every_row_that_is_judged_against_it():
    pytest.importorskip("comfy_kitchen")
    rows = [row for row in TIMED if any("comfy" in limit.peers for limit in row.target.limits)]
    assert rows
    for row in rows:
        result = Result(row.name, None, row.target)
        assert "comfy" in contest.enter(surveyed(small(row)), [peers.COMFY], result), result


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("rms_norm 512x4096", 2 * (48 + 16 + 48)),
        ("rms_norm 512x4096 backward", 2 * (48 + 48 + 16 + 48 + 16)),
        # Both addends get one tensor as their gradient.
        ("add_rms_norm 512x4096 backward", 2 * (2 * 48 + 48 + 16 + 48 + 16)),
        ("swiglu 512x12288 backward", 2 * 5 * 48),
        # q and k are read and written, and v is not touched.
        ("apply_rope_ Z-Image packed", 2 * 4 * 240 + 4 * 5 * 8 * 4),
    ],
)
def test_bytes_moved(name, moved):
    assert surveyed(named(name)).bytes_moved == moved


class Copies(TorchDispatchMode):
    """Collects the bytes of each copy, into fresh memory and into warm."""

    def __init__(self):
        super().__init__()
        self.sizes = {torch.ops.aten.clone.default: [], torch.ops.aten.copy_.default: []}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.sizes[function].append(args[0].nbytes)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "shape", "peer", "fresh", "warm"),
    [
        ("swiglu 512x12288", (1024, 1024), peers.COPY, [2 << 20], [1 << 20]),
        ("swiglu 512x12288", (1024, 1024), peers.WARM_COPY, [], [3 << 20]),
        ("swiglu 512x12288", (4, 16), peers.COPY, [192], []),
        ("apply_rope_ Z-Image packed", (1, 5, 3, 16), peers.COPY, [], [1280]),
    ],
)
def test_the_copy_moves_as_much_and_allocates_as_the_op_does(name, shape, peer, fresh, warm):
    case = surveyed(named(name, shape=shape))
    run = peer.entries(case)[""]()
    with Copies() as copies:
        run()
    assert list(copies.sizes.values()) == [fresh, warm]
    assert 2 * sum(fresh + warm) == case.bytes_moved


def test_a_spelling_that_computes_something_else_is_left_out():
    spellings = {"right": torch.nn.functional.silu, "wrong": torch.relu, "raises": torch.cat}
    result = measure(named("silu 512x12288", spellings=spellings))
    assert result.peers["eager"].spelling == "right"
    assert result.notes["eager"].startswith("a spelling was left out")
    assert result.status != "failed"


def test_an_in_place_spelling_that_writes_nothing_is_caught():
    row = named("apply_rope_ Z-Image packed", spellings={"idle": lambda q, k, table: (q, k)})
    result = measure(row)
    assert "eager" not in result.peers
    assert "differ" in result.notes["eager"]


def test_a_wrong_kernel_fails_its_row(add_backend):
    add_backend("wrong", Kernel(ops.silu, lambda x: x.relu()))
    result = measure(named("silu 512x12288"))
    assert (result.status, result.kernels) == ("failed", ("wrong",))


def test_a_missing_peer_is_a_note(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    result = measure(named("rms_rope1 Z-Image BSND"))
    assert result.notes == {"comfy": "comfy-kitchen is not installed"}
    assert result.status == "not judged"


def test_compiled_rows_outlast_the_limit_on_recompiling(monkeypatch):
    runs = []

    def counting(graph, inputs):
        return lambda *arguments: runs.append(1) or graph(*arguments)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting))
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (8, 16, 24):
            runs.clear()
            result = measure(named("silu 1x12288", shape=(1, width)), without=frozenset())
            assert "compile" in result.peers
            assert len(runs) > 3


def test_eager_code_never_passes_for_compiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    result = measure(named("silu 1x12288"), without=frozenset())
    assert "compile" not in result.peers
    assert "compiled nothing" in result.notes["compile"]


@pytest.mark.slow
def test_inductor_runs_a_backward_pass_many_times():
    result = measure(named("rms_norm 512x4096 backward"), without=frozenset())
    assert result.notes == {}
    assert "compile" in result.peers


@pytest.mark.slow
def test_a_missing_compiler_is_a_note(start, tmp_path):
    cache = str(tmp_path / "cache")
    process = start("bench", "swiglu 1x", CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=cache)
    out, err = process.communicate()
    assert process.returncode == 0
    assert "compiler" in out
    assert "Traceback" not in err


def test_a_new_shape_misses_the_cache_on_every_call(add_backend):
    counts = {"prepared": 0, "launched": 0}

    def prepare(call):
        counts["prepared"] += 1
        return lambda a, b, out: counts.update(launched=counts["launched"] + 1)

    add_backend("counting", Kernel(ops.add, prepare=prepare))
    assert measure(named("add new shape")).notes == {}
    assert counts["launched"] > 4 * plan.MAX_PLANS
    # Only the row's own shape, which runs once before the others, may still be remembered.
    assert counts["launched"] - counts["prepared"] <= 1


def test_cache_hits_never_pass_for_new_shapes():
    row = named("add new shape", arguments=lambda make, shape: [make.normal(4), make.normal(4)])
    result = measure(row)
    assert result.status == "failed"
    assert "hit the dispatcher's cache" in result.notes["Kitchen"]


@pytest.mark.parametrize(("scratch", "status"), [(0, "met"), (16 << 20, "missed")])
def test_memory_that_pytorch_does_not_see_is_counted(add_backend, scratch, status):
    def launch(a, b, out):
        torch.add(a, b, out=out)
        return len(b"x" * (scratch if out.nbytes > 1 << 20 else 0))

    add_backend("native", Kernel(ops.add, prepare=lambda call: launch))
    arguments = named("add 512x12288").arguments
    result = measure(MemoryWorkload(kitchen.add, "large", (2048, 4096), arguments))
    if result.status == "not judged":
        pytest.skip(result.notes["Kitchen"])
    assert result.status == status
    assert result.kitchen.value == pytest.approx(scratch, abs=1 << 20)


def test_the_import_is_timed_in_other_processes():
    (row,) = benchmark.select(["import"])
    result = measure(row)
    assert result.notes == {}
    assert result.kitchen.samples == result.peers["torch"].samples == 1


def test_a_run_restores_the_thread_count():
    before = torch.get_num_threads()
    report = benchmark.run([], dataclasses.replace(BRIEF, threads=before + 1))
    assert (report.machine["threads"], torch.get_num_threads()) == (before + 1, before)


@pytest.fixture
def outside_op(tmp_path, monkeypatch):
    """An op from another package, which has samples and no workloads."""
    source = """
        import torch
        from kitchen.backend import ops
        from kitchen.testing import Input, Sample, Samples
        from kitchen.testing.samples.activation import silu

        arguments = {"y": Input((3, 8)), "x": Input((3, 8))}
        difference = ops.outside_difference.functions["difference"]
        SAMPLES = Samples([Sample("rows", difference, arguments)], silu.accuracy)
    """
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "samples.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)

    def reference(a: torch.Tensor, b: torch.Tensor, factor: float) -> torch.Tensor:
        return a - factor * b

    op = Op(
        "outside_difference",
        family="outside",
        reference=reference,
        check=lambda a, b, factor: a.dense(),
        samples="outside.samples:SAMPLES",
    )

    @op.function
    def difference(y, x):
        return op.call(x, y, 2.0)

    yield
    del registry.ops[op.name]
    for plugin in registry.plugins():
        plugin._table = None


def test_an_op_without_workloads_is_timed_on_its_samples(outside_op):
    (row,) = benchmark.select(["difference"])
    result = measure(row)
    assert (result.name, result.kernels, result.notes) == ("difference rows", ("reference",), {})
    assert result.peers["eager"].spelling == "reference"


def test_samples_that_do_not_load_leave_the_other_rows(monkeypatch):
    monkeypatch.setattr(ops.varlen_positions, "samples", "nowhere.samples:SAMPLES")
    with pytest.warns(RuntimeWarning, match="leaves varlen_positions out: ModuleNotFoundError"):
        assert benchmark.select(["swiglu"])


def test_one_name_stands_for_a_list_of_it():
    assert [row.name for row in benchmark.select("swiglu")] == [
        row.name for row in benchmark.rows() if "swiglu" in row.name
    ]
    short = benchmark.Settings(dtypes=torch.half, device="cpu", backends="torch", without="copy")
    assert (short.dtypes, short.device) == ((torch.half,), torch.device("cpu"))
    assert (short.backends, short.without) == (("torch",), {"copy"})
