"""The disk cache: what is slow to make, kept for later processes.

An entry is the file `FOLDER/KIND/HASH`, which holds a header, a SHA-256 and the data. The cache is
only ever a saving: an entry that cannot be read is absent, and one that cannot be written is lost.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from kitchen.dispatch.kernel import check_name

FORMAT_VERSION = 1
_HEADER = b"kitchen cache %d\n" % FORMAT_VERSION
# The holder of a lock may have been suspended, so nobody waits for longer.
_LOCK_SECONDS = 600.0


def folder() -> Path | None:
    """Return the cache's folder, which need not exist, or None for a user without a home."""
    if chosen := os.environ.get("KITCHEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "kitchen")
    return None


def tuning_file() -> tuple[Path | None, bool]:
    """Return where `kitchen tune` keeps its results, or None, and whether the user has said so."""
    chosen = os.environ.get("KITCHEN_TUNING", "").strip()
    if chosen.lower() in ("0", "false", "off", "no"):
        return None, True
    if chosen.lower() not in ("", "1", "true", "on", "yes"):
        return Path(os.path.abspath(os.path.expanduser(chosen))), True
    root = folder()
    return root and root.absolute() / "tuning.json", False


def _path(kind: str, key: str) -> Path | None:
    check_name("a kind of cache entry", kind)
    if not isinstance(key, str):
        raise TypeError(f"`key` must be a string, but is {type(key).__name__}")
    root = folder()
    # With the header in the name, two releases that share a folder keep their own entries.
    name = hashlib.sha256(_HEADER + key.encode(errors="surrogatepass")).hexdigest()
    return None if root is None else root / kind / name


def _head(path: Path, data: bytes) -> bytes:
    """The checksum covers the name, so an entry cannot pass for another."""
    return _HEADER + hashlib.sha256(path.name.encode() + data).hexdigest().encode() + b"\n"


def load(kind: str, key: str) -> bytes | None:
    """Return an entry's data, or None if it is absent or damaged."""
    if (path := _path(kind, key)) is None:
        return None
    try:
        whole = path.read_bytes()
    except OSError:
        return None
    start = len(_head(path, b""))
    return whole[start:] if whole[:start] == _head(path, whole[start:]) else None


def store(kind: str, key: str, data: bytes) -> bool:
    """Write an entry, so that a reader sees all of it or none. Return whether that worked."""
    if (path := _path(kind, key)) is None:
        return False
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_head(path, data) + data)
        draft.replace(path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return True


def locked(
    kind: str, key: str, on_wait: Callable[[], None] | None = None
) -> contextlib.AbstractContextManager[None]:
    """Keep other threads and processes that use this cache out of such a block."""
    path = _path(kind, key)
    return locked_by(path and path.with_suffix(".lock"), on_wait)


@contextlib.contextmanager
def locked_by(path: Path | None, on_wait: Callable[[], None] | None = None) -> Iterator[None]:
    """Hold the lock of a file, which is made if need be, where the disk has locks."""
    with contextlib.ExitStack() as stack:
        if path is not None and sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                is_anothers = path.exists() and not os.access(path, os.W_OK)
                file = stack.enter_context(path.open("rb") if is_anothers else path.open("ab"))
                deadline = time.monotonic() + _LOCK_SECONDS
                while time.monotonic() < deadline:
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    if on_wait is not None:
                        on_wait()
                        on_wait = None
                    time.sleep(0.05)
                # Closing is not enough: a process that was forked meanwhile has the file too.
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
        yield


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Return the bytes that are kept on disk under a key, or else make and keep them.

    A damaged entry is made again, and without a usable disk every call makes its bytes. Processes
    that race may each call `make`.

    Args:
        kind: Names a subfolder, such as "cubin": lower-case letters, digits and `_`.
        key: Any text. It must hold all that the bytes depend on.
        make: Returns the bytes. If it raises, nothing is kept.
    """
    data = load(kind, key)
    if data is None:
        data = make()
        if not isinstance(data, bytes):
            raise TypeError(f"`make` must return bytes, but gave {type(data).__name__}")
        store(kind, key, data)
    return data


def digest_of_files(paths: Iterable[Path]) -> str:
    """Return 16 hex digits that change with the contents of any of these files."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
