"""Starts the `samebits` executable that the wheel carries, without importing the package."""

import os
import signal
import sys
from importlib.metadata import distribution


def main() -> None:
    executable = str(distribution("samebits").locate_file("samebits/bin/samebits"))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execv(executable, ["samebits", *sys.argv[1:]])
