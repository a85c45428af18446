"""The JSON objects in a file, one at a time. They may be on lines of their own, or in an array."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

#: The most characters in one record.
LIMIT = 64 << 20

_FIRST_READ = 1 << 16
_SPACE = re.compile(r"\s*")


class _Reader:
    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._lines_before = "", 0, 0

    def fail(self, problem: str, at: int | None = None) -> ValueError:
        line = self._lines_before + self._text.count("\n", 0, self._at if at is None else at) + 1
        return ValueError(f"{self._name}, line {line}: {problem}")

    def _read_more(self) -> bool:
        """As much again as is waiting, so that a long record is parsed only a few times."""
        if (waiting := len(self._text) - self._at) > LIMIT:
            return False
        try:
            more = self._file.read(min(max(waiting, _FIRST_READ), LIMIT + 1 - waiting))
        except UnicodeDecodeError:
            raise ValueError(f"{self._name} is not UTF-8 text; save it as that") from None
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character but for spaces, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        is_there = self.peek() == character
        self._at += is_there
        return is_there

    def record(self) -> Any:
        if self.peek() != "{":
            raise self.fail(f"expected a JSON object, and found {self._text[self._at :][:20]!r}")
        while True:
            try:
                value, self._at = json.JSONDecoder().raw_decode(self._text, self._at)
                return value
            except RecursionError:
                raise self.fail("the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                # No token spans lines, so an error before the last line is not for want of more.
                if "\n" in self._text[error.pos :]:
                    raise self.fail(f"this is not JSON: {error.msg}", error.pos) from None
            if not self._read_more():
                is_long = len(self._text) - self._at > LIMIT
                raise self.fail(
                    f"the record has more than {LIMIT >> 20} Mi characters"
                    if is_long
                    else "the record is cut short, or is not JSON"
                )


def records(path: str) -> Iterator[dict[str, Any]]:
    """Of standard input, if `path` is a dash."""
    source, name = (sys.stdin.fileno(), "standard input") if path == "-" else (path, path)
    with open(source, encoding="utf-8-sig", closefd=path != "-") as file:
        reader = _Reader(file, name)
        while reader.peek():
            if not reader.skip("["):
                yield reader.record()
                continue
            while not reader.skip("]"):
                yield reader.record()
                if not reader.skip(",") and reader.peek() != "]":
                    raise reader.fail("expected a comma, or the end of the array")
