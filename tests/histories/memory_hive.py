"""A metastore and a file system in memory, which take the product's own DDL. Any other statement is an error."""

import re
import zlib
from dataclasses import dataclass, field

from bq2hive.core.config.site import Tuning
from bq2hive.core.errors import Failed
from bq2hive.core.model.definition import HiveColumn
from bq2hive.core.model.rights import Authoriser
from bq2hive.core.sql.digest import Digest
from bq2hive.core.values.partitions import DEFAULT_PARTITION
from bq2hive.systems.hive_output import Description

_TABLE = r"`db`\.`(\w+)`"
_SPEC = r"PARTITION \(`\w+`='([^']*)'\)"


class Killed(BaseException):
    pass


@dataclass
class Table:
    columns: tuple
    keys: tuple
    external: bool
    format: str
    location: str
    properties: dict
    partitions: dict = field(default_factory=dict)

    @property
    def folders(self):
        return self.partitions if self.keys else {(): self.location}

    @property
    def owns_its_files(self):
        return not self.external or self.properties.get("external.table.purge") == "true"


def digest_of(rows):
    return Digest(len(rows), sum(zlib.crc32(f"{row['id']} {row['ver']}".encode()) for row in rows), 0)


def folder_of(table, values):
    return f"{table.keys[0].name}={values[0] or DEFAULT_PARTITION}"


class MemoryHive:
    """`files` has each folder's files and their rows. `next_rows` is what the next rewrite's SELECT would give."""

    tuning, authoriser = Tuning(attempts=1), Authoriser.NONE
    shows_every_grant, has_atlas, is_on_tez = True, False, False

    def __init__(self):
        self.by_name, self.files, self.next_rows = {}, {}, {}
        self.statements_left, self._folders_made = None, 0

    def execute(self, sql, job=False, just_before=None):
        if self.statements_left is not None:
            self.statements_left -= 1
            if self.statements_left < 0:
                raise Killed
        name = re.search(_TABLE, sql)[1]
        if sql.startswith("CREATE"):
            self._create(name, sql)
        elif sql.startswith("DROP TABLE IF EXISTS"):
            if (table := self.by_name.pop(name, None)) and table.owns_its_files:
                self.remove(table.location, *table.folders.values())
        elif sql.startswith(("INSERT", "MERGE")):
            self._fill(self.by_name[name])
        elif sql.startswith("MOVE"):
            old, new = sql.split()[2:]
            self.files[new] = self.files.pop(old)
        else:
            self._alter(name, sql.split("` ", 1)[1])

    def query(self, sql, mode=None, job=False):
        if "NEXT_ROWS" in sql:
            return [(*values, *digest_of(rows)) for values, rows in self.next_rows.items()]
        table = self.by_name[re.search(_TABLE, sql)[1]]
        condition = (
            sql.partition(" WHERE ")[2].partition(" GROUP BY")[0].partition(" LIMIT")[0].removesuffix(") hashed")
        )
        wanted = {(text,) for text in re.findall(r"'([\d-]+)'", condition)} | (
            {(None,)} if "IS NULL" in condition else set()
        )
        chosen = [values for values in table.folders if not condition or condition == "TRUE" or values in wanted]
        rows = {values: self.rows_in(table.folders[values]) for values in chosen}
        if sql.startswith("SELECT * "):
            return [row for inside in rows.values() for row in inside][:1]
        return [(*values, *digest_of(inside)[: 3 if "md5(" in sql else 1]) for values, inside in rows.items()]

    def databases(self):
        return {"db"}

    def tables(self, database):
        return set(self.by_name)

    def properties(self, target):
        return dict(self.by_name[target.table].properties)

    def listed_partitions(self, target):
        table = self.by_name[target.table]
        return {values: folder_of(table, values) for values in table.partitions}

    def partition_locations(self, target, keys, wanted):
        return {self.by_name[target.table].partitions[values] for values in wanted}

    def describe(self, target, partition=""):
        table = self.by_name[target.table]
        location = table.partitions[_values(re.match(_SPEC, partition)[1])] if partition else table.location
        return Description(
            table.columns, table.keys, location, table.format, table.external, table.properties["comment"]
        )

    def grants(self, target):
        return set()

    def masks_or_filters(self, target):
        return False

    def rows_in(self, folder):
        return [row for rows in self.files.get(folder, {}).values() for row in rows]

    def listing(self, folders):
        inside = (path for path in self.files if any(f"{path}/".startswith(f"{folder}/") for folder in folders))
        return {f"{path}/{name}": len(rows) + 1 for path in inside for name, rows in self.files[path].items()}

    def remove(self, *folders):
        for path in [path for path in self.files if any(f"{path}/".startswith(f"{one}/") for one in folders)]:
            del self.files[path]

    def _create(self, name, sql):
        if name in self.by_name:
            raise Failed(f"Table {name} already exists")
        head, _, properties = sql.partition("\nTBLPROPERTIES")
        columns, _, keys = head.partition("\nPARTITIONED BY")
        self._folders_made += 1
        location = re.search(r"\nLOCATION '(.*)'", head)
        self.by_name[name] = Table(
            _columns(columns),
            _columns(keys),
            "EXTERNAL" in head,
            re.search(r"STORED AS (\w+)", head)[1],
            location[1] if location else f"mem://managed/{self._folders_made}",
            _properties(properties) | {"comment": "".join(re.findall(r"\nCOMMENT '(.*)'", head))},
        )

    def _fill(self, table):
        for values, rows in self.next_rows.items():
            if table.keys:
                table.partitions.setdefault(values, f"{table.location}/{folder_of(table, values)}")
            self.files[table.folders[values]] = {"000000_0": rows}

    def _alter(self, name, clause):
        table = self.by_name[name]
        if clause.startswith("RENAME TO"):
            new_name = re.search(_TABLE, clause)[1]
            assert new_name not in self.by_name
            self.by_name[new_name] = self.by_name.pop(name)
        elif clause.startswith("SET TBLPROPERTIES"):
            table.properties |= _properties(clause)
        elif clause.startswith("ADD IF NOT EXISTS"):
            for value, location in re.findall(rf"{_SPEC} LOCATION '(.*)'", clause):
                table.partitions.setdefault(_values(value), location)
        elif clause.startswith("DROP IF EXISTS"):
            for value in re.findall(_SPEC, clause):
                if (folder := table.partitions.pop(_values(value), None)) and table.owns_its_files:
                    self.remove(folder)
        elif re.fullmatch(rf"{_SPEC} UPDATE STATISTICS .*", clause):
            pass
        elif moved := re.fullmatch(rf"{_SPEC} SET LOCATION '(.*)'", clause):
            assert _values(moved[1]) in table.partitions
            table.partitions[_values(moved[1])] = moved[2]
        elif moved := re.fullmatch(r"SET LOCATION '(.*)'", clause):
            table.location = moved[1]
        else:
            assert clause.startswith("ADD COLUMNS"), clause
            assert not {column.name for column in _columns(clause)} & {column.name for column in table.columns}
            table.columns += _columns(clause)


def _values(text):
    return (None if text == DEFAULT_PARTITION else text,)


def _columns(text):
    found = re.findall(r"\n  `(\w+)` (\w+(?:\(\d+,\d+\))?)(?: COMMENT '((?:[^'\\]|\\.)*)')?", text)
    return tuple(HiveColumn(name, kind, comment.replace("\\'", "'")) for name, kind, comment in found)


def _properties(text):
    return dict(re.findall(r"\n  '([^']*)'='([^']*)'", text))
