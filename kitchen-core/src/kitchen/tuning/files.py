"""Files of versioned JSON, which a reader sees whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kitchen.dispatch.inputs import InputError, shown

_Value = TypeVar("_Value")

_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


class UnreadableError(InputError):
    """A file cannot be read here, but may be sound: it is of a later release, or not ours."""


def field(record: object, name: str, kind: type[_Value]) -> _Value:
    """Return a member of a JSON object, which must be an object, a list or a string."""
    if not isinstance(record, dict):
        raise InputError(f"{shown(record)} must be an object with `{name}`")
    if name not in record:
        raise InputError(f"`{name}` is missing")
    if not isinstance(value := record[name], kind):
        raise InputError(f"`{name}` is {shown(value)}, but must be {_KINDS[kind]}")
    return value


def whole(name: str, value: object, least: int = 0) -> int:
    """Return a whole number of 64 bits. Some tools write 17 as 17.0."""
    number = int(value) if isinstance(value, float) and value.is_integer() else value
    if type(number) is not int or not least <= number < 2**63:
        raise InputError(f"`{name}` has {shown(value)}, but needs a whole number from {least}")
    return number


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Put a place before the message of a mistake."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def check_writable(file: Path) -> None:
    """Refuse now what could not be written later. A device or a pipe must not be replaced."""
    real = Path(os.path.realpath(file))
    if os.path.exists(real) and not os.path.isfile(real):
        raise InputError(f"{file} cannot be written: it is there, and is no ordinary file")
    folder = next((parent for parent in real.parents if os.path.exists(parent)), real.parent)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{file} cannot be written: {folder} is no folder that you may write to")
    if os.path.exists(real) and not os.access(real, os.W_OK):
        raise InputError(f"{file} cannot be written: it is read-only")


class Format(NamedTuple):
    """A kind of file: one JSON object, with a list under the key `items`.

    `version` is the one that is written. Every earlier one must stay readable.
    """

    name: str
    version: int
    items: str

    def read(self, file: Path) -> list[Any]:
        """Return the items. An error does not name the file."""
        if not os.path.isfile(file):
            raise InputError("it is no file" if os.path.exists(file) else "it does not exist")
        try:
            data = json.loads(file.read_bytes())
        except OSError as error:
            raise UnreadableError(f"it cannot be read ({error.strerror})") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is damaged, or is not JSON ({error})") from None
        if (name := data.get("format") if isinstance(data, dict) else None) != self.name:
            raise InputError(f"its `format` is {shown(name)}, but must be {self.name!r}")
        version = whole("format_version", data.get("format_version"), least=1)
        if version > self.version:
            raise UnreadableError(
                f"it is of a later release (its `format_version` is {version}, and this Kitchen"
                f" reads up to {self.version})"
            )
        return field(data, self.items, list)

    def write(self, file: Path, items: list[Mapping[str, Any]]) -> None:
        check_writable(file)
        data = {"format": self.name, "format_version": self.version, self.items: items}
        real = Path(os.path.realpath(file))
        draft = real.with_name(f".kitchen-{uuid.uuid4().hex}")
        try:
            real.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="ascii") as stream:
                stream.write(_text(data) + "\n")
                stream.flush()
                os.fsync(stream.fileno())
            with contextlib.suppress(OSError):  # It may be new, or on a disk without modes.
                shutil.copymode(real, draft)
            draft.replace(real)
        except OSError as error:
            raise InputError(f"{file} cannot be written: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _text(value: Any, indent: str = "") -> str:
    """Give each call one line. `indent` of `json.dumps` would give one to each size."""
    inner = indent + " "
    if isinstance(value, list) and value:
        lines, brackets = [_text(item, inner) for item in value], "[]"
    elif isinstance(value, dict) and value and "op" not in value:
        lines, brackets = [f"{json.dumps(k)}: {_text(v, inner)}" for k, v in value.items()], "{}"
    else:
        return json.dumps(value)
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{brackets[1]}"
