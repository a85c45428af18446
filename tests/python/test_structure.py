"""Imports and includes point one way, so that a part can change without those beneath it."""

import ast
import graphlib
import re

import pytest
from support import ROOT

PACKAGE = ROOT / "python" / "samebits"

# What each part of the package may import directly. It may also import whatever those may.
IMPORTS = {
    "_torch_compat": [],
    "_old_pickles": [],
    "reference": [],
    "ops": ["_torch_compat"],
    "_mode": ["ops"],
    "distributed": ["ops"],
    "nn": ["distributed"],
    "models": ["nn"],
    "optim": ["nn"],
    "integrations": ["models", "optim"],
    "transformers": ["integrations"],
    "trl": ["integrations"],
    "compat": ["_mode", "nn"],
    "_tracing": ["_mode", "integrations"],
    "_command": ["_tracing"],
    "__init__": ["_old_pickles", "_tracing", "compat", "transformers"],
}
# The same for each directory of src/. "samebits" is the public headers.
INCLUDES = {
    "samebits": [],
    "arith": ["samebits"],
    "core": ["arith"],
    "comm": ["core"],
    "cpu": ["comm"],
    "cuda/common": ["core"],
    "cuda/rowwise": ["cuda/common"],
    "cuda/attention": ["cuda/common"],
    "cuda/attention/backward": ["cuda/attention"],
    "cuda/portable": ["cuda/common"],
    "cuda/portable/attention": ["cuda/attention/backward"],
    "cuda/sm90": ["cuda/common"],
    "cuda/sm90/attention": ["cuda/sm90", "cuda/attention"],
    "cuda/sm90/attention/backward": ["cuda/sm90/attention", "cuda/attention/backward"],
    "cuda/sm90/attention/decode": ["cuda/sm90/attention"],
    "cuda/sm90/gemm": ["cuda/sm90", "cuda/portable", "cuda/rowwise"],
    "cuda/sm90/grouped": ["cuda/sm90/gemm"],
    "cuda/experts": ["cuda/common"],
    "cuda/linear_attention": ["cuda/common"],
    "cuda/training": ["cuda/rowwise"],
    "cuda/collective": ["comm", "cuda/rowwise"],
    "cuda/fused": ["cuda/collective", "cuda/sm90/gemm"],
    "cuda": [
        "cuda/experts",
        "cuda/fused",
        "cuda/linear_attention",
        "cuda/portable/attention",
        "cuda/sm90/attention/backward",
        "cuda/sm90/attention/decode",
        "cuda/sm90/grouped",
        "cuda/training",
    ],
    "ops": ["cpu", "cuda"],
    "cli": ["samebits"],
    "torch": ["samebits"],
}
# The command and the bindings call the public API only, but for these helpers in headers.
SHARED_HELPERS = {"core/attempt.h", "core/format.h"}
HOSTS = {"transformers", "trl", "sglang", "vllm"}


def beneath(part, rules):
    return {part}.union(*(beneath(lower, rules) for lower in rules[part]))


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE).with_suffix("").parts, ast.parse(path.read_text())


def imported(parts, tree):
    """Full dotted names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ["samebits", *parts][: -node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*package, node.module, alias.name]))


@pytest.mark.parametrize("rules", [IMPORTS, INCLUDES], ids=["imports", "includes"])
def test_rules_have_no_cycle(rules):
    assert set(graphlib.TopologicalSorter(rules).static_order()) == set(rules)


def test_imports_point_downward():
    edges = {
        (parts, name.split(".")[1])
        for parts, tree in modules()
        for name in imported(parts, tree)
        if name.startswith("samebits.")
    }
    assert (("models", "_decoder"), "nn") in edges
    assert {(parts, to) for parts, to in edges if to not in beneath(parts[0], IMPORTS)} == set()


def test_only_its_integration_imports_a_host():
    uses = {
        (parts[:2], host)
        for parts, tree in modules()
        for name in imported(parts, tree)
        if (host := name.split(".")[0]) in HOSTS
    }
    uses.remove((("integrations", "sglang"), "transformers"))  # for a config as a trainer has it
    assert {(at, host) for at, host in uses if at not in [("integrations", host), (host,)]} == set()


def test_vllm_is_patched_in_one_module():
    def patches(parts, tree):
        nodes = list(ast.walk(tree))
        hosts = {
            alias.name
            for node in nodes
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("vllm")
            for alias in node.names
        }
        stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
        return any(ast.unparse(node).split(".")[0] in hosts for node in stored)

    patching = [parts for parts, tree in modules() if patches(parts, tree)]
    assert patching == [("integrations", "vllm", "_hooks")]


def test_private_names_of_pytorch_are_in_one_module():
    def uses_one(parts, tree):
        chains = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        return any(re.match(r"torch(\.\w+)*\._[^_]", n) for n in (*chains, *imported(parts, tree)))

    assert [parts for parts, tree in modules() if uses_one(parts, tree)] == [("_torch_compat",)]


def test_includes_point_downward():
    edges = set()
    for root in ROOT / "src", ROOT / "include":
        for path in filter(lambda p: p.suffix in (".h", ".cpp", ".cuh", ".cu"), root.rglob("*")):
            part = str(path.parent.relative_to(root))
            for header in re.findall(r'^#include "(.+/.+)"', path.read_text(), re.MULTILINE):
                if part not in ("cli", "torch") or header not in SHARED_HELPERS:
                    edges.add((part, header))
    assert ("ops", "samebits/matmul.h") in edges
    wrong = {(at, h) for at, h in edges if h.rpartition("/")[0] not in beneath(at, INCLUDES)}
    assert wrong == set()
