"""Readies a copy of the tree, in the current directory, for the registries: link_to_repository.py URL COMMIT

A registry shows the README apart from the tree, so each link to a file becomes one to the repository.
"""

import re
import sys
from pathlib import Path

RELATIVE_LINK = re.compile(
    r"(?P<label>(?P<image>!?)\[[^\]]*\])\((?![a-z]+:)(?P<file>[^)#]*)(?P<part>#[^)]*)?\)"
)
CODE_BLOCK = re.compile(r"(^```.*?^```)", re.DOTALL | re.MULTILINE)


def with_absolute_links(readme: str, url: str, commit: str) -> str:
    def absolute(link: re.Match[str]) -> str:
        file = link["file"] or "README.md"
        if not Path(file).exists():
            sys.exit(f"README.md links to {file}, which is missing")
        return (
            f"{link['label']}({url}/{'raw' if link['image'] else 'blob'}/{commit}/{file}{link['part'] or ''})"
        )

    parts = CODE_BLOCK.split(readme)
    parts[::2] = [RELATIVE_LINK.sub(absolute, prose) for prose in parts[::2]]
    return "".join(parts)


def insert_after(path: Path, line: str, new: str) -> None:
    path.write_text(path.read_text().replace(f"{line}\n", f"{line}\n{new}\n", 1))


def main(url: str, commit: str) -> None:
    url, readme = url.rstrip("/").removesuffix(".git"), Path("README.md")
    readme.write_text(with_absolute_links(readme.read_text(), url, commit))
    insert_after(Path("pyproject.toml"), "[project]", f'urls = {{ Repository = "{url}" }}')
    for crate in ("latchwork", "archive", "bench", "cli"):
        insert_after(Path("crates", crate, "Cargo.toml"), "[package]", f'repository = "{url}"')


if __name__ == "__main__":
    main(*sys.argv[1:])
