"""MkDocs hooks. They add the README and the changelog to the site, and write the reference from each `--help`."""

import contextlib
import io
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

from distrib import cli
from distrib.models.registry import method_names

ROOT = Path(__file__).parents[1]
MARKER = "<!-- The site's build writes the commands here. -->"
_OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")
_OPTION = re.compile(r"^  (\S+?)=(.*)\n((?: {6}.*\n)+)", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Brings in what the pages link to outside docs/, and two pages whose own links are then checked too."""
    linked = {path for page in files.documentation_pages() for path in _OUTSIDE.findall(page.content_string)}
    for path in sorted(linked):
        content = (ROOT / path).read_text(encoding="utf-8")
        files.append(File.generated(config, path, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    for name in ("README.md", "CHANGELOG.md"):
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](").replace("](CHANGELOG", "](changelog")
        files.append(File.generated(config, name.lower(), content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = _OUTSIDE.sub(r"](\1", markdown)
    return markdown.replace(MARKER, reference()) if MARKER in markdown else markdown


def reference() -> str:
    return "\n\n".join([*_commands(), *_methods()])


def _commands() -> Iterator[str]:
    for name in cli.COMMANDS:
        printed = _help(name)
        yield f"## popshift {name}"
        for paragraph in printed.partition("\nOptions:\n")[0].strip().split("\n\n"):
            heading, _, lines = paragraph.partition(":\n")
            yield f"```sh\n{textwrap.dedent(lines)}\n```" if heading.startswith("Example") else _escaped(paragraph)
        yield _table([option for option in _OPTION.findall(printed) if not option[0].startswith("method.")])


def _methods() -> Iterator[str]:
    yield "## The methods' options"
    yield "Each table has a method's own options, and those of `train` for which it has another default."
    usual = _OPTION.findall(_help("train"))
    for name in method_names():
        listed = _OPTION.findall(_help("train", f"method={name}"))
        yield f"### method={name}"
        yield _table([option for option in listed if option[0].startswith("method.") or option not in usual])


def _help(*arguments: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.dispatch([*arguments, "--help"])
    return printed.getvalue()


def _table(options: list[tuple[str, str, str]]) -> str:
    assert options, "the layout of --help has changed"
    rows = [
        f"| `{key}` | {default and f'`{default}`'} | {_escaped(' '.join(meaning.split()))} |"
        for key, default, meaning in options
    ]
    return "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows])


def _escaped(text: str) -> str:
    """Help is plain text, but for its backticks."""
    return re.sub(r"(`[^`]*`)|([*_|\[\\])", lambda found: found[1] or f"\\{found[2]}", text).replace("<", "&lt;")
