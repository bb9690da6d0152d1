"""Input files, in any supported form, as relations that DuckDB can query. Every kind of input is opened here."""

import codecs
import io
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from distrib.data.database import Database, identifier, literal
from distrib.data.limits import MAX_COLUMNS, MAX_LINE_CHARACTERS, READ_BYTES
from distrib.data.logs import columns, layout
from distrib.data.logs.quoting import NO_QUOTE, Delimited, TextCopy, quote_character
from distrib.data.logs.relation import Relation
from distrib.data.logs.selecting import selected
from distrib.data.logs.sources import COMPRESSIONS, Source
from distrib.data.logs.unclear import Unclear
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError, first_line

TABLE = "the table"
HEAD_LINES = 1000
MAX_LINE_BYTES = 4 * MAX_LINE_CHARACTERS
MAX_OBJECT_BYTES = 1 << 24
BLANK_LINE = re.compile(r"\n[ \t]+(?=\n)")
EMPTY_LINE = re.compile(r"\n(?=\n)")
JSON_ARRAY = re.compile(r'\s*\[\s*([{"]|[0-9]+\s*[,\]])')
OTHER_FORMS = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".xz", ".7z", ".pkl", ".npy", ".npz", ".orc", ".avro")


class Reader:
    """Opens the files of one log in turn."""

    def __init__(self, database: Database, options: SplitOptions, encoding_key: str = "encoding") -> None:
        self.database = database
        self.options = options
        # A catalogue's question must not change how the log's ids are read.
        self._encoding_key, self._named_encoding = encoding_key, getattr(options, encoding_key) or options.encoding
        self.named = columns.given_names(options.columns)
        self.guesses_header = True
        # A catalogue's `item tag tag …` line is one row.
        self.joins_lists = False
        # Says of a text file's first lines whether they have columns at all.
        self.is_table: Callable[[list[str]], bool] = lambda _: True
        self.quote = quote_character(options.quote)
        # The options that the files so far have decided.
        self.settled: dict[str, str] = {}
        try:
            codec = codecs.lookup(self._named_encoding).name
            "".encode(codec)
        except LookupError as error:
            given = f"{encoding_key}={self._named_encoding}"
            raise UserError(f"{given} is not a text encoding such as utf-16 or cp1252") from error
        self.encoding = "utf-8-sig" if codec == "utf-8" else codec

    @contextmanager
    def open(self, source: Source | pa.Table) -> Iterator[Relation | None]:
        """Yields None for an empty text file. A parser's error inside the block is reported against `source`."""
        if isinstance(source, pa.Table):
            self.database.connection.register("in_memory", source)
            yield Relation(self.database, TABLE, "FROM in_memory") if len(source) else None
            return
        name = source.location.name.lower()
        if Path(name).suffix in COMPRESSIONS:
            name = name.rpartition(".")[0]
        if name.endswith(OTHER_FORMS):
            raise UserError(f"{source}: cannot read {Path(name).suffix} files; unpack it, or save it as CSV or Parquet")
        local = self.database.scratch / "input"
        try:
            relation = self._parquet(source, local) if self._is_parquet(source) else self._text(source, local)
            yield relation and _with_partition(relation, source)
        except UnicodeError as error:
            # UTF-16 begins with two bytes that no other text does.
            is_wide = getattr(error, "object", b"\xff\xfe").startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            likely = [each for each in ("utf-8", "cp1252", "utf-16") if each != self._named_encoding]
            likely.sort(key=lambda each: (each == "utf-16") != is_wide)
            is_shared = bool(self.options.catalog) and self._encoding_key == "encoding"
            hint = "if the catalogue is UTF-8, add catalog_encoding=utf-8 too" * is_shared
            choices = [f"{self._encoding_key}={each}" for each in likely]
            raise Unclear(f"{source} is not {self._named_encoding} text", *choices, hint=hint) from error
        except (OSError, pa.ArrowException, duckdb.Error) as error:
            raise _explain(error, source, local) from error
        finally:
            local.unlink(missing_ok=True)

    def together(
        self, sources: Sequence[Source | pa.Table], name: str, key: str, sql: str | None, if_it_fits: bool = False
    ) -> Relation | None:
        """The rows of all these files, with their columns matched by name, or what the query `sql` makes of them."""
        folder = Path(tempfile.mkdtemp(dir=self.database.scratch))
        for number, source in enumerate(sources):
            with self.open(source) as relation:
                if relation and relation.sample:
                    self.database.run(f"COPY ({relation.query}) TO {literal(folder / f'{number:09}.parquet')}")
        if not any(folder.iterdir()):
            return None
        relation = Relation(self.database, name, f"FROM {self.database.parquet(folder, '/*.parquet', by_name=True)}")
        return selected(relation, folder, key, sql, if_it_fits) if sql else relation

    def line_with(self, source: Source, cells: Sequence[str]) -> int | None:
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
        if source.location.name.lower().endswith((".parquet", ".pq")):
            return source.size > 0
        with source.location.open("rb") as file:
            return file.read(4) == b"PAR1"

    @contextmanager
    def _open_text(self, source: Source) -> Iterator[io.TextIOWrapper]:
        compression = COMPRESSIONS.get(source.location.suffix.lower())
        with source.location.open("rb") as file:
            stream = pa.input_stream(file, compression=compression, buffer_size=min(READ_BYTES, source.size + 1))
            with io.TextIOWrapper(stream, encoding=self.encoding) as text:
                yield text

    def _parquet(self, source: Source, local: Path) -> Relation:
        if isinstance(source.location, Path):
            local.symlink_to(source.location)
        else:
            with source.location.open("rb") as remote, open(local, "wb") as file:
                shutil.copyfileobj(remote, file, READ_BYTES)
        # Spark's INT96 is an instant, which DuckDB takes for a time on the wall.
        instants = [
            f"timezone('UTC', {identifier(column.name)}) AS {identifier(column.name)}"
            for column in pq.read_metadata(local).schema
            if column.physical_type == "INT96" and column.path == column.name
        ]
        replaced = f"REPLACE ({', '.join(instants)})" if instants else ""
        return Relation(self.database, str(source), f"SELECT * {replaced} FROM {self.database.parquet(local)}")

    def _text(self, source: Source, local: Path) -> Relation | None:
        copy, name = self._copy_as_utf8(source, local), str(source)
        if not copy.head.strip():
            return None
        form, path = self._form_of(source, copy.head), self.database.path(local)
        common = f"{path}, hive_partitioning = false, compression = 'none'"
        if form not in ("delimited", "lists", "lines"):
            return self._json(source, f"{common}, format = '{form}'")
        common += f", max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES}"
        lines = f"""FROM read_csv({common}, auto_detect = false, header = false, sep = '\x01', quote = '',
            columns = {{'line': 'VARCHAR'}})"""
        if form == "lines":
            return Relation(self.database, name, lines)
        if form == "lists":
            self.settled["format"] = "lists"
            cells = "AS id, words[2:] AS tags" if self.joins_lists else "AS user, unnest(words[2:]) AS item"
            words = f"SELECT regexp_extract_all(line, '\\S+') AS words {lines}"
            return Relation(self.database, name, f"SELECT words[1] {cells} FROM ({words})")
        found = layout.find_layout(copy.head, name, self.named, self.quote, self.guesses_header)
        if layout.is_aligned(copy.head, found):
            copy = self._copy_as_utf8(source, local, closes_up=True)
            found = layout.find_layout(copy.head, name, self.named, self.quote, self.guesses_header)
        _blank_out(local, found.skip_lines)
        table = Delimited(self.database, name, common, found, copy)
        quote = self.quote if self.options.quote else table.find_quote()
        if not quote:
            self.settled["quote"] = NO_QUOTE
        return Relation(self.database, name, table.query(quote))

    def _form_of(self, source: Source, head: str) -> str:
        """`delimited`, `lists`, `lines`, or DuckDB's name for a form of JSON."""
        lines = [line for line in head.split("\n") if line.strip()]
        if JSON_ARRAY.match(head) or lines[0].strip() == "{":
            return "array" if JSON_ARRAY.match(head) else "unstructured"
        if 2 * len(re.findall(r"""^ *\{ *u?["']""", head, re.MULTILINE)) >= len(lines):
            return "newline_delimited"
        if not self.is_table(lines):
            return "lines"
        lists = layout.is_lists(head, self.named)
        if self.options.format and layout.is_spaced(head):
            return self.options.format
        has_seen_lists = self.joins_lists or self.settled.get("format") == "lists"
        if lists is None and not has_seen_lists and self.options.columns.item is None:
            problem = f"{source} could be a table or `user item item …` lines"
            raise Unclear(problem, "format=delimited", "format=lists", hint=f"it begins {lines[0][:80]!r}")
        return "lists" if lists or (lists is None and has_seen_lists) else "delimited"

    def _json(self, source: Source, arguments: str) -> Relation:
        arguments += f", maximum_object_size = {MAX_OBJECT_BYTES}"
        objects = f"read_json_objects({arguments})"
        found = self.database.rows(f"SELECT DISTINCT unnest(json_keys(json)) FROM {objects} ORDER BY ALL")
        if len(found) > MAX_COLUMNS:
            raise UserError(f"{source} has {len(found):,} different keys; the limit is {MAX_COLUMNS:,}")
        if not found and "'array'" in arguments:
            return Relation(self.database, str(source), f"SELECT json ->> '$' AS id FROM {objects}")
        keys = [key for (key,) in found if key]
        if not keys or len({key.lower() for key in keys}) < len(keys):
            raise UserError(f"{source} needs keys that differ in more than case, and has {keys[:12]}")
        nested = self.database.rows(
            f"""SELECT DISTINCT key FROM (SELECT json AS line FROM {objects} LIMIT {HEAD_LINES}), json_each(line)
            WHERE type IN ('ARRAY', 'OBJECT')"""
        )
        types = ", ".join(f"{literal(key)}: '{'JSON' if (key,) in nested else 'VARCHAR'}'" for key in keys)
        return Relation(self.database, str(source), f"FROM read_json({arguments}, columns = {{{types}}})")

    def _copy_as_utf8(self, source: Source, local: Path, closes_up: bool = False) -> TextCopy:
        """Unpacks the file with plain line ends. With `closes_up`, one space stands for each run of them."""
        copy, lines_before, pending, is_array = TextCopy(), 0, "", False

        def write(lines: str) -> None:
            if closes_up:
                lines = re.sub(r'(?m)("[^"\n]*")|^ +| +$|( ) +', r"\1\2", lines)
            lines = BLANK_LINE.sub("\n", f"\n{lines}")
            file.write(lines[1:])
            copy.filled_lines += lines.count("\n") - 1 - len(EMPTY_LINE.findall(lines))
            copy.has_quote |= '"' in lines
            copy.has_backslashed_quote |= '\\"' in lines
            if len(copy.head) < MAX_LINE_CHARACTERS // 2 or not copy.head.strip():
                copy.head += lines[1:]

        with self._open_text(source) as text, open(local, "w", encoding="utf-8", newline="") as file:
            while block := text.read(MAX_LINE_CHARACTERS):
                # An array is often one line, and DuckDB limits each of its objects.
                if is_array := is_array or (not file.tell() and not pending and bool(JSON_ARRAY.match(block))):
                    file.write(block)
                    copy.head = "[{"
                    continue
                # Only a line that crosses blocks can be longer than a block.
                if len(pending) + len(block.partition("\n")[0]) > MAX_LINE_CHARACTERS:
                    limit = f"{MAX_LINE_CHARACTERS:,} characters"
                    raise UserError(f"{source}, line {lines_before + 1}: longer than the limit of {limit}")
                # UTF-16 without its mark is valid UTF-8, with a NUL beside each letter.
                if not lines_before and 4 * block.count("\0") > len(block):
                    raise UnicodeError
                whole, newline, pending = (pending + block).rpartition("\n")
                write(whole + newline)
                lines_before += block.count("\n")
            if layout.is_cut_short(copy.head.split("\n", HEAD_LINES)[1:HEAD_LINES], pending):
                problem = "the file ends in the middle of a time; it is truncated"
                raise UserError(f"{source}, line {lines_before + 1}: {problem}")
            write(pending + "\n" if pending.strip() else "")
        copy.head = "\n".join(copy.head.split("\n", HEAD_LINES)[:HEAD_LINES])
        return copy


def _with_partition(relation: Relation, source: Source) -> Relation:
    """Adds the columns that the file's Hive folders stand for."""
    own = {name.lower() for name in relation.kinds}
    added = {key: value for key, value in source.partition.items() if key.lower() not in own and relation.has_header}
    cells = "".join(f", {literal(value)}::VARCHAR AS {identifier(key)}" for key, value in added.items())
    return relation.over(f"SELECT *{cells} FROM ({relation.query})") if added else relation


def _blank_out(path: Path, num_lines: int) -> None:
    """Overwrites the titles, in which DuckDB would take two lines between quotes for one."""
    with open(path, "r+b") as file:
        titles = b"".join(file.readline() for _ in range(num_lines))
        file.seek(0)
        file.write(re.sub(rb"[^\n]", b"x", titles))


def _first_broken_line(path: Path) -> int | None:
    """DuckDB's own line numbers for JSON are off by one."""
    with open(path, "rb") as lines:
        for number, line in enumerate(() if re.match(rb"\s*(\[|\{\s*\n)", lines.peek()) else lines, 1):
            try:
                if line.strip() and not isinstance(json.loads(line), dict):
                    return number
            except (ValueError, RecursionError):
                return number
    return None


def _explain(error: Exception, source: Source, local: Path) -> UserError:
    text = str(error).replace(str(local), source.relative)
    if line := re.search(r"CSV Error on Line: (\d+)", text):
        if widths := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
            found = "more" if int(widths[2]) > int(widths[1]) else widths[2]
            return UserError(f"{source}, line {line[1]}: expected {widths[1]} columns, found {found}")
        problem = f"{source}, line {line[1]}: a quote is not closed, or is misplaced"
        return Unclear(problem, "quote=none", hint="if quotes are part of the text; otherwise mend that line")
    if re.search("(Malformed|transform).*JSON|JSON transform", text) and (number := _first_broken_line(local)):
        return UserError(f"{source}, line {number}: malformed JSON; this is not JSON Lines, with one object a line")
    cause = first_line(Exception(text))
    if "AWS Error" in text:
        return UserError(f"S3 did not deliver {source}: {cause}")
    if isinstance(error, duckdb.OutOfMemoryException) or getattr(error, "errno", None) or "No space left" in text:
        return UserError(f"cannot read {source}: {cause}")
    return UserError(f"{source} cannot be read; it may be truncated or damaged: {cause}")
