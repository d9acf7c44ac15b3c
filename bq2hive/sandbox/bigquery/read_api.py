"""The Storage Read API over gRPC and TLS, with the client library's own message types."""

from __future__ import annotations

import math
import re
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import grpc
import pyarrow as pa
from google.cloud.bigquery_storage_v1 import types
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from bq2hive.core.model.schema import TableName, walk
from bq2hive.sandbox.bigquery.access import masked, open_table
from bq2hive.sandbox.bigquery.sql import restrict, visible
from bq2hive.sandbox.bigquery.store import Store, Version
from bq2hive.sandbox.processes import LOOPBACK
from bq2hive.sandbox.rules import Rules
from bq2hive.sandbox.webserver import ApiError, Faults

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    412: grpc.StatusCode.FAILED_PRECONDITION,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
_CODECS = {0: None, 1: "lz4", 2: "zstd"}
_STREAM_BYTES = 64 << 20
_RESPONSE_BYTES = 2 << 20
_SESSION_SECONDS, _QUOTA_DELAY_SECONDS = 6 * 3600, 0.2
_REMEMBERED_STREAMS = _REMEMBERED_BATCHES = 5000


@dataclass(frozen=True)
class _Rows:
    """What a session reads. Equal ones share their serialised batches, so a repeated read costs the stand-in little."""

    table: TableName
    identity: str
    codec: str | None
    rows: pa.Table = field(compare=False)
    per_response: int


@dataclass(frozen=True)
class _Stream:
    of: _Rows
    start: int
    end: int


class ReadApi:
    def __init__(self, root: Path, faults: Faults, token: str) -> None:
        self._root, self._store, self._faults, self._token = root, Store(root), faults, token
        self._open: set[object] = set()
        self._streams: OrderedDict[str, _Stream] = OrderedDict()

    def create_read_session(self, request: Any, context: grpc.ServicerContext) -> Any:
        with self._call(context):
            session = request.read_session
            name = TableName(*session.table.split("/")[1::2])
            self._faults.check("create_read_session", str(name))
            rules = Rules.of(self._root)
            rules.require_reading("bigquery.readsessions.create", request.parent)
            if session.data_format != types.DataFormat.ARROW:
                raise ApiError(400, "The stand-in serves Arrow only.")
            modifiers = session.table_modifiers
            pinned = modifiers.snapshot_time.ToMilliseconds() if modifiers.HasField("snapshot_time") else None
            version, options = open_table(self._store, rules, name, pinned), session.read_options
            rows = _as_broken(_select(version, options, rules), rules)
            codec = _CODECS[options.arrow_serialization_options.buffer_compression]
            session.name = f"{request.parent}/locations/us/sessions/{uuid.uuid4().hex}"
            session.arrow_schema.serialized_schema = rows.schema.serialize().to_pybytes()
            session.estimated_row_count, session.estimated_total_bytes_scanned = len(rows), rows.nbytes
            session.expire_time.FromSeconds(int(time.time()) + _SESSION_SECONDS)
            # Even a small stream takes several responses, so that it can break halfway.
            step = max(100, math.ceil(len(rows) / max(4, rows.nbytes / _RESPONSE_BYTES)))
            identity = repr((version.path, rows.column_names, options.row_restriction, rules))
            read = _Rows(name, identity, codec, rows, step)
            for number, span in enumerate(_split(read, request.max_stream_count or 1000)):
                stream = session.streams.add(name=f"{session.name}/streams/{number}")
                self._streams[stream.name] = _Stream(read, *span)
            while len(self._streams) > _REMEMBERED_STREAMS:
                self._streams.popitem(last=False)
            return session

    def read_rows(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        with self._call(context):
            stream = self._streams.get(request.read_stream)
            if stream is None:
                raise ApiError(412, "The read session has expired.")
            self._faults.check("read_rows", str(stream.of.table))
            rules = Rules.of(self._root)
            rules.require_reading("bigquery.readsessions.getData", request.read_stream.partition("/locations")[0])
            if request.offset > stream.end - stream.start:
                raise ApiError(412, f"The offset {request.offset} is past the end of the stream.")
            offset = 0 if "stream_offset" in rules.broken else request.offset
            with self._within_quota(rules):
                for start in range(stream.start + offset, stream.end, stream.of.per_response):
                    self._faults.check("send_rows", str(stream.of.table))
                    yield from _responses(stream.of, start, min(stream.of.per_response, stream.end - start))

    @contextmanager
    def _within_quota(self, rules: Rules) -> Iterator[None]:
        self._open.add(this := object())
        try:
            if len(self._open) > rules.open_streams:
                raise ApiError(429, "The project has too many open streams.", retry_delay=_QUOTA_DELAY_SECONDS)
            yield
        finally:
            self._open.discard(this)

    @contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            if dict(context.invocation_metadata()).get("authorization") != f"Bearer {self._token}":
                raise ApiError(401, "Request had invalid authentication credentials.")
            yield
        except ApiError as error:
            status = status_pb2.Status(code=_CODES[error.status].value[0], message=str(error))
            if error.info:
                status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.info))
            if error.retry_delay:
                asked = error_details_pb2.RetryInfo()
                asked.retry_delay.FromMilliseconds(int(error.retry_delay * 1000))
                status.details.add().Pack(asked)
            context.abort_with_status(rpc_status.to_status(status))


def _select(version: Version, options: Any, rules: Rules) -> pa.Table:
    table, restriction = version.table, options.row_restriction
    if not table.stored or table.staleness:
        raise ApiError(400, f"The stand-in reads neither a {table.kind} nor one with max_staleness: {table.name}.")
    if "time_filter" in rules.broken:
        restriction = restriction.replace("+00'", "+05'")
    if "hash_filter" in rules.broken and "FARM_FINGERPRINT" in restriction:
        raise ApiError(400, "The stand-in was told to refuse this function.")
    # The real service sends rows that the Write API buffered. Whether it sends those of insertAll is not documented.
    rows = version.rows() if version.resource["sandbox"].get("writeApi") else version.rows().slice(0, table.rows)
    rows = restrict(table, visible(version, masked(version, rows), rules.time_zone), restriction, rules.time_zone)
    wanted = {name.lower() for name in options.selected_fields or (column.name for column in table.fields)}
    if unknown := wanted - {name.lower() for name in rows.column_names}:
        raise ApiError(400, f"The following selected fields do not exist in the table schema: {min(unknown)}")
    for path, inner in walk([column for column in table.fields if column.name.lower() in wanted]):
        if inner.type == "INTERVAL" or inner.picoseconds:
            raise ApiError(400, f"The stand-in does not send {path} directly: the real service may cut it.")
    return rows.select([name for name in rows.column_names if name.lower() in wanted])


def _as_broken(rows: pa.Table, rules: Rules) -> pa.Table:
    if "column_names" in rules.broken:
        rows = rows.rename_columns([re.sub(r"\W", "_", name, flags=re.ASCII) for name in rows.column_names])
    # Each of these spoils the values of one column of the canary's.
    for assumption, name in (("values", "huge"), ("interval", "span"), ("picoseconds", "pico"), ("view", "doubled")):
        if assumption in rules.broken and name in rows.column_names:
            place = rows.column_names.index(name)
            rows = rows.set_column(place, rows.field(place), pa.nulls(len(rows), rows.field(place).type))
    return rows


def _split(read: _Rows, at_most: int) -> list[tuple[int, int]]:
    """No stream for no rows. Where more streams are allowed than the rows need, the second one is empty."""
    if not (total := len(read.rows)):
        return []
    count, steps = (
        min(at_most, max(2, math.ceil(read.rows.nbytes / _STREAM_BYTES))),
        math.ceil(total / read.per_response),
    )
    bounds = [min(total, steps * number // count * read.per_response) for number in range(count + 1)]
    if count < at_most:
        bounds.insert(1, bounds[1])
    return list(pairwise(bounds))


@lru_cache(_REMEMBERED_BATCHES)
def _responses(read: _Rows, start: int, length: int) -> list[bytes]:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=read.codec, use_threads=False)
    batches = read.rows.slice(start, length).combine_chunks().to_batches()
    with pa.ipc.new_stream(sink, read.rows.schema, options=options) as writer:
        writer.write_table(pa.Table.from_batches(batches))
    _, *messages = pa.ipc.MessageReader.open_stream(sink.getvalue())
    return [
        types.ReadRowsResponse.pb()(
            row_count=len(batch), arrow_record_batch={"serialized_record_batch": bytes(message.serialize())}
        ).SerializeToString()
        for batch, message in zip(batches, messages, strict=True)
    ]


def start_read_api(root: Path, port: int, faults: Faults, token: str) -> grpc.Server:
    api = ReadApi(root, faults, token)
    methods = {
        "CreateReadSession": grpc.unary_unary_rpc_method_handler(
            api.create_read_session,
            types.CreateReadSessionRequest.pb().FromString,
            types.ReadSession.pb().SerializeToString,
        ),
        "ReadRows": grpc.unary_stream_rpc_method_handler(api.read_rows, types.ReadRowsRequest.pb().FromString),
    }
    service = grpc.method_handlers_generic_handler("google.cloud.bigquery.storage.v1.BigQueryRead", methods)
    server = grpc.server(ThreadPoolExecutor(64), [service], options=[("grpc.max_send_message_length", 128 << 20)])
    identity = (root / "tls" / "server.pem").read_bytes()
    server.add_secure_port(f"{LOOPBACK}:{port}", grpc.ssl_server_credentials([(identity, identity)]))
    server.start()
    return server
