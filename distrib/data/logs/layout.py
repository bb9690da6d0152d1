"""Where the table is in a text file: its separator, its width and its first line. DuckDB parses the rest.

DuckDB's sniffer is not asked for these. It knows neither `::` nor spaces, splits `1;2,5;3,5` at its commas, and makes
one column of a file that has one broken row.
"""

import csv
import io
from collections import Counter
from dataclasses import dataclass

from distrib.data.limits import MAX_COLUMNS, MAX_LINE_CHARACTERS
from distrib.data.logs import columns
from distrib.data.logs.names import is_time
from distrib.errors import UserError

SEPARATORS = ("\t", "::", ";", "|", ",", "\x01", " ")
MAX_TITLE_ROWS = 20
MIN_LINES_FOR_A_PATTERN = 10
# Stands in for a separator of two characters, which the csv module does not take.
UNIT_SEPARATOR = "\x1f"

_NumberedCells = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class TextLayout:
    separator: str
    names: list[str]
    has_header: bool
    skip_lines: int
    padded: list[bool]  # for each column, whether the spaces around its cells only lay the table out


def find_layout(head: str, name: str, named: list[str], quote: str, guesses_header: bool) -> TextLayout:
    """`head` is the file's first lines. A header has usual or `named` columns, or else may be guessed from its look."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_CHARACTERS))
    readings = {separator: _records(head, separator, quote) for separator in SEPARATORS if separator in head}
    headers = {separator: _header_place(records, named) for separator, records in readings.items()}
    with_header = [separator for separator, place in headers.items() if place is not None]
    separator = max(with_header or readings, key=lambda separator: _regularity(readings[separator]), default=None)
    if separator is None or not (with_header or _regularity(readings[separator])):
        raise UserError(f"{name} has one column; a log needs a user and an item, separated by , ; | :: tab or space")
    records, place = readings[separator], headers[separator]
    has_header = place is not None
    if place is None:
        place = _first_data_place(records, name)
        below = [cells for _, cells in records[place + 1 :]]
        has_header = guesses_header and columns.stands_apart(records[place][1], below)
    line, first = records[place]
    if len(first) > MAX_COLUMNS:
        raise UserError(f"{name} has {len(first):,} columns; the limit is {MAX_COLUMNS:,}")
    table = "\n".join(head.split("\n")[line:])
    is_spaced_out = table.count(separator) == table.count(f"{separator} ") or all(
        cell.startswith(" ") for _, cells in records[place:] for cell in cells[1:]
    )
    if len(separator) == 1 and is_spaced_out:
        separator += " "
    columns_cells = zip(*(cells for _, cells in records[place:] if len(cells) == len(first)), strict=True)
    padded = [
        all(cell.startswith(" ") for cell in cells) or (has_header and cells[0].endswith(" "))
        for cells in columns_cells
    ]
    names = _distinct(first) if has_header else [f"column{number + 1}" for number in range(len(first))]
    return TextLayout(separator, names, has_header, line, padded)


def is_spaced(head: str) -> bool:
    """Whether only spaces and tabs separate the cells."""
    return not any(separator in head for separator in SEPARATORS if not separator.isspace())


def is_aligned(head: str, found: TextLayout) -> bool:
    """Whether runs of spaces line the columns up, and do not stand around empty cells."""
    if not found.separator.isspace() or "\t" in found.separator:
        return False
    lines = [line for line in head.split("\n")[found.skip_lines :] if line]
    widths = {len(line.split(" ")) for line in lines}
    return any("" in line.split(" ") for line in (lines if len(widths) > 1 else lines[:1]))


def is_lists(head: str, named: list[str]) -> bool | None:
    """Whether the lines are `user item item …`. None if they could be that or a table."""
    if not is_spaced(head) or "\t" in head:
        return False
    records = [(0, cells) for line in head.split("\n") if (cells := line.split())]
    if not records or _header_place(records, named) is not None:
        return False
    widths = Counter(len(cells) for _, cells in records)
    one_line_a_user = len({cells[0] for _, cells in records}) == len(records)
    if len(widths) == 1:
        return None if one_line_a_user and max(widths) > 2 else False
    # A table with a few broken rows is not a file of lists.
    return one_line_a_user or max(widths.values()) < 0.75 * len(records)


def is_cut_short(lines: list[str], unfinished: str) -> bool:
    """Whether a last line with no line end stops inside the epoch time that ends every other line.

    Such a line still parses, as a time decades earlier.
    """

    def last_number(line: str) -> str:
        return line[len(line.rstrip("0123456789")) :]

    numbers = [last_number(line) for line in lines if line]
    lengths = {len(number) for number in numbers}
    if len(numbers) < MIN_LINES_FOR_A_PATTERN or len(lengths) > 1 or not all(map(is_time, numbers)):
        return False
    shortest = min(lengths)
    # Epoch times gained a digit in September 2001.
    return 0 < len(last := last_number(unfinished)) < shortest and not is_time(last)


def _records(head: str, separator: str, quote: str) -> _NumberedCells:
    """The rows that hold something, each with the number of lines before it."""
    if len(separator) > 1:
        head, separator = head.replace(separator, UNIT_SEPARATOR), UNIT_SEPARATOR
    reader, records, line = csv.reader(io.StringIO(head), delimiter=separator, quotechar=quote or None), [], 0
    for cells in reader:
        if "".join(cells).strip():
            records.append((line, cells))
        line = reader.line_num
    return records


def _usual_width(records: _NumberedCells) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in records if len(cells) > 1)
    return max(widths.items(), key=lambda pair: (pair[1], pair[0]), default=(0, 0))


def _regularity(records: _NumberedCells) -> int:
    return _usual_width(records)[1]


def _header_place(records: _NumberedCells, named: list[str]) -> int | None:
    width = _usual_width(records)[0]
    places = [place for place, (_, cells) in enumerate(records[:MAX_TITLE_ROWS]) if columns.is_header(cells, named)]
    # A title can mention users and items too, but it is seldom as wide as the table.
    return next((place for place in places if len(records[place][1]) == width), places[-1] if places else None)


def _first_data_place(records: _NumberedCells, name: str) -> int:
    """Skips titles: leading rows with one filled cell that reads as words."""
    width = _usual_width(records)[0]
    for place, (line, cells) in enumerate(records):
        filled = [cell for cell in cells if cell.strip()]
        is_words = len(filled) == 1 and any(map(str.isalpha, filled[0]))
        # pandas writes no name above its index.
        is_title = cells[0].startswith("#") or (is_words and cells != ["", *filled])
        if len(cells) == width and not (is_title and len(filled) == 1):
            return place
        if not is_title:
            raise UserError(f"{name}, line {line + 1}: expected {width} columns, found {len(cells)}")
    return 0


def _distinct(header: list[str]) -> list[str]:
    """Names that SQL can tell apart. RecBole's `:token` and `:float` are types, not part of a name."""
    names: dict[str, str] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip().strip('"').removesuffix(":token").removesuffix(":float") or f"column{number}"
        while name.lower() in names:
            name += "_"
        names[name.lower()] = name
    return list(names.values())
