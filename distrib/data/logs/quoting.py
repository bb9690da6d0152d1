"""How a delimited file is quoted. DuckDB's parser tries the readings on the whole file, since a sample misleads."""

from dataclasses import dataclass

import duckdb

from distrib.data.database import Database, identifier, literal
from distrib.data.logs.layout import TextLayout
from distrib.data.logs.unclear import Unclear
from distrib.errors import UserError

NO_QUOTE = "none"
# Programs that write these separators seldom quote.
SELDOM_QUOTED = ("\t", "::", "\x01")
# A quoted cell with this many lines that are as wide as the table has swallowed them.
SWALLOWED_LINES = 8


@dataclass
class TextCopy:
    """A text file, unpacked, and what was seen of it on the way."""

    head: str = ""
    filled_lines: int = 0
    has_quote: bool = False
    has_backslashed_quote: bool = False


def quote_character(option: str | None) -> str:
    if option not in (None, NO_QUOTE) and (len(option.encode()) != 1 or option.isalnum() or option.isspace()):
        raise UserError(f"quote={option} is not one punctuation mark, or none")
    return "" if option == NO_QUOTE else option or '"'


@dataclass
class Delimited:
    database: Database
    name: str
    arguments: str  # for `read_csv`: the path and the limits
    layout: TextLayout
    copy: TextCopy

    def query(self, quote: str) -> str:
        names = list(map(identifier, self.layout.names))
        cells = [
            f"trim({name}) AS {name}" if padded else name
            for name, padded in zip(names, self.layout.padded, strict=True)
        ]
        return f"SELECT {', '.join(cells)} FROM {self._table(quote)} WHERE coalesce({', '.join(names)}) IS NOT NULL"

    def find_quote(self) -> str:
        """`"`, or nothing where quotes are part of the text."""
        if not self.copy.has_quote:
            return '"'
        lines_before = sum(map(bool, self.copy.head.split("\n")[: self.layout.skip_lines + self.layout.has_header]))
        rows = self._count('"')
        if rows == self.copy.filled_lines - lines_before:
            return '"'
        is_plain = self._count("") is not None
        # A misplaced quote in the header leaves no rows, and no error.
        if not rows:
            # Otherwise the quoted reading fails again, and is reported with its line.
            return "" if is_plain and self.layout.separator in SELDOM_QUOTED and not self._quotes_cells() else '"'
        in_header = next((name for name in self.layout.names if is_plain and "\n" in name), None)
        if cell := in_header or self._cell_of_several_lines(0 if is_plain else SWALLOWED_LINES):
            raise Unclear(
                f"{self.name}: {cell[:40]!r} could begin one quoted cell of {cell.count(chr(10)) + 1:,} lines, "
                "or be a stray quote before that many rows",
                "quote=none",
                "quote='\"'",
                hint="the first reads every line as a row",
            )
        return '"'

    def _table(self, quote: str) -> str:
        layout, escape = self.layout, quote
        dialect = (
            f"{self.arguments}, sep = {literal(layout.separator)}, quote = {literal(quote)}, new_line = '\\n', "
            f"header = {layout.has_header}, skip = {layout.skip_lines}"
        )
        if quote == '"' and self.copy.has_backslashed_quote:
            # Spark escapes with a backslash.
            sniffed = f"sniff_csv({dialect}, all_varchar = true, sample_size = -1, ignore_errors = true)"
            escape = "\\" if self.database.value(f"SELECT Escape FROM {sniffed}") == "\\" else quote
        types = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in layout.names)
        return f"read_csv({dialect}, escape = {literal(escape)}, auto_detect = false, columns = {{{types}}})"

    def _count(self, quote: str) -> int | None:
        """The rows of one reading; None if the file cannot be read that way."""
        try:
            return self.database.value(f"SELECT count(*) FROM {self._table(quote)}")
        except duckdb.InvalidInputException:
            return None

    def _quotes_cells(self) -> bool:
        """Whether the file's writer quotes as a rule, so that the others would be read with their quotes."""
        lines = [line.split(self.layout.separator) for line in self.copy.head.split("\n")[self.layout.skip_lines :]]
        quoted = [any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells) for cells in lines]
        return 2 * sum(quoted) > len(quoted)

    def _cell_of_several_lines(self, whole_rows: int) -> str | None:
        """One in which at least `whole_rows` lines are as wide as the table, and nearly all are if that is not 0."""
        width, separator, quoted = len(self.layout.names), literal(self.layout.separator), self._table('"')
        cells = f"SELECT unnest([{', '.join(map(identifier, self.layout.names))}]) AS cell FROM {quoted}"
        wide = f"len([line FOR line IN lines IF len(string_split(line, {separator})) = {width}])"
        found = self.database.rows(
            f"""SELECT cell FROM (SELECT cell, string_split(cell, chr(10)) AS lines FROM ({cells})
                WHERE contains(cell, chr(10)))
            WHERE {f"{wide} >= greatest({whole_rows}, 0.9 * (len(lines) - 2))" if whole_rows else "true"} LIMIT 1"""
        )
        return found[0][0] if found else None
