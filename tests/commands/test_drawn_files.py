"""Seeded files from four writers, imported and registered. BQ2HIVE_DRAWN_FILES is a range of seeds, as 0-300."""

import io
import os
from collections import Counter
from functools import cache

import pyarrow as pa
import pytest
from drawn_files import WRITERS, comparable, draw, rebuilt, written

from bq2hive.commands.cataloguing import register
from bq2hive.commands.importing import Import, import_files
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.model.names import Target
from bq2hive.core.model.types import to_columns
from bq2hive.core.values.arrow_fields import fields_from_arrow, plain_schema
from bq2hive.core.values.shaping import shape
from bq2hive.sandbox import analyst
from bq2hive.steps.extract.opening import open_file

SEEDS = range(*map(int, os.environ.get("BQ2HIVE_DRAWN_FILES", "0-12").split("-")))
HIVES = ("2.3", "3.1", "4.0")


def test_every_drawn_value_is_read_as_it_was_written(tmp_path):
    for seed in range(400):
        drawn = draw(seed, [writer for writer in WRITERS if not writer.startswith("spark")])
        file = open_file(io.BytesIO(written(drawn, tmp_path)))
        columns = to_columns(fields_from_arrow(plain_schema(file.schema)), {}, {})
        found = [row for batch in file.plain_batches() for row in shape(pa.table(batch), columns).to_pylist()]
        assert comparable(found) == comparable(drawn.rows), f"seed {seed}, {drawn}"


@pytest.fixture
def spark(tmp_path):
    @cache
    def session():
        from pyspark.sql import SparkSession

        settings = {"spark.ui.enabled": "false", "spark.sql.warehouse.dir": str(tmp_path / "warehouse")}
        settings |= {"spark.driver.bindAddress": "127.0.0.1", "spark.driver.host": "127.0.0.1"}
        settings |= {"spark.sql.session.timeZone": "UTC"}
        settings |= {"spark.driver.extraJavaOptions": "-Duser.timezone=UTC -XX:TieredStopAtLevel=1"}
        return SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()

    yield session
    if session.cache_info().currsize:
        session().stop()


def assert_hive_holds(rig, table, drawn):
    """Leaf by leaf: in a plain SELECT, and after whole rows have passed through a job, with and without a filter."""
    expressions = {}
    for field in drawn.schema:
        rebuilt(field.type, field.name, expressions.setdefault)
    items = ", ".join(f"{expression} AS leaf_{number}" for number, expression in enumerate(expressions))
    column, table = drawn.chance.choice(drawn.schema.names[1:]), f"{rig.db}.{table}"
    ways = {
        table: drawn.rows,
        f"(SELECT * FROM {table} ORDER BY id LIMIT 99) sorted": drawn.rows,
        f"(SELECT * FROM {table} WHERE {column} IS NOT NULL ORDER BY id LIMIT 99) filtered": [
            row for row in drawn.rows if row[column] is not None
        ],
    }
    # Before 4.0 the optimiser answers `struct IS NULL` with false, whatever the files hold.
    _, *answers = analyst.query_each(rig.root, "SET hive.cbo.enable=false", *(f"SELECT {items} FROM {w}" for w in ways))
    for (way, expected), answer in zip(ways.items(), answers, strict=True):
        found = [
            {f.name: rebuilt(f.type, f.name, dict(zip(expressions, cells, strict=True)).get) for f in drawn.schema}
            for cells in sorted(answer, key=lambda cells: cells[0])
        ]
        assert comparable(found) == comparable(expected), f"{way} gives {found}"


@pytest.mark.hives(*HIVES)
@pytest.mark.timeout(200 + 30 * len(SEEDS))
def test_a_drawn_file_is_published_right_or_register_sends_it_to_import(rig, spark):
    site, tally, faults = load_yaml(rig.site(), Site), Counter(), []
    # Six seeds in a row have the six writers, and go to one Hive. The few that CI draws are shared out singly.
    in_a_row = len(WRITERS) if len(SEEDS) >= len(WRITERS) * len(HIVES) else 1
    for seed in (seed for seed in SEEDS if HIVES[seed // in_a_row % len(HIVES)] == rig.hive):
        drawn, folder = draw(seed), rig.folder / f"seed{seed}"
        folder.mkdir()
        (folder / "file").write_bytes(data := written(drawn, folder, spark))
        rig.upload(f"{seed}/file", data)
        on_the_cluster = f"{site.warehouse}/{rig.db}_theirs/{seed}"
        request = Import(f"gs://staging/exports/{rig.db}/{seed}", Target(rig.db, f"imported_{seed}"))
        outcomes = {"imported": import_files(request, site, False).tables[0]}
        if drawn.writer != "fastavro":
            rig.hadoop("fs", "-mkdir", "-p", on_the_cluster)
            rig.hadoop("fs", "-put", folder / "file", on_the_cluster)
            outcomes["registered"] = register(on_the_cluster, Target(rig.db, f"registered_{seed}"), site, False).tables[
                0
            ]
        for name, outcome in outcomes.items():
            tally[name, outcome.status] += 1
            try:
                if name == "registered" and outcome.status == "refused":
                    assert "bq2hive import" in outcome.error and f"{seed}/file" in outcome.error, outcome.error
                else:
                    assert outcome.status == "published", (outcome.error, outcome.examples)
                    assert_hive_holds(rig, f"{name}_{seed}", drawn)
            except Exception as error:
                faults.append(f"seed {seed}, {name}: {error}\n{drawn}")
                print("FAULT", faults[-1], flush=True)
    print("DRAWN", rig.hive, dict(tally))
    assert not faults
