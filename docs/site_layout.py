"""MkDocs hooks that lay the site out like the repository, so that the same links work in both."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parent.parent

_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Move the pages under docs/, and add those at the top and the source files they link to."""
    manual = [file for file in files if file.src_dir == config.docs_dir]
    for file in manual:
        files.remove(file)

    sources: set[str] = set()
    for name in ["README.md", "CONTRIBUTING.md", *(f"docs/{file.src_uri}" for file in manual)]:
        if name.endswith(".md"):
            files.append(File.generated(config, name, content=_page(name, sources)))
        elif name.endswith(".svg"):
            files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))

    for name in sorted(sources):
        text = f"# {name}\n\n````{Path(name).suffix[1:]}\n{(ROOT / name).read_text()}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"{name}.md", content=text, inclusion=unlisted))
    return files


def _page(name: str, sources: set[str]) -> str:
    """The page's text. Its links to source files now lead to listings, noted in `sources`."""

    def redirect(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link[0]))
        if target.endswith((".md", ".svg")) or not (ROOT / target).is_file():
            return link[0]  # MkDocs checks these itself.
        sources.add(target)
        return f"{link[0]}.md"

    return _RELATIVE_LINK.sub(redirect, (ROOT / name).read_text())
