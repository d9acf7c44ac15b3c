"""The Spark engine, with Google's real connector. Each run is a process of its own, as each has a JVM of its own."""

import json
import os
import re
import signal
import subprocess
import time
from datetime import date, timedelta
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

import bq2hive
from bq2hive.core.errors import Failed
from bq2hive.sandbox import cluster_spark, hiveserver, processes
from bq2hive.sandbox.lifecycle import spark_settings
from bq2hive.systems.spark import connector_coordinates

import hard_values
from expected import assert_hive_holds
from personal_data import hashed
from rig import by_day, ids, merged


def _command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:  # it has just ended
        return ""


@pytest.fixture
def spark(rig):
    return cluster_spark.install(rig.root)


def inside(spark, **variables):
    """The options of a command that runs with the cluster's Python and Java."""
    return {"python": spark.python, "env": os.environ | spark.variables | variables}


def on_spark(rig, **more):
    return merged(
        {"engine": "spark", "transfer": "distcp", "spark": spark_settings(rig.root, fetch_connector=True)}, more
    )


@pytest.mark.hives("3.1")
def test_the_canary_goes_through_the_connector_too(rig, spark):
    done = rig.cli("doctor", "--canary", site=on_spark(rig), **inside(spark))
    assert done.returncode == 0 and re.search("held +values", done.stdout), done.stdout + done.stderr[-2000:]


@pytest.mark.hives("3.1")
def test_the_same_tables_arrive_the_same_as_with_the_arrow_engine(rig, spark):
    old = hard_values.table(without=(*set(hard_values.NOT_FOR_THE_CONNECTOR) - {"moment"}, "eve", "early", "skipped"))
    tables = {
        "everything": hard_values.table(),
        "old": old,
        "carried": hard_values.table(without=(*hard_values.NOT_FOR_THE_CONNECTOR, "eve")),
    }
    tables["by_jdbc"] = hard_values.table(without=(*hard_values.NOT_FOR_THE_CONNECTOR, "eve", "lost_day", "skipped"))
    for name, (fields, rows) in tables.items():
        rig.load(name, fields, rows)
    pairs = [
        {"id": n, "params": [{"key": "k", "value": "a"}, {"key": "k"}], "_PARTITIONTIME": f"2024-01-0{n}"}
        for n in (1, 2, 3)
    ]
    rig.load(
        "ingested",
        "id INT64, params ARRAY<STRUCT<key STRING, value STRING>>, x INT64",
        pairs,
        timePartitioning={"type": "DAY"},
        requirePartitionFilter=True,
    )
    rig.load("v", "id INT64", 0, type="VIEW", view={"query": f"SELECT id FROM {rig.db}.carried WHERE id < 2"})
    dated = [{"id": pair["id"], "params": pair["params"], "d": pair["_PARTITIONTIME"]} for pair in pairs]
    rig.load("dated", "id INT64, params ARRAY<STRUCT<key STRING, value STRING>>, x INT64, d DATE", dated, **by_day("d"))
    rig.load("batches", "id INT64, s STRUCT<a INT64>", [{"id": n, "s": {"a": n}} for n in range(1000)])
    rig.load("empty", "id INT64", [])
    rig.load("my table", "id INT64", ids(1))
    entries = [
        "*",
        *({"source": name, "where": "id > 1", "exclude": ["x"]} for name in ("ingested", "dated")),
        {"source": "by_jdbc", "route": "jdbc"},
    ]
    events = rig.folder / "events"
    events.mkdir()
    site = on_spark(
        rig,
        spark={
            "settings": {"spark.eventLog.enabled": True, "spark.eventLog.dir": str(events), "spark.log.level": "INFO"}
        },
    )
    done = rig.cli("run", rig.manifest(*entries), "--verify", "--json", site=site, **inside(spark))
    outcomes = {table["target"].partition(".")[2]: table for table in json.loads(done.stdout)["tables"]}
    assert {name: table["error"] for name, table in outcomes.items() if table["error"]} == {}
    by_arrow = {name for name, table in outcomes.items() if table["readers"] == ["arrow"]}
    assert by_arrow == {"everything", "old", "ingested", "my_table"} and rig.rows("my_table") == [(1,)]
    assert outcomes["carried"]["readers"] == outcomes["v"]["readers"] == ["connector"]
    for name, (fields, rows) in tables.items():
        assert_hive_holds(rig, name, fields, rows)
    assert rig.rows("ingested", "id, size(params), ingestion_day") == [(2, 2, "2024-01-02"), (3, 2, "2024-01-03")]
    assert rig.rows("dated", "id, size(params), d") == [(2, 2, "2024-01-02"), (3, 2, "2024-01-03")]
    assert rig.sql("SELECT count(*) FROM batches WHERE s.a = id") == [(1000,)]
    assert rig.rows("v") == [(0,), (1,)]
    again = rig.run(*entries, database=f"{rig.db}_arrow")
    for name in outcomes:
        assert rig.sql(f"DESCRIBE {name}") == rig.sql(f"DESCRIBE {again[name.replace('my_', 'my ')].target}")
    (log,) = events.glob("[!.]*")
    assert (rig.root / "tls/token").read_text() not in log.read_text() + done.stderr


@pytest.mark.hives("3.1")
@pytest.mark.long
def test_an_executor_killed_halfway_doubles_no_row(rig, spark):
    rig.load("warm", "id INT64", 1)
    rig.publish()
    rows = 3_000_000
    numbers = pa.array(range(rows))
    rig.load(
        "t", "id INT64, s STRING", pa.table({"id": numbers, "s": pa.compute.utf8_lpad(numbers.cast("string"), 60, "x")})
    )
    site = on_spark(rig, spark={"master": "local-cluster[2,1,1024]"}, tuning={"file_bytes": 1_000_000})
    arguments = ["run", rig.manifest("t"), "--site", rig.site(**site), "--json"]
    env = os.environ | spark.variables | {"SPARK_SCALA_VERSION": "2.12", "SPARK_WORKER_DIR": str(rig.folder)}
    child = subprocess.Popen([spark.python, "-m", "bq2hive", *arguments], stdout=subprocess.PIPE, text=True, env=env)
    while len(rig.staged()) < 2:
        assert child.poll() is None, child.stdout.read()
        time.sleep(0.05)
    family = psutil.Process(child.pid).children(recursive=True)
    next(p for p in family if "CoarseGrainedExecutorBackend" in _command_line(p)).send_signal(signal.SIGKILL)
    (table,) = json.loads(child.communicate()[0])["tables"]
    assert (table["error"], table["readers"]) == (None, ["connector"])
    assert rig.sql("SELECT count(*), sum(id) FROM t") == [(rows, rows * (rows - 1) // 2)]
    assert len(rig.files("t")) == len(rig.published_files("t")) and rig.staged() == []


@pytest.mark.hives("3.1")
def test_under_spark_submit_with_no_login_left_on_disk(rig, spark):
    rig.load("t", "id INT64", ids(1, 2))
    site, scratch = on_spark(rig), rig.folder / "scratch"
    scratch.mkdir()
    options = [f"--conf={name}={value}" for name, value in site["spark"]["settings"].items()]
    submit = [spark.home / "bin/spark-submit", "--master", "local[2]", "--jars", *site["spark"]["jars"]]
    site["spark"] = {"jars": None, "settings": None}
    arguments = [Path(bq2hive.__file__).with_name("__main__.py"), "run", rig.manifest(), "--site", rig.site(**site)]
    env = spark.variables | {"SPARK_LOCAL_IP": "127.0.0.1"}
    done = subprocess.run(
        [*submit, *options, *arguments], capture_output=True, text=True, env=os.environ | env | {"TMPDIR": str(scratch)}
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert rig.rows("t") == [(1,), (2,)]
    left = [file.read_bytes() for file in scratch.rglob("*") if file.is_file()]
    assert left and not any((rig.root / "tls/token").read_bytes() in content for content in left)


@pytest.mark.hives("3.1")
def test_executors_that_lack_a_package_are_named_before_any_read(rig, spark):
    rig.load("t", "id INT64", ids(1))
    subprocess.run([spark.python, "-m", "venv", "--without-pip", rig.folder / "bare"], check=True)
    bare = inside(spark, PYSPARK_PYTHON=str(rig.folder / "bare/bin/python"))
    sessions = rig.calls("create_read_session")
    error = rig.cli_json("run", rig.manifest(), site=on_spark(rig), **bare)[1]["t"]["error"]
    assert "executors lack pyarrow" in error and rig.calls("create_read_session") == sessions


@pytest.mark.hives("3.1")
@pytest.mark.long
def test_a_table_made_through_the_spark_executor_is_a_plain_hive_table(rig):
    """Spark fills a metastore and lets go of it. Then Hive 2.3, whose schema it has, opens it."""
    rig.load(
        "t", "id INT64, s STRUCT<n NUMERIC>, d DATE", ids(1, s={"n": "1.5"}, d="2024-01-01") + ids(2), **by_day("d")
    )
    home, file_system = rig.folder / "reader", rig.settings["warehouse"].removesuffix("/data/bigquery")
    for name in ("logs", "pids", "hive"):
        (home / name).mkdir(parents=True)
    settings = {
        "spark.hadoop.javax.jdo.option.ConnectionURL": f"jdbc:derby:{home}/hive/metastore;create=true",
        "spark.sql.warehouse.dir": f"{file_system}/{rig.db}",
        "spark.hadoop.dfs.replication": 1,
        "spark.driver.extraJavaOptions": f"-Dderby.stream.error.file={home}/derby.log",
    }
    site = {
        "hive": {"executor": "spark", "host": None},
        "spark": merged(spark_settings(rig.root, False), {"settings": settings}),
    }
    assert rig.cli_json("run", rig.manifest(), site=site)[1]["t"]["error"] is None
    server = hiveserver.start_apache_hive(home, "2.3", "UTC", file_system)
    try:
        server.wait_until_listening()
        rig.site(hive={"port": server.port}).rename(home / "site.yaml")
        rig.root, sandbox = home, rig.root
        assert rig.sql("SELECT id, CAST(s.n AS DOUBLE), d FROM t ORDER BY id") == [
            (1, 1.5, "2024-01-01"),
            (2, None, None),
        ]
        assert "spark.sql.sources.provider" not in rig.properties("t")
    finally:
        rig.root = sandbox
        processes.stop_all(home)


def test_the_connector_is_chosen_by_sparks_version():
    assert connector_coordinates("4.1.2").startswith("com.google.cloud.spark:spark-4.1-bigquery:")
    assert connector_coordinates("4.3.0") == connector_coordinates("4.1.2")
    with pytest.raises(Failed, match=r"Spark 3\.3\.0 is not supported"):
        connector_coordinates("3.3.0")


@pytest.mark.hives("3.1")
def test_hashes_are_those_of_hmac(rig, spark):
    rig.load("t", "id INT64, email STRING", [{"id": 7, "email": "clear@x"}, {"id": 8}])
    expected = sorted([(hashed(7), hashed("clear@x")), (hashed(8), None)], key=repr)
    for route in ("files", "jdbc"):
        manifest = rig.manifest(
            {"source": "t", "target": f"by_{route}", "route": route}, mask={"id": "hash", "email": "hash"}
        )
        done = rig.cli("run", manifest, site=on_spark(rig, transfer="gsutil"), **inside(spark))
        assert done.returncode == 0 and rig.rows(f"by_{route}") == expected, done.stdout + done.stderr[-2000:]


@pytest.mark.hives("3.1")
def test_a_run_of_many_small_reads_spares_them_the_connector(rig, spark):
    days = [date(2024, 1, 1) + timedelta(number) for number in range(51)]
    for number, day in enumerate(days):
        rig.load(f"t_{day:%Y%m%d}", "id INT64", ids(number))
    manifest = rig.manifest({"source": "t_*", "shards": "fold"})
    table = rig.cli_json("run", manifest, site=on_spark(rig, transfer="auto"), **inside(spark))[1]["t"]
    assert (table["error"], table["readers"]) == (None, ["arrow"])
    assert sorted(rig.rows("t")) == [(number, str(day)) for number, day in enumerate(days)]
