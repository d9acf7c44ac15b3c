"""One test's view of a sandbox: a dataset of its own, the product's commands, and Hive as an analyst sees it."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import requests
from ruamel.yaml import YAML

import bq2hive
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.sandbox import analyst, loading
from bq2hive.systems.connections import Connections

_numbers = count()


def merged(base, changes):
    """A None removes the key."""
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return {key: value for key, value in result.items() if value is not None}


def write_yaml(path, data):
    with path.open("w") as file:
        YAML(typ="safe").dump(data, file)
    return path


def command(*arguments, python=sys.executable, **options):
    return subprocess.run([python, "-m", "bq2hive", *map(str, arguments)], capture_output=True, text=True, **options)


@dataclass
class Rig:
    root: Path
    hive: str
    db: str
    folder: Path
    site_changes: dict = field(default_factory=dict)

    @property
    def settings(self):
        base = YAML(typ="safe").load(self.root / "site.yaml")
        for section, key in (
            ("google", "access_token_file"),
            ("google", "ca_file"),
            ("ssh", "key_file"),
            ("ssh", "known_hosts"),
        ):
            base[section][key] = str(self.root / base[section][key])
        base |= {
            "state_dir": str(self.root / ".bq2hive"),
            "tuning": {"first_retry_seconds": 0.02, "finish_pause_seconds": 0},
        }
        # gsutil and distcp take seconds to start, so only the tests that name them use them.
        return merged(base | {"transfer": "sftp"}, self.site_changes)

    def site(self, **changes):
        return write_yaml(self.folder / f"site{next(_numbers)}.yaml", merged(self.settings, changes))

    def manifest(self, *entries, **defaults):
        """Names are those within the test's dataset. With no entry, the whole dataset."""
        entries = [{"source": entry} if isinstance(entry, str) else entry for entry in entries or ["*"]]
        tables = [entry | {"source": f"{self.db}.{entry['source']}"} for entry in entries]
        return write_yaml(self.folder / f"manifest{next(_numbers)}.yaml", {"defaults": defaults, "tables": tables})

    def load(self, table, columns, rows, **resource):
        fields = loading.parse_fields(columns) if isinstance(columns, str) else columns
        # The dataset's name is new in every run, so it must not seed the made-up rows.
        definition = merged({"schema": {"fields": fields}, "sandbox": {"seed": table}}, resource)
        loading.load_table(self.root, f"{self.db}.{table}", definition, rows)

    def run(self, *entries, site=None, force=False, verify=False, **defaults):
        result = bq2hive.run(self.manifest(*entries, **defaults), self.site(**site or {}), force=force, verify=verify)
        return self.by_table(result)

    def publish(self, *entries, **options):
        """A run in which every table must be published. Returns the first outcome."""
        outcomes = self.run(*entries, **options)
        others = {name: (o.status, o.error, o.examples) for name, o in outcomes.items() if o.status != "published"}
        assert not others, others
        return next(iter(outcomes.values()))

    def plan(self, *entries, site=None, **defaults):
        return self.by_table(bq2hive.plan(self.manifest(*entries, **defaults), self.site(**site or {})))

    def verify(self, *entries, site=None, **defaults):
        return self.by_table(bq2hive.verify(self.manifest(*entries, **defaults), self.site(**site or {})))

    def by_table(self, result):
        return {outcome.source.removeprefix(f"{self.db}."): outcome for outcome in result.tables}

    def cli(self, *arguments, site=None, **options):
        return command(*arguments, *([] if site is False else ["--site", self.site(**site or {})]), **options)

    def cli_json(self, *arguments, site=None, **options):
        done = self.cli(*arguments, "--json", site=site, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, {
            table["target"].partition(".")[2]: table for table in json.loads(done.stdout)["tables"]
        }

    def sql(self, *statements, user=None):
        return analyst.query(self.root, f"USE {self.db}", *statements, user=user)

    def rows(self, table, columns="*"):
        return sorted(self.sql(f"SELECT {columns} FROM {table}"), key=repr)

    def tables(self):
        return sorted(row[len(row) // 2] for row in self.sql("SHOW TABLES"))

    def working_tables(self):
        """Under Ranger they have a database of their own."""
        return sorted(row[0] for row in self.sql(f"SHOW TABLES IN bq2hive_{self.db}"))

    def partitions(self, table):
        return sorted(row[0] for row in self.sql(f"SHOW PARTITIONS {table}"))

    def properties(self, table):
        return dict(self.sql(f"SHOW TBLPROPERTIES {table}"))

    def hadoop(self, *arguments):
        done = subprocess.run([self.root / "bin/hadoop", *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def files(self, table=""):
        """The data files in the warehouse, published or not."""
        lines = (
            line.split()
            for line in self.hadoop("fs", "-ls", "-R", f"{self.settings['warehouse']}/{self.db}/{table}").splitlines()
        )
        return sorted(line[-1] for line in lines if line[0][0] == "-" and "/anchor/" not in line[-1])

    def published_files(self, table):
        name = "input_file_name()" if self.hive == "spark" else "INPUT__FILE__NAME"
        return sorted({row[0] for row in self.sql(f"SELECT {name} FROM {table}")})

    def staged(self, folder=None):
        url = f"{self.settings['google']['storage_endpoint']}/storage/v1/b/staging/o"
        names = [item["name"] for item in self._google("GET", url).get("items", [])]
        names += map(str, (path for path in (self.root / ".bq2hive/staging").rglob("*") if path.is_file()))
        return [name for name in names if f"/{folder or self.db}/" in name]

    def upload(self, name, data):
        store = Connections(load_yaml(self.site(transfer="gsutil", staging="gs://staging"), Site)).store
        file = store.create(f"exports/{self.db}/{name}")
        file.write(data)
        file.finish()

    def imported(self, *options):
        return self.cli_json("import", f"gs://staging/exports/{self.db}", "--target", f"{self.db}.t", *options)[1]["t"]

    def replace_program(self, name, script):
        """Site changes that put a script in front of one of the master's programs, which it can call as $REAL."""
        folder = self.folder / f"bin{next(_numbers)}"
        folder.mkdir()
        (folder / name).write_text(f"#!/bin/sh\nREAL={self.root / 'bin' / name}\n{script}\n")
        (folder / name).chmod(0o755)
        return {"master": {"setup": f"PATH={folder}:$PATH"}}

    def faults(self, *faults, service="bigquery"):
        self._google("PUT", f"{self.settings['google'][f'{service}_endpoint']}/sandbox/faults", json=faults)

    def google_rules(self, **rules):
        (self.root / "rules.new").write_text(json.dumps({"time_zone": "America/Los_Angeles"} | rules))
        (self.root / "rules.new").rename(self.root / "google.json")

    def policies(self, *policies):
        (self.root / "policies.new").write_text(json.dumps(policies))
        (self.root / "policies.new").rename(self.root / "policies.json")

    def clear_faults(self):
        self.site_changes = {}
        for service in ("bigquery", "storage") if self.hive == "spark" else ("bigquery",):
            self.faults(service=service)

    def drop_databases(self):
        """`cleanup` asks about every table in Hive, so no test leaves any behind."""
        names = [name for (name,) in analyst.query(self.root, "SHOW DATABASES") if self.db in name]
        analyst.query_each(self.root, *(f"DROP DATABASE {name} CASCADE" for name in names))

    def calls(self, name, service="bigquery"):
        return self._google("GET", f"{self.settings['google'][f'{service}_endpoint']}/sandbox/calls").get(name, 0)

    def _google(self, method, url, **options):
        headers = {"Authorization": f"Bearer {(self.root / 'tls/token').read_text()}"}
        response = requests.request(method, url, headers=headers, verify=self.root / "tls/ca.pem", **options)
        response.raise_for_status()
        return response.json()


def by_day(column):
    return {"timePartitioning": {"type": "DAY", "field": column}}


def ids(*numbers, **same):
    return [{"id": number} | same for number in numbers]
