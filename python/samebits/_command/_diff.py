"""Names the first module and position at which two saved traces differ. It exits with 0 if none
does, 1 if one does, and 2 if they cannot be compared."""

import argparse
import dataclasses
from typing import Any

from .._tracing._diff import compare
from .._tracing._trace import Trace
from ._report import DIFFERENT, SAME, Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs=2, metavar="TRACE", help="a file from `Trace.save`")


def run(flags: Any) -> Report:
    found, tokens, modules = compare(*map(Trace.load, flags.traces))
    fields = {"same_bits": found is None, "tokens": tokens, "modules": modules}
    if found is None:
        line = f"The same bits, in {modules} modules for the {tokens} tokens that both have."
        return Report(SAME, [line], fields | {"difference": None})
    return Report(DIFFERENT, [str(found)], fields | {"difference": dataclasses.asdict(found)})
