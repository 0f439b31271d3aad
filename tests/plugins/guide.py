"""Reads docs/backends.md as the steps that a vendor takes."""

from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/backends.md"
EXAMPLE = ROOT / "examples/kitchen-acme"


class Block(NamedTuple):
    """A block of code. One with a title is that file, or in the language `diff` a change of it."""

    language: str
    title: str | None
    text: str

    def write(self, folder):
        path = folder / self.title
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._patched(path.read_text()) if self.language == "diff" else self.text)

    def _patched(self, text):
        for hunk in self.text.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            before = "".join(line[1:] for line in lines if line[0] != "+")
            assert text.count(before) == 1, f"{self.title} must hold this once:\n{before}"
            text = text.replace(before, "".join(line[1:] for line in lines if line[0] != "-"))
        return text

    def commands(self):
        """Return each command, with the lines that the guide shows of its output."""
        if self.language == "sh":
            return [(line, []) for line in self.text.splitlines()]
        sessions = [part.splitlines() for part in f"\n{self.text}".split("\n$ ")[1:]]
        return [(command, shown) for command, *shown in sessions]


def blocks():
    for token in MarkdownIt().parse(GUIDE.read_text()):
        if token.type == "fence":
            language, _, title = token.info.partition(" title=")
            yield Block(language, title.strip('"') or None, token.content)
