"""spark_reader PORT SETTING=VALUE...: a Spark session that answers the SQL that is posted to it."""

from __future__ import annotations

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession, functions

from bq2hive.sandbox.analyst import as_json
from bq2hive.sandbox.processes import LOOPBACK

# Python would convert these by rules of its own, so Spark prints them.
_PRINTED = ("date", "timestamp", "array", "struct", "map")


def _rows(sql: str) -> list[list[Any]]:
    # Spark keeps a table's list of files until its session ends, and each query here is a new analyst's.
    frame = SparkSession.active().newSession().sql(sql)
    numbered = frame.toDF(*(f"column_{number}" for number in range(len(frame.columns))))
    shown = (
        functions.col(name).cast("string") if kind.startswith(_PRINTED) else name for name, kind in numbered.dtypes
    )
    return [list(map(as_json, row)) for row in numbered.select(*shown).collect()]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        from py4j.protocol import Py4JJavaError

        reply: dict[str, Any]
        try:
            reply = {"data": _rows(self.rfile.read(int(self.headers["Content-Length"])).decode())}
        except (PySparkException, Py4JJavaError) as error:
            reply = {"error": {"message": str(error)}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    settings = dict(argument.split("=", 1) for argument in sys.argv[2:])
    SparkSession.builder.master("local[*]").config(map=dict(settings)).enableHiveSupport().getOrCreate()
    HTTPServer((LOOPBACK, int(sys.argv[1])), _Handler).serve_forever()
