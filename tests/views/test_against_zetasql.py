"""Hive's answer to a translation is ZetaSQL's answer to the query. BQ2HIVE_DRAWN_VIEWS sets how many are drawn."""

import os

import drawn_expressions
import pytest
import whole_queries
from view_rig import both_answers

ZONE = "America/Los_Angeles"
DRAWN = int(os.environ.get("BQ2HIVE_DRAWN_VIEWS", 24))
_AT_ONCE = 12
# Hive gives the rows of a plain SELECT by itself, and those of a job through its vectorised code.
_IN_A_JOB = " ORDER BY id LIMIT 1000"
pytestmark = [pytest.mark.hives("4.0", "3.1"), pytest.mark.long("3.1"), pytest.mark.timeout(900 + DRAWN)]


def wrong_among(rig, expressions, ending):
    wrong = {}
    for start in range(0, len(expressions), _AT_ONCE):
        batch = expressions[start : start + _AT_ONCE]
        items = ", ".join(f"{expression} AS c{number}" for number, expression in enumerate(batch))
        expected, found = both_answers(rig, f"SELECT id, {items} FROM d.t{ending}", ZONE)
        assert len(expected) == len(found) == len(drawn_expressions.hard_rows())
        for ours, theirs in zip(expected, found, strict=True):
            wrong |= {e: (ours[0], a, b) for e, a, b in zip(batch, ours[1:], theirs[1:], strict=True) if a != b}
    return wrong


@pytest.mark.parametrize(
    "ending", [pytest.param("", marks=pytest.mark.long, id="fetched"), pytest.param(_IN_A_JOB, id="job")]
)
def test_every_rule_and_drawn_expressions_on_hard_values(rig, ending):
    rig.load("t", drawn_expressions.COLUMNS, drawn_expressions.hard_rows())
    rig.publish(site={"readers": ["hive"]})
    assert wrong_among(rig, drawn_expressions.every_form() + drawn_expressions.drawn(1, DRAWN), ending) == {}


def test_every_form_of_query(rig):
    for name, (columns, rows) in whole_queries.TABLES.items():
        rig.load(name, columns, rows)
    rig.publish()
    answers = {name: both_answers(rig, sql, ZONE, as_a_view=True) for name, sql in whole_queries.QUERIES.items()}
    assert all(expected for expected, _ in answers.values())
    assert {name: pair for name, pair in answers.items() if pair[0] != pair[1]} == {}
