"""Evaluates a view with ZetaSQL, Google's own reference for GoogleSQL, so that no rule of ours shapes the answer."""

from __future__ import annotations

import json
import re
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import pyarrow as pa

from bq2hive.core.model.schema import Field
from bq2hive.sandbox import toolchain
from bq2hive.sandbox.bigquery import zetasql_values as values
from bq2hive.sandbox.webserver import ApiError

Rows = tuple[Sequence[Field], pa.Table]
_PSEUDO_COLUMNS = ("_TABLE_SUFFIX", "_PARTITIONTIME", "_PARTITIONDATE")
_AFTER_A_TABLE = (
    "WHERE GROUP HAVING QUALIFY WINDOW ORDER LIMIT UNION INTERSECT EXCEPT JOIN INNER LEFT RIGHT FULL CROSS ON USING"
)
_ALIAS = re.compile(rf"(?i)\s+(?!({_AFTER_A_TABLE.replace(' ', '|')}|PIVOT|UNPIVOT)\b)[\w`]")
_one_at_a_time = threading.Lock()


def evaluate(sql: str, table: Callable[[str], Rows], zone: str, dry: bool = False) -> Rows:
    """`table` is given each dotted name that the query reads. A `dry` query is only analysed."""
    paths = _call("tables", {"sqlStatement": sql, "options": _language()}).get("tableName", ())
    catalog: dict[str, Any] = {"name": "root", "builtinFunctionOptions": {"languageOptions": _language()}}
    catalog["namedType"] = [{"name": name, "type": {"typeKind": "TYPE_INT64"}} for name in ("INTEGER", "INT", "BIGINT")]
    catalog["table"], contents = [], dict[str, Any]()
    for path in (found["tableNameSegment"] for found in paths):
        sql, name = _as_one_name(sql, path), ".".join(path)
        if name not in contents:
            fields, rows = table(name)
            columns = [
                {"name": f.name, "type": values.type_of(f), "isPseudoColumn": f.name in _PSEUDO_COLUMNS} for f in fields
            ]
            catalog["table"].append({"name": name, "column": columns})
            contents[name] = {"tableData": {"row": values.rows_of(fields, rows)}}
    request = {
        "sql": sql,
        "options": {"languageOptions": _language(), "defaultTimezone": zone},
        "simpleCatalog": catalog,
    }
    answer = _call("prepare" if dry else "evaluate", request | {"tableContent": contents})
    columns = answer["prepared"]["columns"]
    fields = [values.field_of(column.get("name", ""), column["type"], place) for place, column in enumerate(columns)]
    return fields, values.table_of(fields, answer.get("content", {}).get("tableData", {}).get("row", ()))


def _as_one_name(sql: str, path: Sequence[str]) -> str:
    """ZetaSQL's service takes rows only for the tables at the top of its catalogue."""

    def quoted(found: re.Match[str]) -> str:
        return f"`{'.'.join(path)}`" + ("" if _ALIAS.match(sql, found.end()) else f" AS `{path[-1]}`")

    spelt = r"\s*\.\s*".join(f"(?:`{re.escape(part)}`|{re.escape(part)})" for part in path)
    return re.sub(rf"(?<![\w.`-]){spelt}(?![\w.`*])", quoted, sql) if len(path) > 1 else sql


@cache
def _language() -> dict[str, Any]:
    most = _call("language", {"maximumFeatures": True})
    features = [*most["enabledLanguageFeatures"], "FEATURE_INTERVAL_TYPE", "FEATURE_V_1_4_WITH_EXPRESSION"]
    features.remove("FEATURE_TIMESTAMP_NANOS")
    return {"enabledLanguageFeatures": features, "productMode": "PRODUCT_EXTERNAL", "reservedKeywords": ["QUALIFY"]}


@cache
def _bridge() -> subprocess.Popen[str]:
    """It ends when this process closes its input."""
    jars = toolchain.jars("zetasql", toolchain.ZETASQL_JARS)
    java = [
        toolchain.program("java", "ZetaSQL"),
        "--enable-native-access=ALL-UNNAMED",
        "--sun-misc-unsafe-memory-access=allow",
        "-XX:TieredStopAtLevel=1",
    ]
    command = [*java, "-XX:+UseSerialGC", "-cp", f"{jars}/*", f"{toolchain.JAVA_SOURCES}/ZetaSqlBridge.java"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8")


def _call(method: str, request: Mapping[str, Any]) -> dict[str, Any]:
    with _one_at_a_time:
        bridge = _bridge()
        assert bridge.stdin and bridge.stdout
        print(method, json.dumps(request), file=bridge.stdin, flush=True)
        status, _, answer = bridge.stdout.readline().partition(" ")
        if not status:
            _bridge.cache_clear()
    if status != "ok":
        raise ApiError(400, answer.strip().partition(": ")[2] or "ZetaSQL has stopped.", "invalidQuery")
    return dict(json.loads(answer))
