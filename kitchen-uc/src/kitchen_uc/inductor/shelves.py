"""The compiled code of this process, and of earlier ones through the disk cache."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import sysconfig
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from kitchen.backend import DeclinedError, Op, cached, digest_of_files
from kitchen_uc import toolchains
from kitchen_uc.inductor import identity
from kitchen_uc.inductor.code import FORMAT_VERSION, Code, Function
from kitchen_uc.inductor.forms import Form

_KIND = "inductor"
# Inductor's other variables can change the code.
_HARMLESS = ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS")

#: How many this process has made, for each op and family of forms.
compilations: collections.Counter[tuple[Op, Form]] = collections.Counter()


@functools.cache
def _machine(device: torch.device) -> str:
    versions = (
        torch.__version__,
        torch.version.git_version,
        sysconfig.get_config_var("EXT_SUFFIX"),
    )
    code = digest_of_files(Path(__file__).parent.glob("*.py"))
    names = sorted(n for n in os.environ if n.startswith("TORCHINDUCTOR_") and n not in _HARMLESS)
    settings = {name: os.environ[name] for name in names}
    return f"{FORMAT_VERSION} {versions} {code} {settings} {toolchains.target(device)}"


def _absent() -> bytes:
    raise LookupError


class Shelf:
    """The code for one op and form. Mostly one serves all numbers, but a reference may branch.

    On disk, the codes are numbered from 0 and never replaced, so processes can add to them at once.
    """

    def __init__(self, op: Op, form: Form) -> None:
        self._op = op
        self._form = form
        #: Why the op cannot be compiled, once that has been tried.
        self.failure: str | None = None
        self._codes: list[Code] = []
        try:
            digest = identity.digest(op.reference)
        except Exception as error:  # It looks into objects of any kind, and the call can go on.
            self.failure = f"its reference uses an object that cannot be inspected ({error!r})"
        else:
            self._key = f"{_machine(form.device)}\n{op.name} {digest}\n{form}"
            self._read()

    def _read(self) -> None:
        codes = self._codes[:]
        try:
            while True:
                codes.append(Code.from_bytes(cached(_KIND, f"{self._key}\n{len(codes)}", _absent)))
        except LookupError:
            self._codes = codes

    def _write(self, code: Code) -> None:
        data = code.to_bytes()
        for index in itertools.count(len(self._codes)):
            stored = cached(_KIND, f"{self._key}\n{index}", lambda: data)
            self._codes.append(code if stored is data else Code.from_bytes(stored))
            if stored is data:
                return

    def find(self, numbers: Sequence[int]) -> Code | None:
        return next((code for code in self._codes if code.suits(numbers)), None)

    def function(self, numbers: Sequence[int]) -> Function:
        """Return the code for these numbers, compiled if need be, or raise `DeclinedError`."""
        try:
            code = self.find(numbers) or self._compile(numbers)
            try:
                return code.function
            except (ImportError, OSError, SyntaxError) as error:
                raise DeclinedError(f"its compiled code cannot be loaded ({error})") from error
        except DeclinedError as error:
            self.failure = str(error)
            raise

    def _compile(self, numbers: Sequence[int]) -> Code:
        if not threading.main_thread().is_alive():
            raise DeclinedError("Python starts no more threads once its main one has ended")
        try:
            from kitchen_uc.inductor import compiling  # This takes seconds.
        except ImportError as error:
            raise DeclinedError(
                f"torch {torch.__version__} lacks what it needs ({error})"
            ) from error

        def add() -> Code:
            self._read()  # Another thread or process may have been first.
            if (code := self.find(numbers)) is None:
                self._write(code := compiling.compiled(self._op, self._form, numbers))
                compilations[self._op, self._form.family] += 1
                self._op.forget_choices()  # Small calls may use it from now on.
            return code

        return compiling.in_turn(add)


_shelves: dict[tuple[Op, Form], Shelf] = {}


def shelf(op: Op, form: Form) -> Shelf:
    return _shelves.get((op, form)) or _shelves.setdefault((op, form), Shelf(op, form))
