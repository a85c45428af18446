"""Starts the `samebits` executable that the wheel carries. Only the subcommands that are written in
Python import the package."""

import os
import signal
import sys
from importlib.metadata import distribution


def main() -> None:
    if sys.argv[1:2] in (["diff"], ["verify"]):
        from samebits import _command

        sys.exit(_command.main(sys.argv[1:]))
    executable = str(distribution("samebits").locate_file("samebits/bin/samebits"))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execv(executable, ["samebits", *sys.argv[1:]])
