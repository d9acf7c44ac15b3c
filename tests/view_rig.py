"""Runs one GoogleSQL query twice: in ZetaSQL on given rows, and translated in Hive on default settings."""

from bq2hive.core.model.names import Target
from bq2hive.core.model.schema import SourceTable, TableName
from bq2hive.core.model.types import to_columns
from bq2hive.core.values.shaping import shape
from bq2hive.core.views.sources import InHive, Part, relation_of
from bq2hive.core.views.translate import Surroundings, translate
from bq2hive.sandbox.bigquery import zetasql
from bq2hive.sandbox.bigquery.store import Store
from bq2hive.steps.check.views import as_compared, from_hive


def translated(sql, fields, tables, database="d", zone="UTC", hive_version=4, functions={}):  # noqa: B006
    """`tables` has the fields of each `d.NAME`."""

    def relation(name):
        columns = to_columns(tables[name.table], {}, {})
        in_hive = InHive(Target(database, name.table), columns, frozenset(column.name for column in columns))
        return relation_of(name.table, tables[name.table], [Part(in_hive, name.table)])

    view = SourceTable(TableName("p", "d", "v"), tuple(fields), view_sql=sql)
    return translate(view, fields, {}, Surroundings(relation, functions.get, zone, hive_version))


def both_answers(rig, sql, zone, as_a_view=False):
    """Each as sorted rows. No proof stands between the translation and the comparison."""
    stored = {version.name.table: version for version in Store(rig.root).tables("sandbox", rig.db)}
    tables = {name: version.table.fields for name, version in stored.items()}
    fields, rows = zetasql.evaluate(sql, lambda name: (tables[name[2:]], stored[name[2:]].rows()), zone)
    made = translated(sql, fields, tables, rig.db, zone, int(rig.hive[0]))
    columns = made.columns
    expected = [tuple(as_compared(c, row[c.name]) for c in columns) for row in shape(rows, columns).to_pylist()]
    names = ", ".join(f"`{column.name}`" for column in columns)
    found = rig.sql(
        *([f"CREATE OR REPLACE VIEW v AS {made.sql}", f"SELECT {names} FROM v"] if as_a_view else [made.sql])
    )
    return sorted(expected, key=repr), sorted((tuple(map(from_hive, columns, row)) for row in found), key=repr)
