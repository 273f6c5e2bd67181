"""MkDocs hooks that give the site the repository's own layout, so that one relative link works in both.

The README and CONTRIBUTING become pages. A source file or folder that a page links to is added as plain text if git
knows it, and otherwise MkDocs reports the link as broken.
"""

import logging
import posixpath
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)(?P<path>[^)#\s]+)(?P<anchor>#[^)\s]*)?")
log = logging.getLogger("mkdocs.hooks")


def git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", "-c", "core.quotePath=false", *arguments], cwd=ROOT, text=True).splitlines()


def linked_sources(page: str) -> Iterator[str]:
    for link in RELATIVE_LINK.finditer((ROOT / page).read_text()):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page), link["path"]))
        if target.endswith(".md"):
            continue
        if link["anchor"]:
            log.warning(f"{page} links to {target}{link['anchor']}, but only an anchor in a page can be checked")
        yield target


def check_pages_named_in_sources(paths: list[str]) -> None:
    for mention in git("grep", "--untracked", "-noE", r"\bdocs/[a-z_/-]+\.md", "--", ":!*.md"):
        place, _, page = mention.rpartition(":")
        if page not in paths:
            log.warning(f"{place} names {page}, which does not exist")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = [path for path in git("ls-files", "--cached", "--others", "--exclude-standard") if (ROOT / path).exists()]
    check_pages_named_in_sources(paths)

    manual = ["README.md", "CONTRIBUTING.md", *(path for path in paths if path.startswith("docs/"))]
    site = Files(file for file in files if file.src_dir != config.docs_dir)
    for path in manual:
        site.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))

    sources = {target for page in manual if page.endswith(".md") for target in linked_sources(page)}
    for target in sorted(sources.difference(manual)):
        inside = [path for path in paths if path.startswith(target + "/")]
        if target in paths or inside:
            # With this ending a browser shows the file, instead of downloading it.
            file = File(target, None, config.site_dir, config.use_directory_urls, dest_uri=target + ".txt")
            file.content_bytes = "\n".join(inside).encode() if inside else (ROOT / target).read_bytes()
            site.append(file)
    return site
