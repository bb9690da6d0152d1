"""What each column of a catalogue holds, and the SQL that turns its cells into tokens."""

import html
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from distrib.console import logger
from distrib.data.catalog.catalog import ID
from distrib.data.database import identifier, literal
from distrib.data.logs import names
from distrib.data.logs.cells import AMOUNT, CURRENCIES, decimal_mark, number_from
from distrib.data.logs.relation import NUMERIC, Relation
from distrib.errors import UserError

SAMPLED_CELLS, FEW_CELLS = 2000, 10
COMMAS = (",", "，", "、")
SEPARATORS = ("|", ";", "；", ">", "^", *COMMAS)
# A number is in one of a few wide bins and one of many narrow ones, so that near numbers share the first.
BINS = (4, 16)
# This many columns such as emb_0, emb_1, … are one vector.
MIN_VECTOR_COLUMNS = 8
# Numbers under these names are labels, which are not near each other.
LABEL = re.compile(
    rf"\b({'|'.join(sorted(names.CODE_WORDS))}|category|cat|brand|type|group|class|genre|department|aisle|zip"
    r"|seller|store|shop|vendor|author|artist|publisher|colou?r)$"
)
PRICE = re.compile(r"price|cost|preis|prix|precio|prezzo")
NAME_COLUMNS = [
    {"title", "name", *(noun + word for noun in names.ITEMS for word in ("title", "name"))},
    {"headline", "label", "displayname", "description", "desc"},
]
# A word after a number, or a currency's letters before one. Only before a price may they be any letters.
_UNIT = r"(?<=[0-9])\s?[^\W\d]{1,8}\.?$|^([A-Z]{1,3}(?=[$¥])|Rs\.?|Rp|kr\.?|[A-Z]{3}(?= [0-9']+[.,])"
_UNITS = {False: re.compile(f"{_UNIT})"), True: re.compile(rf"{_UNIT}|[^\W\d]{{1,3}}[./]?(?= ?[0-9]))")}
_COMPANY = re.compile(r"(?i), ?(inc|ltd|llc|corp|co)\.?$")
_FLAT_LIST = re.compile(r"[^[(]*\[[0-9]*\]")
_UNSPACED = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_FLOAT = r"[-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?"
_NUMBERS = re.compile(rf"[\[(]?\s*{_FLOAT}\.?(?:[\s,;|]+{_FLOAT}\.?)+\s*[\])]?")


@dataclass
class Field:
    columns: list[str]  # several only for a vector
    kind: str  # category, list, text, number or vector
    separator: str = ""  # of a list that is written as text, or of the decimals in a column that is stored as numbers
    edges: list[list[float]] = field(default_factory=list)  # of a number's bins
    unit: str = ""  # what a number is written with, such as USD

    @property
    def name(self) -> str:
        return self.columns[0]

    def tokens(self, sql_type: str) -> str:
        """SQL for the list of a cell's tokens."""
        column = identifier(self.name)
        text = f"lower(trim({column}::VARCHAR))"
        if self.kind == "number":
            number = f"{column}::DOUBLE"
            bins = [
                f"'{size}:' || len(list_filter({edges}::DOUBLE[], lambda _edge: _edge <= {number}))"
                for size, edges in zip(BINS, self.edges, strict=True)
            ]
            return f"CASE WHEN isfinite({number}) THEN [{', '.join(bins)}] END"
        if self.kind == "text":
            # Chinese and Japanese have no spaces, so each character is a word. Tags and entities are not words.
            text = f"regexp_replace(nfc_normalize({text}), '</?[a-z][^<>]*>|&#?[a-z0-9]+;', ' ', 'g')"
            text = f"regexp_replace({text}, '([\\p{{Han}}\\p{{Hiragana}}\\p{{Katakana}}])', ' \\1 ', 'g')"
            words = f"regexp_extract_all({text}, '[\\pL\\pN\\pM]+')"
            # Thai has none either, and its letters mean nothing alone, so every three are a word.
            triples = "[_run[_at:_at + 2] FOR _at IN range(1, length(_run) - 1)]"
            runs = f"regexp_extract_all({column}::VARCHAR, '{_UNSPACED}{{4,200}}')"
            return f"{words} || flatten([{triples} FOR _run IN {runs}])"
        if self.kind == "list":
            parts = f"{column}::VARCHAR[]" if _FLAT_LIST.fullmatch(sql_type) else self._parts()
            return f"list_transform({parts}, lambda part: lower(trim(part, ' ''\"')))"
        return f"[regexp_replace({text}, '^(-?[0-9]+)[.]0$', '\\1')]"

    def stored(self, sql_type: str) -> str | None:
        """SQL for the column in its one type, where it has another."""
        text = f"{identifier(self.name)}::VARCHAR"
        if self.kind == "list":
            return None if _FLAT_LIST.fullmatch(sql_type) else self._parts()
        if (self.kind == "number" or self.separator) and not NUMERIC.match(sql_type):
            return number_from(f"replace({text}, {literal(self.unit)}, '')", self.separator or ".")
        return None

    def _parts(self) -> str:
        text = f"replace(coalesce({identifier(self.name)}::VARCHAR, ''), '&amp;', '&')"
        splits = literal(re.escape(self.separator) if self.separator else r"[,\[\]{}]")
        unquoted = """regexp_replace(trim(_part), '^[''"](.*)[''"]$', '\\1')"""
        trimmed = f"[{unquoted} FOR _part IN regexp_split_to_array({text}, {splits})]"
        return f"list_filter({trimmed}, lambda _part: _part <> '')"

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


def find_fields(rows: Relation, columns: list[str], given: dict[str, str]) -> list[Field]:
    """What the columns that could describe an item hold, judged from `rows` alone. `given` is `catalog_kinds=`."""
    kinds, numbered = {name: rows.kinds[name] for name in columns}, defaultdict(list)
    for name, kind in kinds.items():
        if name[-1:].isdecimal() and NUMERIC.match(kind) and given.get(name, "vector") == "vector":
            numbered[name.rstrip("0123456789")].append(name)
    floats = [own for own in numbered.values() if sum("INT" not in kinds[name] for name in own) >= MIN_VECTOR_COLUMNS]
    fields = [Field(own, "vector") for own in floats]
    spread = {name for each in fields for name in each.columns}
    for name, kind in kinds.items():
        wanted = None if given.get(name) == "none" else given.get(name)
        if name in spread or (kind.startswith(("TIME", "DATE", "INTERVAL")) and not wanted):
            continue
        if wanted == "vector" or (not wanted and re.fullmatch(r"(FLOAT|DOUBLE)\[[0-9]*\]", kind)):
            fields.append(Field([name], "vector"))
        elif (cells := _sampled(rows, name)) and (found := _field_of(name, kind, cells, wanted)):
            if found.separator and found.kind != "list" and not NUMERIC.match(kind):
                found.separator = decimal_mark(rows, f"{identifier(name)}::VARCHAR")
            fields.append(found)
    return fields


def store_as_judged(rows: Relation, table: str, fields: list[Field], is_later: bool = False) -> dict[str, int]:
    """Turns a table's text into numbers and lists. Returns how many cells of each column are unreadable."""
    changed, dropped = [], {}
    for each in (each for each in fields if each.name in rows.kinds and each.stored(rows.kinds[each.name])):
        text = f"trim({identifier(each.name)}::VARCHAR)"
        if each.kind != "list" and is_later:
            unit = each.unit or _unit_of(each.name, _sampled(rows, each.name))
            each = Field(each.columns, "number", decimal_mark(rows, text, each.separator), unit=unit)
        changed.append(f"{(cell := each.stored(rows.kinds[each.name]))} AS {identifier(each.name)}")
        if each.kind == "list":
            continue
        filled = rows.over(f"SELECT {text} AS text, {cell} AS number FROM {table}")
        is_odd = f"number IS NULL AND lower(text) NOT IN {names.BLANK_CELLS}"
        read, odd, example = filled.row(f"count(number), countif({is_odd}), min(text) FILTER ({is_odd})")
        if odd:
            problem = f"{odd:,} cells of {each.name!r}, such as {example[:60]!r}, are no numbers"
            if odd > max(read, FEW_CELLS) and (is_later or not read):
                raise UserError(f"{rows.name}: {problem}, and the column is one of numbers")
            logger.info(f"Note: {problem} and count as empty")
            dropped[f"unreadable_{each.name}"] = odd
    if changed:
        rows.database.replace(table, f"SELECT * REPLACE ({', '.join(changed)}) FROM {table}")
    return dropped


def find_edges(rows: Relation, name: str) -> list[list[float]]:
    numbers = f"FROM (SELECT {identifier(name)}::DOUBLE AS value FROM ({rows.query})) WHERE isfinite(value)"
    values, quantiles = rows.database.table(numbers)[0].to_numpy(), (np.arange(1, size) / size for size in BINS)
    return [np.unique(np.quantile(values, each, method="lower")).tolist() if len(values) else [] for each in quantiles]


def name_column(kinds: dict[str, str], fields: list[Field]) -> str | None:
    texts = [name for name, kind in kinds.items() if kind == "VARCHAR"]
    found = names.best_named(texts, NAME_COLUMNS) or [each.name for each in fields if each.kind == "text"]
    return next((name for name in found if name in texts), None)


def _sampled(rows: Relation, name: str) -> list[str]:
    column, order = identifier(name), f"md5_number({ID})"
    sampled = f"SELECT {column} FROM ({rows.query}) WHERE {column} IS NOT NULL ORDER BY {order} LIMIT {SAMPLED_CELLS}"
    cells = rows.database.rows(f"SELECT trim({column}::VARCHAR) FROM ({sampled})")
    return [html.unescape(cell) for (cell,) in cells if cell.lower() not in (*names.BLANKS, "[]")]


def _unit_of(name: str, cells: list[str]) -> str:
    pattern, numbers = _UNITS[names.says(PRICE, name)], [cell for cell in cells if re.search(r"\d", cell)]
    units = Counter(found[0].strip() if (found := pattern.search(cell)) else "" for cell in numbers)
    return next((unit for unit, count in units.most_common(1) if count >= 0.9 * len(numbers)), "")


def _field_of(name: str, sql_type: str, cells: list[str], wanted: str | None) -> Field | None:
    words, distinct, unit = names.words_of(name), set(cells), _unit_of(name, cells)
    amounts = {cell for cell in distinct if re.fullmatch(AMOUNT, cell.replace(unit, ""))}
    unit = unit or "".join(re.findall(f"[{CURRENCIES}]", "".join(sorted(amounts)))[:1])
    is_money = re.search(f"[{CURRENCIES}]|^[A-Z]{{3}}$", unit)
    # A price may well be "Free" for many items, but in few ways, or "From $5" for some.
    others, is_mostly = distinct - amounts, names.mostly(amounts.__contains__, cells, 0.5)
    is_few = len(others) <= len(amounts) * (1 if is_money else is_mostly / 3) and not re.search(r"\d", "".join(others))
    is_amount = is_few or (is_money and is_mostly) or names.mostly(amounts.__contains__, cells)
    is_bracketed = "[" in sql_type or names.mostly(re.compile(r"\[.*\]|\{.*\}", re.DOTALL).fullmatch, cells)
    if wanted:
        mark = next((mark for mark in (*SEPARATORS, "/") if mark in "".join(cells)), " ")
        separator = {"number": ".", "list": "" if is_bracketed else mark}.get(wanted, "")
        return Field([name], wanted, separator, unit=unit)
    if not is_amount and names.mostly(_NUMBERS.fullmatch, cells, 0.5):
        _, count = Counter(len(re.findall(_FLOAT, cell)) for cell in cells).most_common(1)[0]
        is_named = bool({"vector", "vec", "embedding", "embeddings", "emb"} & set(words))
        if is_named or (count >= 0.9 * len(cells) and any("." in cell for cell in cells)):
            return Field([name], "vector")
    parts = [part for cell in cells for part in cell.split(",")]
    if names.mostly(re.compile(r"(https?|s3)://\S").search, cells) and (is_bracketed or _mean_words(parts) < 1.5):
        return None
    if is_bracketed:
        is_record = names.mostly(re.compile("""["']:""").search, cells, 0.5)
        return Field([name], "list" if _mean_words(parts) <= 4 and not is_record else "text")
    if is_amount and not names.says(LABEL, name):
        if names.mostly(lambda cell: names.is_time(cell) or names.COMPACT_DATE.fullmatch(cell), cells):
            return None
        kind = "number" if len(amounts) > BINS[-1] else "category"
        has_cents = re.search(r"\d[.,]\d\d\b", " ".join(amounts))
        return Field([name], kind, "." if is_money or has_cents or kind == "number" else "", unit=unit)
    if is_amount or names.mostly(names.DATE.fullmatch, cells):
        return Field([name], "category") if is_amount else None
    is_name = bool(names.best_named([name], NAME_COLUMNS))
    for separator in () if is_name or re.search("</[a-z]+>", "".join(cells)) else SEPARATORS:
        parts = [part.strip() for cell in cells for part in cell.split(separator)]
        # The parts of a list are short, and come again in other company.
        is_list = (
            sum(separator in _COMPANY.sub("", cell) for cell in cells) >= 0.1 * len(cells) and _mean_words(parts) <= 4
        )
        if is_list and (separator not in COMMAS or 2 * len(set(parts)) < len(parts)):
            return Field([name], "list", separator)
    is_wordy = _mean_words(cells) >= 1.5 or re.search(
        "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u4e00-\u9fff]", "".join(cells)
    )
    is_bag = any(word.endswith("seq") or word in ("tags", "genres", "keywords", "class") for word in words)
    return Field([name], "text" if is_wordy and (is_name or is_bag or 2 * len(distinct) > len(cells)) else "category")


def _mean_words(cells: list[str]) -> float:
    return sum(len(cell.split()) for cell in cells) / len(cells)
