"""Writes the sweep's findings as the last section of docs/families.md."""

import re
from pathlib import Path

import transformers

PAGE = Path(__file__).parents[3] / "docs/families.md"
#: Every family that runs has these, so the tables omit them.
EVERYWHERE = ("embedding", "linear")

_HEADING = "## Results\n"
_WITHOUT_ARITHMETIC = ("Dropout", "Identity")
_UNKNOWN = "no replacement for this kind of module"
_PART = re.compile(r"^  (\w+)(?: at .*?)? uses (.*)$", re.MULTILINE)
_UNSERVED = re.compile(r"(?:what Kitchen cannot serve: |(code that fails in this mode))([^.]*)")


def page(findings):
    """Return the page with its own introduction, and these findings."""
    return PAGE.read_text().partition(_HEADING)[0] + _HEADING + _results(findings)


def _results(findings):
    built = [each for each in findings if not each.unbuilt]
    covered = [each for each in built if not each.refusal]
    refused = [each for each in built if each.refusal]
    unbuilt = [each for each in findings if each.unbuilt]
    columns = ["Family", "Ops", "Left alone"]
    sections = [
        f"transformers {transformers.__version__} has {len(findings)} families. {len(built)} can be"
        f" built small, and {sum(not each.faults for each in built)} of those pass.\n"
        f"Deterministic mode covers {len(covered)} and refuses {len(refused)}.",
        "### Covered in deterministic mode",
        _table(
            [*columns, "Refused calls"], [[*_row(f), ", ".join(f.refused_calls)] for f in covered]
        ),
        "### Refused in deterministic mode",
        _table([*columns, "First obstacle"], [[*_row(f), _obstacle(f.refusal)] for f in refused]),
        "### Not built",
        _table(["Family", "Why"], [[f"`{each.family}`", each.unbuilt] for each in unbuilt]),
    ]
    return "\n" + "\n\n".join(sections) + "\n"


def _row(finding):
    untried = f" (not compared: {', '.join(finding.untried)})" if finding.untried else ""
    left = [
        f"`{kind}`" if reason == _UNKNOWN else f"`{kind}`: {reason}"
        for kind, reason in finding.left
        if kind not in _WITHOUT_ARITHMETIC
    ]
    ops = [op for op in finding.ops if op not in EVERYWHERE]
    return f"`{finding.family}`{untried}", ", ".join(ops), "<br>".join(left)


def _obstacle(refusal):
    kind, what = _PART.search(refusal).groups()
    if unserved := _UNSERVED.match(what):
        return f"`{kind}`: {unserved[1] or unserved[2]}"
    return f"`{kind}` uses {_UNSERVED.split(what)[0].removesuffix(', ')}"


def _table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines])
