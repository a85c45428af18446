"""`samebits verify` in this process."""

import contextlib
import io
import json

from samebits import _command


def verify(*arguments):
    """Its exit status, and what it prints with --json."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = _command.main(["verify", *map(str, arguments), "--json"])
    return status, json.loads(printed.getvalue())


def saved(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
