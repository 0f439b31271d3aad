"""The tuning file and saved traces: versions, damage, merging, and writing."""

import concurrent.futures
import json
import math
import os
import shutil
import threading
import warnings
from pathlib import Path

import pytest
import torch

import kitchen
from kitchen.backend import TensorMeta, ops
from kitchen.dispatch.explain import describe_call
from kitchen.dispatch.tracing import Record
from kitchen.testing import thread_count
from kitchen.tuning import identity, procedure, traces, winners

TRACE, TUNING = (Path(__file__).with_name(f"{n}_version_1.json") for n in ("trace", "tuning"))


def stored_shapes(file):
    sections = json.loads(file.read_text())["sections"]
    return [[r["arguments"]["x"]["shape"] for r in section["results"]] for section in sections]


def one_message(served):
    """Make several calls, which the default must serve, and return the only warning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [served(32, 16), served(33, 16)] == ["usual", "usual"]
        kitchen.gelu(torch.ones(3))
    (warning,) = caught
    assert warning.category is RuntimeWarning
    return str(warning.message)


def test_a_trace_of_version_1_is_read():
    (silu, linear, broadcast, geglu), notes = traces.load(TRACE, None)
    cpu = torch.device("cpu")
    assert (silu.call.op, silu.times, notes) == (ops.silu, 3, [])
    assert linear.call.tensors == (
        TensorMeta((4, 16), (17, 1), torch.bfloat16, cpu, 2),
        TensorMeta((8, 16), (1, 8), torch.bfloat16, cpu, 64),
        None,
    )
    assert linear.call.scalars == (torch.float32, 8)
    assert broadcast.call.scalars == ((3,), torch.bfloat16, 0.5)
    assert geglu.call.scalars == ("tanh", True, False)


def test_a_stored_call_of_every_op_is_still_read():
    """Users keep traces, so add lines to this file and never change one.

    If an op gains or renames a parameter, `calls.from_json` must translate its old calls.
    """
    counted, notes = traces.load(TRACE.with_name("every_op_version_1.json"), None)
    own = {op.name for op in ops if op.reference.__module__.startswith("kitchen.ops.")}
    assert (notes, own - {call.op.name for call, _ in counted}) == ([], set())


def test_a_number_that_is_not_finite_is_saved_as_valid_json(tmp_path, monkeypatch):
    monkeypatch.setattr(ops.add, "check", lambda a, b, alpha: a)  # A plugin's op may take one.
    call = describe_call(kitchen.add, torch.ones(2), torch.ones(2), alpha=-math.inf)
    calls = [Record("add", "", "", call)]
    kitchen.save_trace(calls, tmp_path / "calls.json")
    json.loads((tmp_path / "calls.json").read_text(), parse_constant=pytest.fail)
    (counted,), _ = traces.load(tmp_path / "calls.json", None)
    assert counted.call["alpha"] == -math.inf


def test_a_trace_is_written_as_version_1(tmp_path):
    half = torch.ones(8).half()
    with kitchen.trace() as calls:
        for _ in range(3):
            kitchen.silu(torch.ones(32, 16))
        x, weight = torch.ones(4, 17).bfloat16()[:, 1:], torch.ones(16, 8).bfloat16().T
        kitchen.linear(x, weight, out_dtype=torch.float32)
        ops.broadcast_backward.call(torch.ones(2, 3), (3,), torch.bfloat16, 0.5)
        for _ in range(2):
            ops.geglu_backward.call(half, half, half, "tanh", True, False)
    kitchen.save_trace(calls, tmp_path / "calls.json")
    assert (tmp_path / "calls.json").read_text() == TRACE.read_text()


def test_a_tuning_file_of_version_1_is_written_and_followed(
    contest, silu_calls, served, file, restart, monkeypatch
):
    stored = json.loads(TUNING.read_text())["sections"][0]["identity"]
    host = {name: stored[name] for name in identity.of_host()}
    device = {name: value for name, value in stored.items() if name != "threads"}
    monkeypatch.setattr(identity, "of_host", lambda: host)
    monkeypatch.setattr(identity, "of_device", lambda _: device)
    contest.add("usual", 4e-3, function=lambda x: x)  # So that the built-in kernels drop out.
    contest.add("quick", lambda x: 2e-3 if len(x) < 40 else 8e-3, function=lambda x: x)
    with thread_count.set_to(2):
        kitchen.tune(silu_calls((32, 16), (32, 16), (50, 16)))
        assert file.read_text() == TUNING.read_text()
        shutil.copy(TUNING, file)
        restart()
        assert (served(32, 16), served(50, 16)) == ("quick", "usual")


@pytest.mark.parametrize(
    "name",
    ["system", "cpu", "cores", "instructions", "kitchen", "torch", "backend torch"],
)
def test_a_file_of_another_machine_or_version_is_ignored(tuned, edit, served, file, name):
    edit(lambda data: data["sections"][0]["identity"].update({name: "other"}))
    message = one_message(served)
    assert f"{name} was 'other'" in message
    assert str(file) in message


def test_a_new_build_of_a_backend_ends_its_results(contest, silu_calls, served, restart):
    builds = ["first"]
    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3, fingerprint=lambda: builds[-1])
    kitchen.tune(silu_calls((32, 16)))
    builds.append("second")
    restart()
    assert "backend quick was 'first', and is 'second'" in one_message(served)
    builds.clear()
    restart()
    assert "cpu cannot be identified (IndexError" in one_message(served)


def test_a_further_backend_ends_the_results(tuned, contest, served):
    assert served(32, 16) == "quick"
    contest.add("new", 1e-3)
    assert "'backend new' was absent" in one_message(served)


@pytest.mark.filterwarnings("error")
def test_results_for_another_device_alone_are_no_cause_for_a_message(tuned, edit, served):
    edit(lambda data: data["sections"][0]["identity"].update(device="cuda"))
    assert served(32, 16) == "usual"


def first_result(data):
    return data["sections"][0]["results"][0]


DAMAGE = {
    "`format_version` is 2": lambda data: data.update(format_version=2),
    "`format` is None": lambda data: data.pop("format"),
    "`sections` is 3": lambda data: data.update(sections=3),
    "section 2: None must be an object": lambda data: data["sections"].append(None),
    "`device` is missing": lambda data: data["sections"][0]["identity"].pop("device"),
    "`winner` is 7": lambda data: first_result(data).update(winner=7),
    "`seconds` has None for 'third'": lambda data: first_result(data).update(winner="third"),
    "`seconds` has 0 for 'quick'": lambda data: first_result(data)["seconds"].update(quick=0),
    "`shape` has -1": lambda data: first_result(data)["arguments"]["x"].update(shape=[-1, 2]),
    "one for each axis": lambda data: first_result(data)["arguments"]["x"].update(strides=[]),
    "must be a dtype": lambda data: first_result(data)["arguments"]["x"].update(dtype=[]),
    "silu refuses it": lambda data: first_result(data)["arguments"]["x"].update(dtype="int8"),
}


@pytest.mark.parametrize(("reason", "damage"), DAMAGE.items())
def test_a_file_with_a_wrong_field_is_ignored(tuned, edit, served, reason, damage):
    edit(damage)
    assert reason in one_message(served)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: b"",
        lambda text: b"\xff\x00\x80",
        lambda _: b"[" * 9999,
    ],
)
def test_a_damaged_file_is_ignored_and_then_set_aside(
    tuned, file, restart, served, silu_calls, damage
):
    calls = silu_calls((32, 16))
    file.write_bytes(damaged := damage(file.read_bytes()))
    restart()
    assert "it is damaged" in one_message(served)
    restart()
    with warnings.catch_warnings(action="error"):
        (note,) = kitchen.tune(calls).notes
        assert served(32, 16) == "quick"
    assert Path(note.partition("The old file is now ")[2]).read_bytes() == damaged


@pytest.mark.parametrize("reason", ["section 2: None must be an object", "`winner` is 7"])
def test_damage_costs_only_the_part_that_has_it(tuned, edit, file, silu_calls, reason):
    kitchen.tune(silu_calls((4, 16)))
    calls, (foreign,) = silu_calls((200, 16)), json.loads(TUNING.read_text())["sections"]
    edit(lambda data: (DAMAGE[reason](data), data["sections"].append(foreign)))
    (note,) = kitchen.tune(calls).notes
    assert reason in note
    assert json.loads(file.read_text())["sections"][0] == foreign
    assert stored_shapes(file)[1][-2:] == [[4, 16], [200, 16]]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_file_of_a_later_release_is_left_alone(contest, silu_calls, file, monkeypatch, is_named):
    calls = silu_calls((4, 8))
    contest.add("usual", 0, function=lambda x: pytest.fail("it was measured"))
    file.parent.mkdir()
    file.write_text(text := '{"format": "kitchen tuning", "format_version": 2, "machines": {}}')
    monkeypatch.setenv("KITCHEN_TUNING", str(file) if is_named else "")
    with pytest.raises(ValueError, match=r"of a later release.*set KITCHEN_TUNING to another"):
        kitchen.tune(calls)
    assert file.read_text() == text


def test_a_file_that_cannot_be_read_is_left_alone(tuned, silu_calls, file, monkeypatch):
    def fail(path):
        raise OSError(5, "Input/output error")

    calls, before = silu_calls((4, 8)), file.read_text()
    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(ValueError, match="Input/output error"):
        kitchen.tune(calls)
    assert file.read_text() == before


@pytest.mark.filterwarnings("error")
def test_what_only_another_plugin_understands_stays(tuned, edit, served, silu_calls, file):
    def add(data):
        (own,) = data["sections"]
        other = own | {"identity": own["identity"] | {"backend quick": "2.0"}, "remark": "mine"}
        data["sections"].insert(0, other | {"results": [{"op": "silu", "tiles": 4}]})
        (result,) = own["results"]
        own["results"] += [result | {"op": "absent"}, result | {"arguments": {"y": None}}]

    edit(add)
    other, own = json.loads(file.read_text())["sections"]
    assert served(32, 16) == "quick"
    assert kitchen.tune(silu_calls((4, 16))).notes == ()
    after = json.loads(file.read_text())["sections"]
    assert (after[0], after[1]["results"][:-1]) == (other, own["results"])


def test_a_named_file_that_is_missing_is_reported(tuned, monkeypatch, restart, served, tmp_path):
    monkeypatch.setenv("KITCHEN_TUNING", str(tmp_path / "typo.json"))
    restart()
    assert "typo.json: it does not exist" in one_message(served)


def test_runs_add_up_and_a_new_result_replaces_an_old_one(contest, silu_calls, served, file):
    pace = [2e-3]
    contest.add("usual", 4e-3)
    contest.add("quick", lambda x: pace[0])
    kitchen.tune(silu_calls((8, 16)))
    kitchen.tune(silu_calls((100, 16)))
    assert (served(8, 16), served(100, 16)) == ("quick", "quick")
    pace[0] = 8e-3
    kitchen.tune(silu_calls((110, 16)))
    assert (served(8, 16), served(100, 16)) == ("quick", "usual")
    assert stored_shapes(file) == [[[8, 16], [110, 16]]]


def test_the_results_of_other_machines_stay(contest, silu_calls, served, file):
    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3)
    calls = silu_calls((8, 16))
    file.parent.mkdir()
    shutil.copy(TUNING, file)
    kitchen.tune(calls)
    assert stored_shapes(file) == [[[32, 16], [50, 16]], [[8, 16]]]
    with warnings.catch_warnings(action="error"):
        assert (served(8, 16), served(32, 16)) == ("quick", "usual")


def test_runs_that_end_together_lose_nothing(file):
    here = identity.with_threads(identity.of_device(torch.device("cpu")))

    def store(power):
        call = describe_call(kitchen.silu, TensorMeta.contiguous((2**power, 16), torch.float32))
        winners.merge(file, here, [winners.Entry(call, "torch", "torch", {"torch": 1.0})])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(store, range(6)))
    assert sorted(stored_shapes(file)[0]) == [[2**power, 16] for power in range(6)]


def test_writers_with_caches_of_their_own_share_a_lock(file, tmp_path, monkeypatch):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with winners._locked(file):
            monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path / "another"))
            writer = pool.submit(winners.merge, file, {"device": "cpu"}, [])
            assert not concurrent.futures.wait([writer], timeout=0.3).done
        writer.result()
    assert stored_shapes(file) == [[]]


def test_runs_on_one_machine_take_turns(contest, silu_calls, file, monkeypatch):
    def measuring(x):
        if not later:
            later.append(pool.submit(kitchen.tune, second))
            assert waits.wait(60)
        rows.append(len(x))
        return 2e-3

    first, second = silu_calls((32, 16)), silu_calls((4, 16))
    later, rows, waits = [], [], threading.Event()
    monkeypatch.setattr(procedure, "_say_why_it_waits", waits.set)
    contest.add("usual", 4e-3)
    contest.add("quick", measuring)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert kitchen.tune(first).changed
        assert later[0].result().changed
    assert rows == sorted(rows, reverse=True)
    assert stored_shapes(file) == [[[32, 16], [4, 16]]]


def test_ctrl_c_keeps_what_was_measured(contest, silu_calls, served, file):
    def interrupted(x):
        if len(x) == 4:
            raise KeyboardInterrupt
        return 2e-3

    contest.add("usual", 4e-3)
    contest.add("quick", interrupted)
    with pytest.warns(UserWarning, match="1 of 2 calls"), pytest.raises(KeyboardInterrupt):
        kitchen.tune(silu_calls((4, 16), (32, 16)))
    assert stored_shapes(file) == [[[32, 16]]]
    assert served(32, 16) == "quick"


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(28, "No space left"), ValueError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_write_that_fails_leaves_the_old_file(
    tuned, silu_calls, file, monkeypatch, error, raised
):
    def fail(descriptor):
        raise error

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        kitchen.tune(silu_calls((4, 16)))
    assert file.read_bytes() == before
    left = {path.name for path in file.parent.iterdir() if path.is_file()}
    assert left == {"tuning.json", "tuning.json.lock"}


def test_a_link_to_the_file_stays_a_link(tuned, silu_calls, file, tmp_path, monkeypatch):
    (tmp_path / "link.json").symlink_to(file)
    monkeypatch.setenv("KITCHEN_TUNING", str(tmp_path / "link.json"))
    kitchen.tune(silu_calls((4, 16)))
    assert stored_shapes(file) == [[[32, 16], [4, 16]]]


def test_what_is_no_tuning_file_is_never_replaced(
    contest, silu_calls, command, tmp_path, monkeypatch
):
    calls = silu_calls((4, 8))
    contest.add("usual", 0, function=lambda x: pytest.fail("it was measured"))
    (tmp_path / "notes.json").write_text("{}")
    for name, message in {
        "notes.json": "is not a tuning file",
        ".": "no ordinary file",
        "notes.json/below": "no folder that you may write to",
    }.items():
        monkeypatch.setenv("KITCHEN_TUNING", str(tmp_path / name))
        with pytest.raises(ValueError, match=message):
            kitchen.tune(calls)
    monkeypatch.setenv("KITCHEN_TUNING", str(tmp_path / "notes.json"))
    assert command("tune", "--clear")[0] == 2
    assert (tmp_path / "notes.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "`format_version` is 2"),
        ("kitchen trace", "kitchen tuning", "`format` is 'kitchen tuning'"),
        ('"count": 2', '"count": 0', "call 4: `count` has 0"),
        ('"parts": 8', '"parts": "8"', "call 2: `parts` of linear: '8' must be an integer"),
        ('"alignment": 2', '"alignment": 3', "call 2: `x` of linear: `alignment` is 3"),
        ("[8, 16]", "[8, 15]", "call 2: linear refuses it"),
        ('"cpu"', '"toaster"', "`device` is 'toaster'"),
        ('"cpu"', '"cuda:99"', "recorded on 'cuda:99'"),
    ],
)
def test_a_bad_trace_is_refused(tmp_path, file, old, new, message):
    (tmp_path / "calls.json").write_text(TRACE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        kitchen.tune(tmp_path / "calls.json")
    assert not file.exists()


def test_a_trace_moves_to_another_device_and_may_have_unknown_ops(contest, tmp_path):
    text = TRACE.read_text().replace('"cpu"', '"toaster:3"').replace('"linear"', '"other"')
    text = text.replace('"alpha"', '"beta"')
    (tmp_path / "calls.json").write_text(text, encoding="utf-16")
    report = kitchen.tune(tmp_path / "calls.json", device="cpu", ops=kitchen.silu)
    assert [str(result.call) for result in report.results] == ["silu  x=fp32[32,16] on cpu"]
    absent, changed = report.notes
    assert absent == "Calls were left out: 'other' is not installed"
    assert changed.endswith("'beta'], but here takes grad, shape, dtype, alpha")
