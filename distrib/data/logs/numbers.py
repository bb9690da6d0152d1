"""Numbers as spreadsheets and ledgers write them: 1,200.50 or 1.200,50, $12, and (3) or 3- for a negative one."""

from distrib.data.database import Database

_SPACES = " \u00a0\u202f"
CURRENCIES = "$¢£¥฿₠-₿＄￥"
_SIGNS = f"{CURRENCIES}%+{_SPACES}"
AMOUNT = rf"[{_SIGNS}]*[-−(]?[{_SIGNS}]*[0-9]([0-9,.]|[{_SPACES}][0-9]{{3}})*([eE][-+]?[0-9]+)?[-)]?[{_SIGNS}]*"


def decimal_mark(database: Database, rows: str, text: str, usual: str = ".") -> str:
    """A comma if some cell shows it to be one, or if every cell has one, as thousands would not."""
    comma, point = (rf"(^|[^0-9,.])0{mark}|{mark}([0-9]{{1,2}}|[0-9]{{4,}})($|[^0-9,.])" for mark in (",", "[.]"))
    tests = [f"bool_or(regexp_matches({text}, '{shows}'))" for shows in (f"{comma}|[.][0-9]{{3}}[,.][0-9]", point)]
    tests[0] += f" OR bool_and(regexp_full_match(nullif(trim({text}), ''), '-?[0-9]+,[0-9]+'))"
    is_comma, is_point = database.row(f"SELECT {', '.join(tests)} FROM {rows}")
    return "," if is_comma else "." if is_point else usual


def number_from(text: str, mark: str) -> str:
    """SQL for the DOUBLE that `text` spells; NULL if none."""
    bare = f"regexp_replace(replace({text}, '−', '-'), '[{_SIGNS}'']', '', 'g')"
    signed = f"regexp_replace({bare}, '^[(](.*)[)]$|^(.*)-$', '-\\1\\2')"
    if mark == ",":
        return f"TRY_CAST(replace(regexp_replace({signed}, '[.]([0-9]{{3}})\\b', '\\1', 'g'), ',', '.') AS DOUBLE)"
    return f"coalesce(TRY_CAST({text} AS DOUBLE), TRY_CAST(replace({signed}, ',', '') AS DOUBLE))"
