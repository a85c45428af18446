"""MkDocs hooks that let the same relative links work on a git host and in the site.

Pages are written for a git host, where a link may lead out of docs/. These hooks add README.md and
CONTRIBUTING.md to the site, add a page for each source file or folder that a page links to, and
point the links at them. A link to a missing file is left for MkDocs to report.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
TOP_LEVEL_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
LANGUAGES = {".py": "python", ".h": "cpp", ".cpp": "cpp", ".cuh": "cuda", ".cu": "cuda"}
# Code is matched first, so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(r"(?s:```.*?```)|`[^`]*`|(?<=\]\()(?P<path>[^\s#:)]+)(?=[#)])")


def site_path(path: str) -> str:
    """The place in the site of a path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    # MkDocs leaves out names that begin with a dot, such as .ci.
    return TOP_LEVEL_PAGES.get(path) or f"source/{path}.md".replace("/.", "/dot-")


def repository_path(page: File) -> str:
    top_level = {in_site: path for path, in_site in TOP_LEVEL_PAGES.items()}
    return top_level.get(page.src_uri, f"docs/{page.src_uri}")


def link_target(page: File, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(repository_path(page)), link))


def source_page(path: str) -> str:
    """A file's text, or the names in a folder."""
    source = ROOT / path
    if source.is_dir():
        text = "\n".join(sorted(p.name for p in source.iterdir() if p.name != "__pycache__"))
    else:
        text = source.read_text(encoding="utf-8").rstrip()
    language = LANGUAGES.get(source.suffix, "text")
    return f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n````{language}\n{text}\n````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, in_site in TOP_LEVEL_PAGES.items():
        files.append(File.generated(config, in_site, abs_src_path=str(ROOT / path)))
    linked = {
        link_target(page, match["path"])
        for page in files.documentation_pages()
        for match in CODE_OR_LINK.finditer(page.content_string)
        if match["path"]
    }
    for path in sorted(linked):
        if site_path(path).startswith("source/") and (ROOT / path).exists():
            files.append(File.generated(config, site_path(path), content=source_page(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri.startswith("source/"):
        return markdown

    def relink(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = site_path(link_target(page.file, match["path"]))
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return CODE_OR_LINK.sub(relink, markdown)
