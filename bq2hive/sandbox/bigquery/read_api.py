"""The Storage Read API over gRPC and TLS, with the client library's own message types."""

from __future__ import annotations

import math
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

from bq2hive.core.model.schema import TableName, walk
from bq2hive.sandbox.bigquery.sql import restrict
from bq2hive.sandbox.bigquery.store import Store, Version
from bq2hive.sandbox.processes import LOOPBACK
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
_SESSION_SECONDS = 6 * 3600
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
    def __init__(self, store: Store, faults: Faults, token: str) -> None:
        self._store, self._faults, self._token = store, faults, token
        self._streams: OrderedDict[str, _Stream] = OrderedDict()

    def create_read_session(self, request: Any, context: grpc.ServicerContext) -> Any:
        with self._call(context):
            session = request.read_session
            name = TableName(*session.table.split("/")[1::2])
            self._faults.check("create_read_session", str(name))
            if session.data_format != types.DataFormat.ARROW:
                raise ApiError(400, "The stand-in serves Arrow only.")
            modifiers = session.table_modifiers
            pinned = modifiers.snapshot_time.ToMilliseconds() if modifiers.HasField("snapshot_time") else None
            version, options = self._store.get(name, pinned), session.read_options
            rows = _select(version, options)
            codec = _CODECS[options.arrow_serialization_options.buffer_compression]
            session.name = f"{request.parent}/locations/us/sessions/{uuid.uuid4().hex}"
            session.arrow_schema.serialized_schema = rows.schema.serialize().to_pybytes()
            session.estimated_row_count, session.estimated_total_bytes_scanned = len(rows), rows.nbytes
            session.expire_time.FromSeconds(int(time.time()) + _SESSION_SECONDS)
            # Even a small stream takes several responses, so that it can break halfway.
            step = max(100, math.ceil(len(rows) / max(4, rows.nbytes / _RESPONSE_BYTES)))
            read = _Rows(name, repr((version.path, rows.column_names, options.row_restriction)), codec, rows, step)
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
            if request.offset > stream.end - stream.start:
                raise ApiError(412, f"The offset {request.offset} is past the end of the stream.")
            for start in range(stream.start + request.offset, stream.end, stream.of.per_response):
                self._faults.check("send_rows", str(stream.of.table))
                yield from _responses(stream.of, start, min(stream.of.per_response, stream.end - start))

    @contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            if dict(context.invocation_metadata()).get("authorization") != f"Bearer {self._token}":
                raise ApiError(401, "Request had invalid authentication credentials.")
            yield
        except ApiError as error:
            context.abort(_CODES[error.status], str(error))


def _select(version: Version, options: Any) -> pa.Table:
    table = version.table
    if not table.stored:
        raise ApiError(400, f"Only tables can be read through this API; {table.name} is a {table.kind}.")
    # Whether the real service sends the streaming buffer is not documented. Leaving it out is the harder case.
    rows = restrict(table, version.rows().slice(0, table.rows), options.row_restriction)
    wanted = {name.lower() for name in options.selected_fields or (column.name for column in table.fields)}
    if unknown := wanted - {name.lower() for name in rows.column_names}:
        raise ApiError(400, f"The following selected fields do not exist in the table schema: {min(unknown)}")
    for path, inner in walk([column for column in table.fields if column.name.lower() in wanted]):
        if inner.type == "INTERVAL" or inner.picoseconds:
            raise ApiError(400, f"The stand-in does not send {path} directly: the real service may cut it.")
    return rows.select([name for name in rows.column_names if name.lower() in wanted])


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


def start_read_api(root: Path, port: int, store: Store, faults: Faults, token: str) -> grpc.Server:
    api = ReadApi(store, faults, token)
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
