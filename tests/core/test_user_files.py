"""Manifests and site files: mistakes, limits, spreadsheets' forms, patterns, and the examples in the docs."""

import json
import re
import resource
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from bq2hive.core.config.json_schema import json_schema
from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.manifest_files import load_manifest
from bq2hive.core.config.site import Site
from bq2hive.core.config.userfiles import load_yaml
from bq2hive.core.errors import UsageError
from bq2hive.steps.survey.select import select

from rig import command

PROJECT = Path(__file__).parents[2]
JDBC_SITE = "bigquery: {project: p}\nroute: jdbc\n"


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "tables:\n  - a.b\n  - source: a.c\n    fromat: orc\n",
            "m.yaml:4: unknown key `fromat`. Did you mean `format`?",
        ),
        ("tabels: [a.b]\n", "m.yaml:1: unknown key `tabels`. Did you mean `tables`?"),
        (
            "tables:\n  - {source: a.b, buckets: {by: x, cuont: 2}}\n",
            "m.yaml:2: unknown key `cuont`. Did you mean `count`?",
        ),
        ("tables:\n  - a.b\n  - orders\n", "m.yaml:3: `tables.source`: `orders` is not of the form"),
        ("tables: [a.b]\ntables: [a.c]\n", 'm.yaml:2: not valid YAML: found duplicate key "tables"'),
        ("tables:\n\t- a.b\n", "m.yaml:2: not valid YAML"),
        ("tables:\n- a.a\n- {source: a.b, mode: merge}\n", "m.yaml:3: `tables`: a.b: `mode: merge` needs `keys`"),
        ("tables: [{source: a.b, target: 'x; DROP TABLE y'}]\n", "is not a Hive name"),
        ("tables: [{source: a.b, types: {x: 'decimal(39,0)'}}]\n", "38 digits at most"),
        ("tables:\n- source: a.b\n  where:\n", "m.yaml:3: `tables.where`: is blank"),
        ("tables: [{source: a.b, where: \"x = '(') OR (TRUE\"}]", "matching brackets"),
        ("tables:\n- source:\xa0a.b\n", "m.yaml:2: there is a no-break space"),
        ("", "expected keys such as `tables:`"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load_manifest(saved(tmp_path, "m.yaml", text))


def test_a_row_that_starts_with_a_hash_is_skipped_only_if_it_is_plainly_a_comment(tmp_path):
    for text in ("source,notes\n#a.old,gone\na.b,#7\n", "notes,source\n# first wave\nx,a.b\n"):
        assert [entry.source for entry in load_manifest(saved(tmp_path, "m.csv", text)).tables] == ["a.b"]
    with pytest.raises(UsageError, match=r"m\.csv:2: this row starts with #"):
        load_manifest(saved(tmp_path, "m.csv", "notes,source\n#4521 first wave,a.b\nsecond,a.c\n"))


def test_a_spreadsheet_accepts_policies_by_a_word_or_by_columns(tmp_path):
    text = 'source,accept_policies\na.a,TRUE\na.b,no\na.c,"ssn, iban"\n'
    accepted = [entry.accept_policies for entry in load_manifest(saved(tmp_path, "m.csv", text)).tables]
    assert accepted == [True, False, ["ssn", "iban"]]


def test_both_files_are_checked_before_anything_connects(tmp_path):
    site = saved(tmp_path, "site.yaml", JDBC_SITE + "hive: {host: 127.0.0.1, prot: 1, auht: none}\n")
    done = command("run", saved(tmp_path, "m.yaml", "tables: [a.b]"), "--site", site)
    assert (done.returncode, done.stdout, done.stderr.count("site.yaml:3: unknown key")) == (2, "", 2)


@pytest.mark.parametrize(
    "hive",
    [
        "{host: h, password: hunter2}",
        "{url: 'jdbc:hive2://h/;password=hunter2'}",
        "{host: h, password_env: hunter2!}",
        "{host: h, host: hunter2}",
    ],
)
def test_a_password_in_the_site_file_is_refused_and_not_repeated(tmp_path, hive):
    with pytest.raises(UsageError) as caught:
        load_yaml(saved(tmp_path, "site.yaml", f"{JDBC_SITE}hive: {hive}"), Site)
    assert "hunter2" not in str(caught.value)


def test_beelines_url_stands_for_the_keys(tmp_path):
    url = "jdbc:hive2://h:8443/db;principal=hive/_HOST@X;transportMode=http;httpPath=a/b;ssl=true?tez.queue.name=etl"
    hive = load_yaml(saved(tmp_path, "site.yaml", f"{JDBC_SITE}hive: {{url: '{url}'}}"), Site).hive
    assert (hive.host, hive.port, hive.auth, hive.transport, hive.http_path, hive.tls) == (
        "h",
        8443,
        "kerberos",
        "http",
        "a/b",
        True,
    )
    assert hive.settings == {"tez.queue.name": "etl"}


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)),
        "tables: &loop [*loop]",
        "tables: " + "[" * 100_000,
        "tables:\n" + "  - a.b\n" * 600_000,
    ],
    ids=["aliases", "loop", "nesting", "size"],
)
def test_a_manifest_past_its_limits_is_refused_under_a_memory_cap(tmp_path, text):
    site = saved(tmp_path, "site.yaml", JDBC_SITE + "hive: {host: 127.0.0.1}")
    cap = lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))  # noqa: E731
    done = command("plan", saved(tmp_path, "m.yaml", text), "--site", site, preexec_fn=cap)
    assert done.returncode == 2 and "limit of" in done.stderr


@pytest.mark.parametrize(
    "content",
    [
        'source,format,exclude\nshop.a,orc,"x, y"\nshop.b,,\n',
        "\ufeffSource;Format;Exclude;\r\n\r\nshop.a;ORC;x, y;\r\n;;;\r\n shop.b ;;;\r\n",
        "Wave 1 of the migration\n\nDataset\tTable\tformat\texclude\tNotes\nshop\ta\torc\tx;y\tsoon\nshop\tb\n",
    ],
)
def test_a_spreadsheets_export_gives_the_clean_files_tables(tmp_path, content):
    tables = load_manifest(saved(tmp_path, "m.csv", content)).tables
    assert [(t.source, t.format, t.exclude) for t in tables] == [("shop.a", "orc", ["x", "y"]), ("shop.b", "auto", [])]


def test_a_plain_list_and_what_is_ambiguous(tmp_path):
    assert [t.source for t in load_manifest(saved(tmp_path, "m.txt", "# first\nshop.a\n\np:shop.b\n")).tables] == [
        "shop.a",
        "p:shop.b",
    ]
    for content, words in (
        ("shop.a,orc\n", "no heading"),
        ("source,fromat\na.b,orc", "Did you mean `format`"),
        ("a.b\n".encode("utf-16"), "UTF-8"),
    ):
        with pytest.raises(UsageError, match=words):
            load_manifest(saved(tmp_path, "m.csv", content))


def selected(*entries, tables=("orders", "order_lines", "tmp_1"), wanted=()):
    return select(Manifest.model_validate({"tables": list(entries)}), "p", lambda project, dataset: tables, wanted)


def test_the_most_specific_entry_wins():
    chosen = selected(
        {"source": "s.orders", "format": "parquet"},
        "s.*",
        {"source": "s.order*", "format": "orc"},
        {"source": "s.tmp_*", "skip": True},
    )
    assert {one.label: one.options.format for one in chosen.requests} == {"s.orders": "parquet", "s.order_lines": "orc"}
    assert [one.label for one in chosen.skipped] == ["s.tmp_1"]


def test_entries_that_match_nothing_or_clash():
    assert selected("s.orders", "s.nothing*").failed[0][1].reason == "not_found"
    with pytest.raises(UsageError, match="`skip` entry"):
        selected("s.*", {"source": "s.tpm_*", "skip": True})
    clash = selected("a.orders", {"source": "b.orders", "database": "a"}, "a.tmp_1", wanted=["b.orders"])
    assert (clash.requests, [error.reason for _, error in clash.failed]) == ([], ["target_clash"])


def test_table_narrows_by_source_or_target():
    entries = ("s.*", {"source": "s.orders", "target": "sales.all"})
    assert [one.label for one in selected(*entries, wanted=["sales.*", "tmp_?"]).requests] == ["s.orders", "s.tmp_1"]
    with pytest.raises(UsageError, match=r"Did you mean `s\.orders`"):
        selected(*entries, wanted=["s.odrers"])


def documented_yaml():
    yield from (pytest.param(path.read_text(), id=path.name) for path in sorted(PROJECT.glob("manifests/*.yaml")))
    yield pytest.param(
        (PROJECT / "bq2hive/cli/site_template.yaml").read_text().replace("BUCKET", "filled-in"), id="init"
    )
    for page in (PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))):
        blocks = re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text())
        yield from (pytest.param(block, id=f"{page.name}-{number}") for number, block in enumerate(blocks))


@pytest.mark.parametrize("text", list(documented_yaml()))
def test_every_example_is_valid_for_the_product_and_for_an_editor(tmp_path, text, monkeypatch):
    monkeypatch.setattr(Path, "is_file", lambda path: True)
    data = YAML(typ="safe").load(text)
    if "tables" not in data:
        minimal = {
            "bigquery": {"project": "p"},
            "hive": {"host": "h"},
            "staging": "gs://b1",
            "ssh": "m",
            "warehouse": "hdfs:///w",
        }
        data = minimal | data
    kind, model = ("manifest", Manifest) if "tables" in data else ("site", Site)
    jsonschema.validate(json.loads(json.dumps(data, default=str)), json_schema(kind))
    assert model.model_validate(data)


@pytest.mark.parametrize("kind", ["manifest", "site"])
def test_every_key_is_documented(kind):
    schema, page = json_schema(kind), (PROJECT / f"docs/{kind}.md").read_text()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    assert [key for key in sorted(keys) if not re.search(rf"[`.{{ ]{key}[`.:]", page)] == []


def test_ddl_needs_no_connection(tmp_path):
    fields = [
        {"name": "ts", "type": "TIMESTAMP", "description": "it's"},
        {"name": "n", "type": "NUMERIC", "mode": "REPEATED"},
    ]
    done = command(
        "ddl", saved(tmp_path, "t.json", "\ufeff" + json.dumps(fields)), "--target", "db.t", "--format", "orc"
    )
    assert "`db`.`t` (\n  `ts` timestamp COMMENT 'it\\'s',\n  `n` array<decimal(38,9)>)\nSTORED AS ORC" in done.stdout
    assert command("ddl", saved(tmp_path, "bad.json", '[{"name": "x"}]')).returncode == 2
