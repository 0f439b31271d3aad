"""Reads a file as lines of text or as JSON records, each with its place for an error message."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kitchen.dispatch.inputs import InputError, shown
from kitchen.integrations.verification.settings import is_number, is_whole

File = str | os.PathLike[str]

# A byte-order mark comes again where files were joined.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class Record(NamedTuple):
    place: str
    value: Any

    def mistake(self, text: str) -> InputError:
        return InputError(f"{self.place}: {text}")

    def field(self, names: Iterable[str]) -> tuple[str, Any]:
        """Return the first of these keys that has a value, in any case, and that value."""
        keys = {str(key).strip().lower(): key for key in self.value}
        for name in names:
            key = name if name in self.value else keys.get(name.lower(), name)
            if self.value.get(key) is not None:
                return name, self.value[key]
        return "", None

    def token_ids(self, name: str, value: Any) -> tuple[int, ...]:
        value = listed(value)
        if not isinstance(value, list):
            raise self.mistake(f"{name} must be a list of token ids, but is {shown(value)}")
        # Tables of data often turn 17 into 17.0.
        ids = [int(x) if isinstance(x, float) and x.is_integer() else x for x in value]
        for each in ids:
            if not is_whole(each) or each < 0:
                raise self.mistake(f"{name} must hold whole numbers from 0, but has {shown(each)}")
        return tuple(ids)


def listed(value: Any) -> Any:
    """Return a tuple, a tensor or an array as a list, and anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def given(name: str, values: object) -> list[Record]:
    """Return the records of a list that was passed in place of a file."""
    if isinstance(values, Mapping | bytes) or not isinstance(values, Iterable):
        raise InputError(f"`{name}` must be a file or a list, but is {shown(values)}")
    return [Record(f"`{name}[{index}]`", value) for index, value in enumerate(values)]


def text_of(file: File) -> str:
    try:
        data = Path(file).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{shown(os.fspath(file))} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line}: this is not UTF-8; save the file as that") from None
    if "\0" in text:
        raise InputError(f"{file} holds NUL characters, but must be text in UTF-8")
    return re.sub(r"\r+\n|\r", "\n", text)


def lines(file: File, text: str) -> list[Record]:
    """Return the lines that are not blank, without the space round them."""
    stripped = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return [Record(f"{file}, line {n}", line) for n, line in enumerate(stripped, 1) if line]


def json_values(file: File, text: str) -> list[Record]:
    """Return the values of JSON lines, which may be indented, or the items of one JSON list."""
    values = list(_decoded(file, text))
    if len(values) == 1 and _is_list_of_records(items := values[0].value):
        return [Record(f"{file}, item {n}", item) for n, item in enumerate(items, 1)]
    return values


def _is_list_of_records(value: Any) -> bool:
    """One prompt may be a list too: of token ids, or of messages."""
    if not isinstance(value, list):
        return False
    return not value or not (is_number(value[0]) or is_message(value[0]))


def is_message(value: object) -> bool:
    """A row of a data set may have a `role` too."""
    if not isinstance(value, Mapping) or "role" not in value:
        return False
    return "content" in value or "tool_calls" in value


def _decoded(file: File, text: str) -> Iterator[Record]:
    decoder, end, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while (match := _BETWEEN_VALUES.match(text, end)) and (start := match.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file}, line {line}: this is not JSON"
                f" ({error.msg}: line {error.lineno}, column {error.colno})"
            ) from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{file}, line {line}: this JSON cannot be read: {error}") from None
        yield Record(f"{file}, line {line}", value)
