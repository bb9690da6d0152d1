"""`where=` and `items_where=` read their row, and nothing else."""

import pytest
from log_files import csv_text, read, sample_rows, unread, write

from distrib.data.expressions import row_expression
from distrib.errors import UserError


def nested(pattern, times):
    return "title" if not times else pattern.format(nested(pattern, times - 1))


@pytest.mark.parametrize(
    "sql",
    [
        "price BETWEEN 1 AND 2 AND title ILIKE '%a%' AND NOT adult",
        "replace(replace(trim(lower(price)), '$', ''), ',', '.')::DOUBLE < 20",
        "len([tag FOR tag IN tags IF tag.lower() = 'sale']) > 0 OR details->>'$.size' = 'M'",
        "lpad(id::VARCHAR, 8, '0') IN (" + ", ".join(f"'{id:08}'" for id in range(5000)) + ")",
        "CASE brand WHEN 'a' THEN 0.5 ELSE ln(1 + greatest(margin, 0)) END" + " + 0.1 * stock" * 30,
        "hash(user_id) % 10 = 0 AND date_diff('day', day::DATE, DATE '2024-01-01') < 7",
    ],
    ids=lambda sql: sql[:12],
)
def test_an_ordinary_expression_is_allowed(sql):
    assert row_expression(sql, "where")


@pytest.mark.parametrize(
    "sql, cause",
    [
        ("id IN (FROM 'other.csv')", "has a subquery"),
        ("(WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n FROM t) SELECT count(*) FROM t) > 0", "has a subquery"),
        ("list_filter(tags, lambda tag: EXISTS (SELECT 1)) = []", "has a subquery"),
        ("row_number() OVER () < 5", "has a window"),
        ("len(RANGE(10000000000)) > 0", "calls range"),
        ("sleep_ms(1000000) IS NULL", "calls sleep_ms"),
        ("len(repeat(title, 1000000000)) > 0", "any size"),
        ("len(title.rpad(price::INT, 'x')) > 0", "any size"),
        (nested("replace({}, 'a', 'aaaaaaaaaa')", 9), "any size"),
        (nested("hex({})", 40), "any size"),
        (nested("list_transform(tags, lambda tag: {})", 8), "any size"),
        ("true; SELECT 1", "is not an SQL condition"),
    ],
    ids=lambda sql: sql[:16],
)
def test_an_expression_that_leaves_its_row_or_has_no_bound_is_refused(sql, cause):
    with pytest.raises(UserError, match=f"^where=.*{cause}"):
        row_expression(sql, "where")


def test_a_log_s_condition_reads_no_other_file(tmp_path):
    log, other = write(tmp_path / "log.csv", csv_text(sample_rows())), write(tmp_path / "other.csv", "id\nu1\n")
    assert "has a subquery" in unread(log, f"where=user_id IN (FROM read_csv('{other}'))")
    assert set(read(log, "where=user_id IN ('u1')")[1].user_id) == {"u1"}
