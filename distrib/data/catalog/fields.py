"""What each column of a catalogue holds, and the SQL that turns its cells into tokens."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from distrib.data.database import Database, identifier, literal
from distrib.data.logs import names
from distrib.data.logs.names import CODE_WORDS
from distrib.data.logs.numbers import AMOUNT, decimal_mark, number_from
from distrib.data.logs.relation import NUMERIC

Kind = Literal["category", "list", "text", "number", "vector"]

SAMPLED_CELLS = 2000
SEPARATORS = ("|", ";", ">", "^", ",")
# A number is in one of a few wide bins and one of many narrow ones, so that near numbers share the first.
BINS = (4, 16)
# This many columns such as emb_0, emb_1, … are one vector.
MIN_VECTOR_COLUMNS = 8
# Numbers under these names are labels, which are not near each other.
LABEL_WORDS = CODE_WORDS | {"category", "cat", "brand", "type", "group", "class", "genre", "department", "aisle", "zip"}
LABEL_WORDS |= {"seller", "store", "shop", "vendor", "author", "artist", "publisher", "color", "colour"}
NAME_COLUMNS = [
    {"title", "name", *(noun + word for noun in names.ITEMS for word in ("title", "name"))},
    {"headline", "label", "displayname", "description", "desc"},
]
# What users did with an item by the day of the export, and so after any cut.
OUTCOMES = re.compile(
    r"\b(sales|sold|purchases|orders|revenue|views|clicks|plays|likes|votes?|ratings?|reviews?|stars|score|rank"
    r"|popular(ity)?|best ?sellers?|trending|downloads|stock|inventory|(also|frequently) \w+|related|ctr)\b"
    r"|\b(view|click|play|like|order|purchase|sale|interaction) (count|total|rate)\b"
)
_FLOAT = r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?"
_NUMBERS = re.compile(rf"[\[(]?\s*{_FLOAT}\.?(?:[\s,;|]+{_FLOAT}\.?)+\s*[\])]?")


@dataclass
class Field:
    columns: list[str]  # several only for a vector
    kind: Kind
    separator: str = ""  # of a list that is written as text, or of a number's decimals
    edges: list[list[float]] = field(default_factory=list)  # of a number's bins

    @property
    def name(self) -> str:
        return self.columns[0]

    def tokens(self, sql_type: str) -> str:
        """SQL for the list of a cell's tokens."""
        column = identifier(self.name)
        text = f"lower(trim({column}::VARCHAR))"
        if self.kind == "number":
            number = self.number(sql_type)
            bins = [
                f"'{size}:' || len(list_filter({edges}::DOUBLE[], lambda _edge: _edge <= {number}))"
                for size, edges in zip(BINS, self.edges, strict=True)
            ]
            return f"CASE WHEN isfinite({number}) THEN [{', '.join(bins)}] END"
        if self.kind == "text":
            # Chinese and Japanese have no spaces, so each character is a word. Tags and entities are not words.
            text = f"regexp_replace(nfc_normalize({text}), '</?[a-z][^<>]*>|&#?[a-z0-9]+;', ' ', 'g')"
            text = f"regexp_replace({text}, '([\\p{{Han}}\\p{{Hiragana}}\\p{{Katakana}}])', ' \\1 ', 'g')"
            return f"regexp_extract_all({text}, '[\\pL\\pN\\pM]+')"
        if self.kind == "list":
            parts = f"{column}::VARCHAR[]"
            if sql_type.count("[") != 1:
                splits = literal(re.escape(self.separator or ",") + r"|[\[\]{}]")
                parts = f"regexp_split_to_array({text}, {splits})"
            return f"list_transform({parts}, lambda part: lower(trim(part, ' ''\"')))"
        return f"[regexp_replace({text}, '^(-?[0-9]+)[.]0$', '\\1')]"

    def number(self, sql_type: str) -> str:
        column = identifier(self.name)
        return f"{column}::DOUBLE" if NUMERIC.match(sql_type) else number_from(f"{column}::VARCHAR", self.separator)

    def vector(self, sql_type: str) -> str:
        """SQL for a cell's numbers as FLOAT[], with NULL for any that is none."""
        if len(self.columns) > 1:
            cells = [identifier(name) for name in self.columns]
            numbers = ", ".join(f"TRY_CAST({cell} AS FLOAT)" for cell in cells)
            return f"CASE WHEN {' OR '.join(f'{cell} IS NOT NULL' for cell in cells)} THEN [{numbers}] END"
        column = identifier(self.name)
        if "[" not in sql_type:
            column = f"regexp_extract_all({column}::VARCHAR, '[^\\s,;|()\\[\\]]+')"
        return f"CASE WHEN len({column}) > 0 THEN TRY_CAST({column} AS FLOAT[]) END"


def find_fields(database: Database, rows: str, kinds: dict[str, str], order: str) -> list[Field]:
    """The columns that describe an item, judged from `rows` alone."""
    numbered = defaultdict(list)
    for name, kind in kinds.items():
        if (match := re.fullmatch(r"(.*?)[0-9]+", name)) and NUMERIC.match(kind):
            numbered[match[1]].append(name)
    fields = [
        Field(columns, "vector")
        for columns in numbered.values()
        if sum("INT" not in kinds[name] for name in columns) >= MIN_VECTOR_COLUMNS
    ]
    spread = {name for each in fields for name in each.columns}
    for name, kind in kinds.items():
        if name in spread or kind.startswith(("TIME", "DATE", "INTERVAL")) or is_outcome(name):
            continue
        if re.fullmatch(r"(FLOAT|DOUBLE)\[[0-9]*\]", kind):
            fields.append(Field([name], "vector"))
            continue
        column = identifier(name)
        cell = f"trim({column}::VARCHAR)"
        blanks = ", ".join(map(literal, [*names.BLANKS, "[]"]))
        sampled = f"SELECT {column} FROM {rows} WHERE {column} IS NOT NULL ORDER BY {order} LIMIT {SAMPLED_CELLS}"
        cells = [
            text for (text,) in database.rows(f"SELECT {cell} FROM ({sampled}) WHERE lower({cell}) NOT IN ({blanks})")
        ]
        if cells and (found := _field_of(name, kind, cells)):
            if found.kind == "number":
                found.separator = "." if NUMERIC.match(kind) else decimal_mark(database, rows, cell)
                found.edges = _edges(database, rows, found.number(kind))
            fields.append(found)
    return fields


def is_outcome(name: str) -> bool:
    return bool(OUTCOMES.search(" ".join(names.words_of(name))))


def name_column(kinds: dict[str, str], fields: list[Field]) -> str | None:
    texts = [name for name, kind in kinds.items() if kind == "VARCHAR"]
    found = names.best_named(texts, NAME_COLUMNS) or [each.name for each in fields if each.kind == "text"]
    return next((name for name in found if name in texts), None)


def _field_of(name: str, sql_type: str, cells: list[str]) -> Field | None:
    words, distinct = names.words_of(name), len(set(cells))
    is_amount = names.mostly(re.compile(AMOUNT).fullmatch, cells)
    if not is_amount and names.mostly(_NUMBERS.fullmatch, cells, 0.5):
        _, count = Counter(len(re.findall(_FLOAT, cell)) for cell in cells).most_common(1)[0]
        is_named = bool({"vector", "vec", "embedding", "embeddings", "emb"} & set(words))
        if is_named or (count >= 0.9 * len(cells) and any("." in cell for cell in cells)):
            return Field([name], "vector")
    if "[" in sql_type or names.mostly(re.compile(r"\[.*\]|\{.*\}", re.DOTALL).fullmatch, cells):
        parts = [part for cell in cells for part in cell.split(",")]
        return Field([name], "list" if _mean_words(parts) <= 4 else "text")
    if is_amount:
        is_code = LABEL_WORDS.intersection(words[-1:])
        if not is_code and names.mostly(lambda cell: names.is_time(cell) or names.COMPACT_DATE.fullmatch(cell), cells):
            return None
        return Field([name], "category" if is_code or distinct <= BINS[-1] else "number")
    if names.mostly(names.DATE.fullmatch, cells) or names.mostly(re.compile(r"(https?|s3)://\S+").fullmatch, cells):
        return None
    is_name = bool(names.best_named([name], NAME_COLUMNS))
    for separator in () if is_name else SEPARATORS:
        parts = [part.strip() for cell in cells for part in cell.split(separator)]
        # The parts of a list are short, and come again in other company.
        is_list = sum(separator in cell for cell in cells) >= 0.1 * len(cells) and _mean_words(parts) <= 4
        if is_list and (separator != "," or 2 * len(set(parts)) < len(parts)):
            return Field([name], "list", separator)
    is_wordy = _mean_words(cells) >= 1.5 or any(re.search("[\u3040-\u30ff\u4e00-\u9fff]", cell) for cell in cells)
    is_bag = any(word.endswith("seq") or word in ("tags", "genres", "keywords", "class") for word in words)
    return Field([name], "text" if is_wordy and (is_name or is_bag or 2 * distinct > len(cells)) else "category")


def _mean_words(cells: list[str]) -> float:
    return sum(len(cell.split()) for cell in cells) / len(cells)


def _edges(database: Database, rows: str, number: str) -> list[list[float]]:
    values = database.table(f"FROM (SELECT {number} AS value FROM {rows}) WHERE isfinite(value)")[0].to_numpy()
    quantiles = (np.arange(1, size) / size for size in BINS)
    return [np.unique(np.quantile(values, each, method="lower")).tolist() if len(values) else [] for each in quantiles]
