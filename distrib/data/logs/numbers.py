"""Numbers as spreadsheets and ledgers write them: 1,200.50 or 1.200,50, $12, and (3) or 3- for a negative one."""

from distrib.data.database import Database

_SPACES = " \u00a0\u202f"
_SIGNS = f"$€£¥₹%{_SPACES}"
AMOUNT = rf"[{_SIGNS}]*[-−(]?[{_SIGNS}]*[0-9]([0-9,.]|[{_SPACES}][0-9]{{3}})*([eE][-+]?[0-9]+)?[-)]?[{_SIGNS}]*"


def decimal_mark(database: Database, rows: str, text: str) -> str:
    """A comma if some cell shows it to be one, or if every cell has one, as thousands would not."""
    shows = r"(^|[^0-9,])0,|,([0-9]{1,2}|[0-9]{4,})($|[^0-9])|[.][0-9]{3},"
    filled = f"nullif(trim({text}), '')"
    is_comma = f"bool_or(regexp_matches({text}, '{shows}')) OR bool_and(regexp_full_match({filled}, '-?[0-9]+,[0-9]+'))"
    return "," if database.value(f"SELECT {is_comma} FROM {rows}") else "."


def number_from(text: str, mark: str) -> str:
    """SQL for the DOUBLE that `text` spells; NULL if none."""
    bare = f"regexp_replace(replace({text}, '−', '-'), '[{_SIGNS}'']', '', 'g')"
    signed = f"regexp_replace({bare}, '^[(](.*)[)]$|^(.*)-$', '-\\1\\2')"
    ungrouped = f"regexp_replace({signed}, '[{'.' if mark == ',' else ','}]([0-9]{{3}})\\b', '\\1', 'g')"
    spelt = f"TRY_CAST(replace({ungrouped}, ',', '.') AS DOUBLE)"
    return spelt if mark == "," else f"coalesce(TRY_CAST({text} AS DOUBLE), {spelt})"
