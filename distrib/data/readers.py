"""One input file, in any supported form, as a relation that DuckDB can query."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa
from pyarrow import fs

from distrib.data import columns, layout
from distrib.data.database import Database, first_line, identifier, literal
from distrib.data.limits import MAX_LINE_CHARACTERS
from distrib.data.prepare_options import SplitOptions
from distrib.data.sources import COMPRESSIONS, Source
from distrib.errors import UserError

HEAD_LINES = 1000
MAX_LINE_BYTES = 4 * MAX_LINE_CHARACTERS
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
            with source.filesystem.open_input_stream(source.path) as stream:
                is_parquet = stream.read(4) == b"PAR1" or name.endswith((".parquet", ".pq"))
            if self.options.format == "parquet" or (self.options.format is None and is_parquet):
                yield self._parquet(source, local)
            else:
                yield self._text(source, local)
        except UnicodeError as error:
            advice = "add its encoding, such as encoding=cp1252 or encoding=utf-16"
            raise UserError(f"{source} is not {self.options.encoding} text; {advice}") from error
        except (OSError, pa.ArrowException, duckdb.Error) as error:
            raise UserError(_explain(error, source, local)) from error
        finally:
            local.unlink(missing_ok=True)

    def _parquet(self, source: Source, local: Path) -> Relation:
        if source.is_local:
            local.symlink_to(source.path)
        else:
            fs.copy_files(
                source.path,
                str(local),
                source_filesystem=source.filesystem,
                destination_filesystem=fs.LocalFileSystem(),
            )
        return Relation(f"FROM read_parquet({self.database.path(local)}, hive_partitioning = false)")

    def _text(self, source: Source, local: Path) -> Relation | None:
        head = self._copy_as_utf8(source, local)
        if not head.strip():
            return None
        form, path = self.options.format or self._form_of(source, head), self.database.path(local)
        common = f"{path}, hive_partitioning = false, compression = 'none'"
        if form == "jsonl":
            return self._json_lines(common)
        common += f", auto_detect = false, max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES}"
        if form == "lists":
            self.has_seen_lists = True
            lines = f"read_csv({common}, header = false, sep = '\x01', quote = '', columns = {{'line': 'VARCHAR'}})"
            words = f"SELECT regexp_extract_all(line, '\\S+') AS words FROM {lines}"
            return Relation(f'SELECT words[1] AS "user", unnest(words[2:]) AS item FROM ({words})')
        found = layout.find_layout(head, str(source), self.named)
        types = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in found.names)
        table = (
            f"read_csv({common}, sep = {literal(found.separator)}, quote = '\"', escape = '\"', new_line = '\\n', "
            f"header = {found.has_header}, skip = {found.skip_lines}, columns = {{{types}}})"
        )
        filled = " OR ".join(f"{identifier(name)} IS NOT NULL" for name in found.names[:64])
        return Relation(f"FROM {table} WHERE {filled}", found.has_header)

    def _form_of(self, source: Source, head: str) -> str:
        if re.match(r'\s*\{\s*"', head):
            return "jsonl"
        if re.match(r"\s*\[\s*\{", head):
            raise UserError(f"{source} is one JSON array; save it as JSON Lines, with one object a line")
        lists = layout.is_lists(head, self.named)
        if lists is None and not self.has_seen_lists and self.options.columns.item is None:
            raise UserError(
                f"{source} could be a table or `user item item …` lines; add format=delimited or format=lists. "
                f"It begins: {' / '.join(line[:80] for line in head.splitlines()[:3])}"
            )
        return "lists" if lists or (lists is None and self.has_seen_lists) else "delimited"

    def _json_lines(self, arguments: str) -> Relation:
        arguments += f", format = 'newline_delimited', maximum_object_size = {MAX_LINE_BYTES}"
        keys = self.database.rows(f"SELECT DISTINCT unnest(json_keys(json)) FROM read_json_objects({arguments})")
        types = ", ".join(f"{literal(key)}: 'VARCHAR'" for (key,) in sorted(keys))
        return Relation(f"FROM read_json({arguments}, columns = {{{types}}})")

    def _copy_as_utf8(self, source: Source, local: Path) -> str:
        """Unpacks the file with plain line ends, and returns its first lines."""
        head, lines_before, pending = "", 0, ""
        with (
            io.TextIOWrapper(source.filesystem.open_input_stream(source.path), encoding=self.encoding) as text,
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
                copy.write(whole + newline)
                head = head if head.strip() else head + whole + newline
                lines_before += block.count("\n")
            copy.write(pending + "\n")
        if lines_before <= HEAD_LINES and len(head) < MAX_LINE_CHARACTERS // 2:
            head += pending
        return "\n".join(head.split("\n")[:HEAD_LINES])


def _explain(error: Exception, source: Source, local: Path) -> str:
    text = str(error).replace(str(local), source.relative)
    if line := re.search(r"CSV Error on Line: (\d+)", text):
        widths = re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text)
        more = "more" if widths and int(widths[2]) > int(widths[1]) else widths and widths[2]
        problem = f"expected {widths[1]} columns, found {more}" if widths else "a quote is not closed, or is misplaced"
        return f"{source}, line {line[1]}: {problem}"
    if line := re.search(r"Malformed JSON.* in line (\d+): (.*?)\.", text):
        return f"{source}, line {line[1]}: malformed JSON ({line[2]})"
    return f"{source} cannot be read; it may be truncated or damaged: {first_line(Exception(text))}"
