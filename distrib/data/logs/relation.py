"""A file's rows, or a table's, as DuckDB can query them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distrib.data.database import Database, identifier
from distrib.data.logs.names import UNNAMED, plain
from distrib.errors import UserError

SAMPLE_ROWS = 1000
# The largest whole number up to which a float type holds them all.
EXACT_FLOATS = {"FLOAT": 2**24, "DOUBLE": 2**53}
NESTED = re.compile(r".*\]$|STRUCT|MAP|UNION|JSON")
NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT$|U?INTEGER$|FLOAT$|DOUBLE$|DECIMAL[^[]*$")

Cells = Sequence[Sequence[str | None]]


@dataclass
class Relation:
    """Text forms yield text, so that no id is ever read as a number."""

    database: Database
    name: str  # for messages
    query: str

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Each column's type."""
        described = self.database.connection.sql(self.query)
        return dict(zip(described.columns, map(str, described.types), strict=True))

    @property
    def flat(self) -> list[str]:
        """The columns that hold no lists or records."""
        return [name for name, kind in self.kinds.items() if not NESTED.match(kind)]

    @property
    def has_header(self) -> bool:
        return not all(map(UNNAMED.fullmatch, self.kinds))

    @property
    def listed(self) -> str:
        """The columns, for a message."""
        return ", ".join(repr(name[:40])[1:-1] for name in list(self.kinds)[:40])

    @cached_property
    def sample(self) -> Cells:
        return self.database.rows(f"SELECT COLUMNS(*)::VARCHAR FROM ({self.query}) LIMIT {SAMPLE_ROWS}")

    def over(self, query: str) -> "Relation":
        return Relation(self.database, self.name, query)

    def row(self, *aggregates: str) -> tuple[Any, ...]:
        return self.database.row(f"SELECT {', '.join(aggregates)} FROM ({self.query}) AS source")

    def varies_within(self, name: str, other: str) -> bool:
        """Whether two sampled rows that agree in the other column differ in this one."""
        own, key = map(list(self.kinds).index, (name, other))
        return len({(row[key], row[own]) for row in self.sample}) > len({row[key] for row in self.sample})

    def sampled(self, name: str) -> list[str]:
        return filled_cells(self.sample, list(self.kinds).index(name))

    def find(self, name: str) -> str | None:
        """The one column that has this name in any spelling, or this number."""
        own = list(self.kinds)
        matches = [name] if name in own else [other for other in own if plain(other) == plain(name)]
        if not matches and name.isdecimal() and 1 <= int(name) <= len(own):
            matches = [own[int(name) - 1]]
        return matches[0] if len(matches) == 1 else None

    def named(self, key: str, name: str) -> str:
        """The column that the option `key` names."""
        if (found := self.find(name)) is None:
            raise UserError(f"{self.name}: there is no column {name!r} for {key}= among {self.listed}")
        return found

    def spelt(self, name: str) -> str:
        """A column, or `none`, as an option names it without quotes."""
        word = re.sub(r"\W+", "_", name)
        is_clear = name not in self.kinds or (self.has_header and self.find(word) == name)
        return word if is_clear else str(list(self.kinds).index(name) + 1)

    def text(self, name: str) -> str:
        """SQL for a column of ids or events, as the program that wrote them would spell them."""
        column, kind = identifier(name), self.kinds[name]
        if NESTED.match(kind):
            raise UserError(f"{self.name}: {name!r} holds lists or records, not ids; select= can take them apart")
        if kind == "BLOB":
            # Impala, Hive and older writers do not mark their strings as text.
            self._refuse_any(name, f"{column} IS NOT NULL AND TRY(decode({column})) IS NULL", "bytes", "are not UTF-8")
            return f"decode({column})"
        if kind in EXACT_FLOATS:
            # pandas turns integer ids into floats when one is missing.
            inexact = f"NOT isnan({column}) AND ({column} <> trunc({column}) OR abs({column}) >= {EXACT_FLOATS[kind]})"
            self._refuse_any(name, inexact, "floats", "cannot be exact ids")
            return f"TRY_CAST({column} AS BIGINT)::VARCHAR"
        if kind.startswith("DECIMAL"):
            # Warehouses export integers with a scale, as 7.0000000000.
            return f"regexp_replace(regexp_replace({column}::VARCHAR, '^[.]0+$', '0'), '[.]0+$', '')"
        return f"{column}::VARCHAR"

    def _refuse_any(self, name: str, condition: str, what: str, why: str) -> None:
        query = f"SELECT {identifier(name)} FROM ({self.query}) WHERE {condition} LIMIT 1"
        for (value,) in self.database.rows(query):
            raise UserError(f"{self.name}: {name!r} holds {what} such as {value!r:.60}, which {why}; save it as text")


def filled_cells(rows: Cells, place: int) -> list[str]:
    return [cell.strip() for row in rows if place < len(row) and (cell := row[place]) and cell.strip()]
