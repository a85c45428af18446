"""The Python snippets of README.md, CONTRIBUTING.md and docs/*.md.

Each runs by itself, on the CPU, in this process. A snippet that cannot says what it needs in a
comment on the line above its fence:

    <!-- test: gpu -->              runs only where there is a GPU
    <!-- test: torchrun -->         runs as two processes under torchrun
    <!-- test: model -->            runs on the tests' copy of SmolLM2-135M-Instruct
    <!-- test: excerpt of PATH -->  does not run, and must be found in that file of the repository
"""

import re
import runpy
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest
import torch
from support import MODEL, ROOT

import samebits as sb

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(
    r"(?:<!-- test: (?P<needs>[^\n]*?) -->\s*?)?"
    r"^ *```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)


class Snippet(NamedTuple):
    place: str
    needs: str
    code: str


def snippets_of(name, text):
    for match in FENCED.finditer(text):
        if match["language"] in ("python", "py"):
            line = text.count("\n", 0, match.start("code"))
            yield Snippet(f"{name}:{line}", match["needs"] or "", textwrap.dedent(match["code"]))


SNIPPETS = [s for page in PAGES for s in snippets_of(page.name, page.read_text(encoding="utf-8"))]


def needing(pattern):
    return [
        pytest.param(s, id=s.place, marks=[pytest.mark.gpu] if s.needs == "gpu" else [])
        for s in SNIPPETS
        if re.fullmatch(pattern, s.needs)
    ]


def run(code, folder):
    script = folder / "snippet.py"
    script.write_text(code, encoding="utf-8")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        runpy.run_path(str(script), run_name="__main__")


def test_no_snippet_is_passed_over():
    assert len(needing("|gpu|torchrun|model|excerpt of .+")) == len(SNIPPETS)
    fences = (re.findall(r"(?i)(?:```|~~~) *py", page.read_text("utf-8")) for page in PAGES)
    assert sum(map(len, fences)) == len(SNIPPETS) > 0


@pytest.mark.parametrize("snippet", needing("|gpu"))
def test_snippet_runs(snippet, tmp_path):
    run(snippet.code, tmp_path)


@pytest.mark.parametrize("snippet", needing("model"))
def test_snippet_runs_on_the_real_model(snippet, model_folder, tmp_path):
    assert MODEL in snippet.code
    run(snippet.code.replace(MODEL, str(model_folder)), tmp_path)


@pytest.mark.parametrize("snippet", needing("torchrun"))
def test_snippet_runs_under_torchrun(snippet, tmp_path):
    script = tmp_path / "snippet.py"
    script.write_text(snippet.code, encoding="utf-8")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, script], check=True, timeout=300)


def test_excerpts_are_found_in_their_files():
    def without_indents(text):
        return "\n".join(line.strip() for line in text.strip().splitlines())

    for snippet in SNIPPETS:
        if snippet.needs.startswith("excerpt of "):
            source = (ROOT / snippet.needs.removeprefix("excerpt of ")).read_text(encoding="utf-8")
            assert without_indents(snippet.code) in without_indents(source), snippet.place


def test_api_reference_lists_every_public_name():
    listed = set(re.findall(r"(?m)^::: (\S+)", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    assert {f"samebits.{name}" for name in sb.__all__} <= listed
