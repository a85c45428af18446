"""Internal: the subcommands of `samebits` that need Python. `_samebits_command` enters here."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from . import _diff, _verify
from ._report import CANNOT_JUDGE, Report, printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("samebits")
    commands = parser.add_subparsers(required=True)
    for name, command in ("verify", _verify), ("diff", _diff):
        own = commands.add_parser(name, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(own)
        own.add_argument("--json", action="store_true", help="print JSON and nothing else")
        own.set_defaults(run=command.run)
    return parser


def main(arguments: Sequence[str]) -> int:
    flags: Any = _parser().parse_args(arguments)
    try:
        report: Report = flags.run(flags)
    except Exception as error:  # Python would exit with 1, which here means a difference
        is_plain = isinstance(error, (ImportError, OSError, RuntimeError, ValueError))
        message = str(error) if is_plain else repr(error)
        print(f"samebits: {printable(message)}", file=sys.stderr)
        report = Report(CANNOT_JUDGE, [], {"error": message})
    for line in [json.dumps(report.fields)] if flags.json else map(printable, report.lines):
        print(line)
    return report.status
