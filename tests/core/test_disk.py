"""The disk cache."""

import concurrent.futures
import os
import time

import pytest

from kitchen.backend import cached
from kitchen.dispatch import disk


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("data", [b"", b"\0\ncode"])
@pytest.mark.parametrize("key", ["", "../a/b \udc80\0", "source" * 100_000], ids=len)
def test_an_entry_is_made_once(folder, key, data):
    assert cached("code", key, lambda: data) == data
    assert cached("code", key, lambda: b"again") == data
    assert cached("code", f"{key}+", lambda: b"other key") == b"other key"
    assert cached("other", key, lambda: b"other kind") == b"other kind"
    assert len(list(folder.glob("*/*"))) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:20],
        lambda whole: whole[:-1],
        lambda whole: whole[:-1] + b"?",
        lambda whole: whole + b"\0",
        lambda whole: whole.replace(b"cache 1", b"cache 2"),
    ],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    cached("code", "key", lambda: b"first")
    (path,) = folder.glob("code/*")
    path.write_bytes(damage(path.read_bytes()))
    assert cached("code", "key", lambda: b"second") == b"second"
    assert cached("code", "key", lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_not_taken(folder):
    cached("code", "a", lambda: b"of a")
    cached("code", "b", lambda: b"of b")
    first, second = folder.glob("code/*")
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert cached("code", "a", lambda: b"again") == b"again"


def test_it_works_without_a_usable_folder(folder):
    folder.write_text("a file is in the way")
    assert [cached("code", "key", data.__bytes__) for data in (b"a", b"b")] == [b"a", b"b"]


def test_a_failed_write_leaves_nothing_behind(folder):
    cached("code", "key", lambda: b"first")
    (path,) = folder.glob("code/*")
    path.unlink()
    path.mkdir()
    assert cached("code", "key", lambda: b"second") == b"second"
    assert list(folder.glob("code/*")) == [path]


@pytest.mark.parametrize(
    ("xdg", "expected"), [("{}/xdg", "xdg"), ("", "home/.cache"), ("relative", "home/.cache")]
)
def test_the_default_folder(monkeypatch, tmp_path, xdg, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KITCHEN_CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", xdg.format(tmp_path))
    cached("code", "key", lambda: b"data")
    assert list(tmp_path.rglob("code")) == [tmp_path / expected / "kitchen/code"]


def test_a_user_without_a_home_gets_no_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KITCHEN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert cached("code", "key", lambda: b"data") == b"data"
    assert list(tmp_path.iterdir()) == []


def test_a_reader_never_sees_half_an_entry(folder):
    versions = [bytes([number]) * 2**20 for number in range(4)]
    disk.store("code", "key", versions[0])

    def race(data):
        return all(
            disk.store("code", "key", data) and disk.load("code", "key") in versions
            for _ in range(20)
        )

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(race, versions))
    assert len(list(folder.glob("code/*"))) == 1


def test_a_lock_is_waited_for_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(disk, "_LOCK_SECONDS", 0.2)
    start = time.monotonic()
    with disk.locked("code", "key"), disk.locked("code", "key"):
        assert time.monotonic() - start >= 0.2


def test_mistakes_are_refused_and_keep_nothing(folder):
    with pytest.raises(ValueError, match="must be lower-case letters"):
        cached("../code", "key", bytes)
    with pytest.raises(TypeError, match="`key` must be a string"):
        cached("code", b"key", bytes)
    with pytest.raises(TypeError, match="`make` must return bytes, but gave str"):
        cached("code", "key", str)
    with pytest.raises(ZeroDivisionError):
        cached("code", "key", lambda: 1 / 0)
    assert not folder.exists()
