"""A world of real servers: the product's commands, and an analyst's own statements."""

import bq2hive
from bq2hive.commands import api
from bq2hive.commands.cleanup import cleanup
from bq2hive.commands.erasing import erase
from bq2hive.commands.finishing import finish
from bq2hive.commands.rollback import rollback
from bq2hive.core.errors import Failed
from bq2hive.core.model.schema import TableName
from bq2hive.sandbox.bigquery.store import Store

import personal_data

statements_left = {}
"""By database. At zero every further change fails, as if the process had died."""


def dying(execute):
    def execute_or_die(self, sql, *arguments, **options):
        for database in [name for name in list(statements_left) if f"`{name}`." in sql]:
            statements_left[database] -= 1
            if statements_left[database] < 0:
                raise Failed("The process died.", reason="killed")
        execute(self, sql, *arguments, **options)

    return execute_or_die


class RealWorld:
    def __init__(self, rig):
        self._rig, self._shards, self._purges = rig, set(), False
        self._site = rig.site(transfer="sftp", hive={"executor": "pyhive"})

    def load(self, source):
        rig, columns = self._rig, ", ".join(f"{name} {kind}" for name, kind in source.schema.items())
        self._name = "t_*" if source.kind == "shards" else "t"

        def load(name, rows, **resource):
            rows = sorted(rows, key=lambda row: (row in source.buffered, row))
            if buffered := len(source.buffered.intersection(rows)):
                resource["streamingBuffer"] = {"estimatedRows": str(buffered)}
            arrival = [None if row in source.buffered else row.d for row in rows]
            extra = [{"_PARTITIONTIME": day} if source.kind == "ingestion" else {} for day in arrival]
            rig.load(
                name, columns, [source.values(row) | more for row, more in zip(rows, extra, strict=True)], **resource
            )

        if source.kind != "shards":
            load(
                "t",
                source.rows,
                timePartitioning={"type": source.period} | ({"field": "d"} if source.kind == "column" else {}),
            )
            return
        shards = {f"t_{day.replace('-', '')}": day for day in {row.d for row in source.rows} | source.empty_shards}
        for name, day in shards.items():
            load(name, [row for row in source.rows if row.d == day])
        for name in self._shards - set(shards):
            Store(rig.root).delete(TableName("sandbox", rig.db, name))
        self._shards = set(shards)

    def run(self, options, force, kill):
        return self._killable(
            kill, lambda: bq2hive.run(self._rig.manifest(self._name, **options), self._site, force=force)
        )

    def erase(self, options, number, kill):
        return self._killable(kill, lambda: erase(*self._files(options), "id", {1: str(number)}, [], dry_run=False))

    def finish(self, options, kill):
        return self._killable(kill, lambda: finish(*self._files(options), [], dry_run=False))

    def stored_rows(self):
        return personal_data.stored_rows(self._rig)

    def _killable(self, kill, command):
        if kill is not None:
            statements_left[self._rig.db] = kill
        (outcome,) = command().tables
        if statements_left.pop(self._rig.db, 0) < 0:
            return "killed", None
        return outcome.status, outcome.error if outcome.status == "failed" else outcome.reason

    def rollback(self, release=False):
        (outcome,) = rollback(*self._files(), [], release).tables
        return outcome.status, outcome.error if outcome.status == "failed" else outcome.reason

    def release(self):
        assert self.rollback(release=True) == ("unchanged", None)

    def cleanup(self):
        (outcome,) = cleanup(*self._files(), [], dry_run=False).tables
        assert not outcome.unhappy or outcome.reason == "finished", outcome.error

    def exists(self):
        return "t" in self._rig.tables()

    def rows(self, *more):
        return self._rig.sql(f"SELECT {', '.join(['id', 'ver', 'd', *more])} FROM t")

    def definition(self):
        return [name for name, _ in self._columns()[0]], self._rig.properties("t").get("comment")

    def insert(self, row):
        columns, keys = self._columns()
        given = {"id": row.id, "ver": row.ver, "d": f"'{row.d}'"}
        values = ", ".join(f"CAST({given.get(name, 'NULL')} AS {kind}) AS {name}" for name, kind in columns)
        self._rig.sql(f"INSERT INTO TABLE t {_spec(keys, row.d)} SELECT {values}")

    def drop_partition(self, day):
        if keys := self._columns()[1]:
            self._rig.sql(f"ALTER TABLE t DROP IF EXISTS {_spec(keys, day)}")

    def add_column(self, name):
        self._rig.sql(f"ALTER TABLE t ADD COLUMNS ({name} int){' CASCADE' if self._columns()[1] else ''}")

    def comment(self, text):
        self._rig.sql(f"ALTER TABLE t SET TBLPROPERTIES ('comment'='{text}')")

    def purges(self):
        return self._purges

    def start_purging(self):
        self._set_purging(True)

    def stop_purging(self):
        if self._purges:
            self._set_purging(False)

    def _set_purging(self, purges):
        self._purges = purges
        self._rig.sql(f"ALTER TABLE t SET TBLPROPERTIES ('external.table.purge'='{str(purges).lower()}')")

    def _files(self, options=None):
        return api.load(self._rig.manifest(self._name, **options or {}), self._site)

    def _columns(self):
        rows = [row[:2] for row in self._rig.sql("DESCRIBE t")]
        heading = next((number for number, row in enumerate(rows) if row[0].startswith("# col_name")), len(rows))
        keys = rows[heading + 1 :]
        return [row for row in rows[:heading] if row[1] and row not in keys], keys


def _spec(keys, day):
    return "".join(f"PARTITION ({name}='{day if kind == 'date' else day[:7]}')" for name, kind in keys)
