"""What a subcommand has found."""

from typing import Any, NamedTuple

SAME, DIFFERENT, CANNOT_JUDGE = range(3)


class Report(NamedTuple):
    status: int
    lines: list[str]
    #: For --json.
    fields: dict[str, Any]


def printable(text: str) -> str:
    """So that nothing which a file holds can command the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
