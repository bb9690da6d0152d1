"""One input file, in any supported form, as a relation that DuckDB can query."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from distrib.data.database import Database, first_line, identifier, literal
from distrib.data.limits import MAX_COLUMNS, MAX_LINE_CHARACTERS
from distrib.data.logs import columns, layout
from distrib.data.logs.sources import COMPRESSIONS, Source
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

HEAD_LINES = 1000
COPY_BYTES = 1 << 24
MAX_LINE_BYTES = 4 * MAX_LINE_CHARACTERS
BLANK_LINE = re.compile(r"\n[ \t]+(?=\n)")
OTHER_FORMS = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".xz", ".7z", ".pkl", ".npy", ".npz", ".orc", ".avro")


@dataclass(frozen=True)
class Relation:
    """`query` yields the file's rows. Text forms yield text, so that no id is ever read as a number."""

    query: str
    has_header: bool = True


class Reader:
    """Opens the files of one log in turn."""

    def __init__(self, database: Database, options: SplitOptions) -> None:
        self.database = database
        self.options = options
        self.named = columns.given_names(options.columns)
        self.has_seen_lists = False
        try:
            codec = codecs.lookup(options.encoding).name
            "".encode(codec)
        except LookupError as error:
            raise UserError(f"encoding={options.encoding} is not a text encoding such as utf-16 or cp1252") from error
        self.encoding = "utf-8-sig" if codec == "utf-8" else codec

    @contextmanager
    def open(self, source: Source) -> Iterator[Relation | None]:
        """Yields None for an empty text file. A parser's error inside the block is reported against `source`."""
        name = source.path.lower()
        if Path(name).suffix in COMPRESSIONS:
            name = name.rpartition(".")[0]
        if name.endswith(OTHER_FORMS):
            raise UserError(f"{source}: cannot read {Path(name).suffix} files; unpack it, or save it as CSV or Parquet")
        local = self.database.scratch / "input"
        try:
            yield self._parquet(source, local) if self._is_parquet(source) else self._text(source, local)
        except UnicodeError as error:
            advice = "add its encoding, such as encoding=cp1252 or encoding=utf-16"
            raise UserError(f"{source} is not {self.options.encoding} text; {advice}") from error
        except (OSError, pa.ArrowException, duckdb.Error) as error:
            raise UserError(_explain(error, source, local)) from error
        finally:
            local.unlink(missing_ok=True)

    def line_with(self, source: Source, cells: list[str]) -> int | None:
        """The number of a text file's first line that has all these cells. DuckDB does not number lines."""
        if self._is_parquet(source):
            return None
        patterns = [re.compile(rf"(?<!\w){re.escape(cell)}(?!\w)") for cell in cells]
        with self._open_text(source) as text:
            for number, line in enumerate(text, 1):
                if cells[0] in line and all(pattern.search(line) for pattern in patterns):
                    return number
        return None

    def _is_parquet(self, source: Source) -> bool:
        with source.filesystem.open_input_stream(source.path, compression=None) as stream:
            return stream.read(4) == b"PAR1" or source.path.lower().endswith((".parquet", ".pq"))

    def _open_text(self, source: Source) -> io.TextIOWrapper:
        return io.TextIOWrapper(source.filesystem.open_input_stream(source.path), encoding=self.encoding)

    def _parquet(self, source: Source, local: Path) -> Relation:
        if source.is_local:
            local.symlink_to(source.path)
        else:
            with source.filesystem.open_input_file(source.path) as stream:
                stream.download(str(local), COPY_BYTES)
        return Relation(f"FROM read_parquet({self.database.path(local)}, hive_partitioning = false)")

    def _text(self, source: Source, local: Path) -> Relation | None:
        head = self._copy_as_utf8(source, local)
        if not head.strip():
            return None
        form, path = self._form_of(source, head), self.database.path(local)
        common = f"{path}, hive_partitioning = false, compression = 'none'"
        if form == "jsonl":
            return self._json_lines(source, common)
        common += f", auto_detect = false, max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES}"
        if form == "lists":
            self.has_seen_lists = True
            lines = f"read_csv({common}, header = false, sep = '\x01', quote = '', columns = {{'line': 'VARCHAR'}})"
            words = f"SELECT regexp_extract_all(line, '\\S+') AS words FROM {lines}"
            return Relation(f'SELECT words[1] AS "user", unnest(words[2:]) AS item FROM ({words})')
        found = layout.find_layout(head, str(source), self.named)
        quote, escape = layout.find_quoting(head, found.separator)
        types = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in found.names)
        table = (
            f"read_csv({common}, sep = {literal(found.separator)}, quote = '{quote}', escape = '{escape}', "
            f"new_line = '\\n', header = {found.has_header}, skip = {found.skip_lines}, columns = {{{types}}})"
        )
        filled = f"coalesce({', '.join(map(identifier, found.names))}) IS NOT NULL"
        return Relation(f"FROM {table} WHERE {filled}", found.has_header)

    def _form_of(self, source: Source, head: str) -> str:
        if re.match(r"\s*\[\s*\{", head):
            raise UserError(f"{source} is one JSON array; save it as JSON Lines, with one object a line")
        if 2 * len(re.findall(r'^ *\{ *"', head, re.MULTILINE)) >= len(re.findall(r"^ *\S", head, re.MULTILINE)):
            return "jsonl"
        lists = layout.is_lists(head, self.named)
        if self.options.format and layout.is_spaced(head):
            return self.options.format
        if lists is None and not self.has_seen_lists and self.options.columns.item is None:
            raise UserError(
                f"{source} could be a table or `user item item …` lines; add format=delimited or format=lists. "
                f"It begins: {' / '.join(line[:80] for line in head.splitlines()[:3])}"
            )
        return "lists" if lists or (lists is None and self.has_seen_lists) else "delimited"

    def _json_lines(self, source: Source, arguments: str) -> Relation:
        arguments += f", format = 'newline_delimited', maximum_object_size = {MAX_LINE_BYTES}"
        objects = f"read_json_objects({arguments})"
        found = self.database.rows(f"SELECT DISTINCT unnest(json_keys(json)) FROM {objects} ORDER BY ALL")
        if len(found) > MAX_COLUMNS:
            raise UserError(f"{source} has {len(found):,} different keys; the limit is {MAX_COLUMNS:,}")
        keys = [key for (key,) in found if key]
        if not keys or len({key.lower() for key in keys}) < len(keys):
            raise UserError(f"{source} needs keys that differ in more than case, and has {keys[:12]}")
        nested = self.database.rows(
            f"""SELECT DISTINCT key FROM (SELECT json AS line FROM {objects} LIMIT {HEAD_LINES}), json_each(line)
            WHERE type IN ('ARRAY', 'OBJECT')"""
        )
        types = ", ".join(f"{literal(key)}: '{'JSON' if (key,) in nested else 'VARCHAR'}'" for key in keys)
        return Relation(f"FROM read_json({arguments}, columns = {{{types}}})")

    def _copy_as_utf8(self, source: Source, local: Path) -> str:
        """Unpacks the file with plain line ends, and returns its first lines."""
        head, lines_before, pending = "", 0, ""
        with (
            self._open_text(source) as text,
            open(local, "w", encoding="utf-8", newline="") as copy,
        ):
            while block := text.read(MAX_LINE_CHARACTERS):
                # Only a line that crosses blocks can be longer than a block.
                if len(pending) + len(block.partition("\n")[0]) > MAX_LINE_CHARACTERS:
                    limit = f"{MAX_LINE_CHARACTERS:,} characters"
                    raise UserError(f"{source}, line {lines_before + 1}: longer than the limit of {limit}")
                if "\0" in block:
                    raise UnicodeError
                whole, newline, pending = (pending + block).rpartition("\n")
                copy.write(BLANK_LINE.sub("\n", f"\n{whole}{newline}")[1:])
                head = head if head.strip() else head + whole + newline
                lines_before += block.count("\n")
            copy.write(pending + "\n" if pending.strip() else "")
        if layout.is_cut_short(head.split("\n")[1:HEAD_LINES], pending):
            raise UserError(
                f"{source}, line {lines_before + 1}: the file ends in the middle of a time; it is truncated"
            )
        if lines_before <= HEAD_LINES and len(head) < MAX_LINE_CHARACTERS // 2:
            head += pending
        return "\n".join(head.split("\n")[:HEAD_LINES])


def _first_line_without_an_object(path: Path) -> int | None:
    """DuckDB's own line numbers for JSON are off by one."""
    with open(path, "rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip() and not isinstance(json.loads(line), dict):
                    return number
            except (ValueError, RecursionError):
                return number
    return None


def _explain(error: Exception, source: Source, local: Path) -> str:
    text = str(error).replace(str(local), source.relative)
    if line := re.search(r"CSV Error on Line: (\d+)", text):
        widths = re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text)
        more = "more" if widths and int(widths[2]) > int(widths[1]) else widths and widths[2]
        problem = f"expected {widths[1]} columns, found {more}" if widths else "a quote is not closed, or is misplaced"
        return f"{source}, line {line[1]}: {problem}"
    if re.search("(Malformed|transform).*JSON|JSON transform", text) and (
        number := _first_line_without_an_object(local)
    ):
        return f"{source}, line {number}: malformed JSON; each line must hold one object"
    return f"{source} cannot be read; it may be truncated or damaged: {first_line(Exception(text))}"
