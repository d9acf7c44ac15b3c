"""What the translator refuses, and what it makes of the manifest. No server is needed."""

import json
import re
from dataclasses import replace
from pathlib import Path

import drawn_expressions
import pytest
import whole_queries

from bq2hive.core.config.manifest import Entry
from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import Routine, SourceTable, TableName
from bq2hive.core.plan.layout import build_layout
from bq2hive.core.plan.views import as_laid_out
from bq2hive.core.views import syntax
from bq2hive.core.views.lineage import may_read
from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rules import RULES
from bq2hive.core.views.rules.aggregates import AGGREGATES, WINDOW_FUNCTIONS
from bq2hive.core.views.sources import Part, relation_of
from bq2hive.core.views.translate import Surroundings, translate
from bq2hive.sandbox.loading import parse_fields

from rig import command

NAME = TableName("p", "d", "t")
COLUMNS = "id INT64, email STRING, f FLOAT64, ts TIMESTAMP, bank STRUCT<iban STRING, name STRING>"
TABLE = SourceTable.from_api(NAME, parse_fields(COLUMNS))
FUNCTIONS = {
    "in_js": Routine(NAME._replace(table="in_js"), False, (), "", ""),
    "nearby": Routine(NAME._replace(table="nearby"), True, (("x", "FLOAT64"),), "", "ST_GEOGPOINT(x, x)"),
}


def translation(sql, columns="x STRING", hive_version=4, **entry):
    in_hive = as_laid_out(Target("db", "t"), build_layout(TABLE, Entry(source="d.t", **entry), {}), None)
    relation = relation_of("t", TABLE.fields, [Part(in_hive, "t")])
    view = replace(SourceTable.from_api(NAME, parse_fields(columns)), view_sql=sql)
    around = Surroundings(lambda name: relation, lambda name: FUNCTIONS[name.table], "UTC", hive_version)
    return translate(view, view.fields, {}, around)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("SOUNDEX(email)", "the function SOUNDEX"),  # Hive has one of that name
        ("CAST(f AS STRING)", "CAST from FLOAT64 to STRING"),
        ("CAST(id AS STRING FORMAT '999')", "999"),
        ("REGEXP_EXTRACT(email, email)", "no literal"),
        (r"REGEXP_EXTRACT(email, r'\C')", r"`\C` in a regular expression"),
        ("FORMAT_TIMESTAMP('%c', ts)", "%c in a format"),
        ("STRING(ts, 'PST')", "time zone PST"),
        ("CAST(id | 1 & 2 AS STRING)", "needs brackets"),
        ("d.in_js()", "not a scalar function in SQL"),
        ("d.nearby(f)", "ST_GEOGPOINT"),
        ("(SELECT MAX(email) FROM d.t u WHERE u.id = t.id GROUP BY f)", "in a correlated subquery"),
        ("id", "is STRING in BigQuery and would be INT64"),
    ],
)
def test_a_refusal_names_the_construct_and_its_line(expression, words):
    with pytest.raises(Untranslatable, match=re.escape(words)) as refusal:
        translation(f"SELECT\n\n{expression} AS x\nFROM d.t")
    assert refusal.value.line == (None if expression == "id" else 3)


@pytest.mark.parametrize(
    "ending",
    [
        "TABLESAMPLE SYSTEM (10 PERCENT)",
        "FOR SYSTEM_TIME AS OF CURRENT_TIMESTAMP()",
        "GROUP BY ROLLUP (email)",
        "UNPIVOT (v FOR k IN (id))",
        "UNION ALL BY NAME SELECT email FROM d.t",
    ],
)
def test_no_clause_is_passed_over(ending):
    with pytest.raises(Untranslatable):
        translation(f"SELECT email FROM d.t {ending}")


def test_whether_a_struct_is_null_is_asked_only_of_hive_4():
    sql = "SELECT email FROM d.t WHERE bank IS NULL"
    assert "`bank` IS NULL" in translation(sql).sql
    with pytest.raises(Untranslatable, match=r"before 4\.0"):
        translation(sql, hive_version=3)


def test_what_a_table_withholds_or_keeps_as_text_is_passed_along_and_never_computed_with():
    entry = {"mask": {"id": "hash"}, "exclude": ["email", "bank.iban"], "types": {"ts": "string"}}
    made = translation("SELECT a.* FROM d.t a JOIN d.t b USING (id)", COLUMNS, **entry)
    assert {column.name: column.hive_type() for column in made.columns} == {
        "id": "string",
        "f": "double",
        "ts": "string",
        "bank": "struct<name:string>",
    }
    assert made.masks == {"id": "hash"}
    for condition in ("id = 7", "email IS NULL", "bank.iban = ''", "ts > '2024-01-01'", "LENGTH(id) > 0"):
        with pytest.raises(Untranslatable):
            translation(f"SELECT 'x' FROM d.t WHERE {condition}", **entry)


def test_every_rule_is_held_against_zetasql():
    tested = " ".join([*drawn_expressions.every_form(), *whole_queries.QUERIES.values()])
    as_operators = {"IS_NOT_DISTINCT_FROM", "IS_NULL", "OFFSET", "ORDINAL"}
    elsewhere = {"CURRENT_DATE", "CURRENT_DATETIME", "CURRENT_TIMESTAMP", "MIN_BY", "MAX_BY"}  # the last two as HAVING
    names = [{name.removesuffix("_IGNORE_NULLS") for name in r.names} for r in (*RULES, *AGGREGATES, *WINDOW_FUNCTIONS)]
    untested = [one for one in names if not any(re.search(rf"(?<!\w){re.escape(name)}[ (]", tested) for name in one)]
    assert set().union(*untested) <= as_operators | elsewhere


def test_the_page_lists_every_function():
    page = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/views.md").read_text()))
    first_names = {rule.names[0] for rule in (*RULES, *AGGREGATES, *WINDOW_FUNCTIONS)}
    internal = {"IS_NOT_DISTINCT_FROM", "IS_NULL", "FIRST_VALUE_IGNORE_NULLS", "LAST_VALUE_IGNORE_NULLS"}
    assert {name for name in first_names if name[0].isalpha()} - internal - page == set()


@pytest.mark.parametrize(
    ("sql", "reads"),
    [
        ("SELECT id, COUNT(*), bank.name FROM d.t GROUP BY 1, 3", False),
        ("WITH a AS (SELECT * EXCEPT (bank) FROM d.t) SELECT * FROM a", False),
        ("SELECT id FROM d.t WHERE bank.iban = ''", True),
        ("SELECT x.bank FROM d.t x", True),
        ("SELECT TO_JSON_STRING(x) FROM d.t x", True),
        ("SELECT x.* FROM d.t x", True),
        ("SELECT id FROM d.some_function(1)", True),
    ],
)
def test_whether_a_view_may_read_a_guarded_field(sql, reads):
    assert may_read([(syntax.parse(sql), "p")], NAME, "bank.iban") == reads


def test_ddl_translates_a_saved_view(tmp_path):
    (folder := tmp_path / "p/shop").mkdir(parents=True)
    view = {"type": "VIEW", "schema": {"fields": parse_fields("Größe INT64")}}
    (folder / "v.json").write_text(json.dumps(view | {"view": {"query": "SELECT id + 1 FROM shop.t"}}))
    assert "shop.t" in command("ddl", folder / "v.json", "--view").stdout
    (folder / "t.json").write_text(json.dumps(parse_fields(COLUMNS)))
    done = command("ddl", folder / "v.json", "--view")
    assert done.returncode == 0 and "(`id` + 1L) AS `grosse`\nFROM `shop`.`t`" in done.stdout, done.stdout + done.stderr
