"""Lists what programs can rely on. Run it on a release to record that release's list:

python tests/python/public_interface.py > tests/data/interface-<version>.json
"""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import samebits

MODULES = ("", "compat", "nn", "reference", "transformers")


def parameters(function):
    """Each one's name, kind and default. Required ones have None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """Those that samebits defines, and not PyTorch."""
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("samebits"):
            yield from (n for n in vars(base) if n[0] != "_" or inspect.isfunction(vars(base)[n]))


def python_names():
    found = {}
    for path in MODULES:
        module = getattr(samebits, path, None) if path else samebits
        for name in getattr(module, "__all__", ()):
            thing, key = getattr(module, name), f"{path}.{name}".lstrip(".")
            found[key] = parameters(thing) if inspect.isfunction(thing) else None
            for member in members(thing) if inspect.isclass(thing) else ():
                if member[0] != "_" or member in ("__init__", "__getitem__", "__enter__"):
                    value = getattr(thing, member)
                    is_method = inspect.isfunction(value) or inspect.ismethod(value)
                    found[f"{key}.{member}"] = parameters(value) if is_method else None
    return found


def output_of(*command):
    return subprocess.check_output(command, text=True, timeout=100)


def cpp_functions():
    library = Path(samebits.__file__).parent / "lib" / "libsamebits.so"
    symbols = output_of("nm", "--dynamic", "--demangle", "--defined-only", library)
    return sorted(set(re.findall(r"^\w+ T (samebits::.*)$", symbols, re.MULTILINE)))


def flags(command):
    return sorted(
        f"{name} {flag}"
        for name in ("check", "info", "reduce-norm", "run")
        for flag in set(re.findall(r"--[a-z][\w-]*", output_of(command, name, "--help")))
    )


def interface(command):
    return {"python": python_names(), "cpp": cpp_functions(), "flags": flags(command)}


if __name__ == "__main__":
    prefix = os.environ.get("SAMEBITS_BUILD", samebits.cmake_prefix_path)
    text = json.dumps(interface(Path(prefix, "bin", "samebits")), indent=1)
    # A line for each name.
    sys.stdout.write(re.sub(r"\n {3,}|\n  (?=\])", "", text) + "\n")
