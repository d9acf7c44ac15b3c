"""The Storage Read API, as Arrow record batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
import pyarrow as pa
from google.api_core import exceptions
from google.auth.credentials import Credentials
from google.auth.transport.grpc import AuthMetadataPlugin

from bq2hive.core.config.site import Site
from bq2hive.core.errors import Failed
from bq2hive.core.model.schema import TableName
from bq2hive.systems import google
from bq2hive.systems.google_errors import errors
from bq2hive.systems.google_permissions import Need
from bq2hive.systems.retries import retried

_WORKERS_PER_CHANNEL = 4


class SessionExpired(Failed):
    """The session's streams cannot be resumed, so its read must start again."""


@dataclass(frozen=True)
class ReadSession:
    table: TableName
    streams: tuple[str, ...]
    schema_hex: str
    expires: float


class ReadApi:
    def __init__(self, site: Site, login: Credentials) -> None:
        from google.cloud.bigquery_storage_v1 import types

        self._site, self._types = site, types
        self._project = site.bigquery.billing_project or site.bigquery.project
        count = -(-site.tuning.workers // _WORKERS_PER_CHANNEL)
        self._clients = itertools.cycle([_client(site, login) for _ in range(count)])

    def open(
        self, table: TableName, columns: Sequence[str], condition: str, snapshot_ms: int | None, max_streams: int
    ) -> ReadSession:
        types = self._types
        request = types.CreateReadSessionRequest.pb()(parent=f"projects/{self._project}", max_stream_count=max_streams)
        wanted = request.read_session
        wanted.table = "projects/{}/datasets/{}/tables/{}".format(*table)
        wanted.data_format = types.DataFormat.ARROW
        wanted.read_options.selected_fields.extend(columns)
        wanted.read_options.row_restriction = condition
        codecs = types.ArrowSerializationOptions.CompressionCodec
        # Outside Google every byte on the wire is egress, and ZSTD sends the fewest. Inside, LZ4 costs the least time.
        codec = codecs.LZ4_FRAME if self._site.prices.reader_in_google else codecs.ZSTD
        wanted.read_options.arrow_serialization_options.buffer_compression = codec
        if snapshot_ms:
            wanted.table_modifiers.snapshot_time.FromMilliseconds(snapshot_ms)

        def create() -> Any:
            with errors(f"Opening {table} for reading", Need("bigquery.tables.getData", table.project, self._project)):
                wrapped = types.CreateReadSessionRequest.wrap(request)
                return types.ReadSession.pb(next(self._clients).create_read_session(wrapped, retry=None, timeout=600))

        session = retried(self._site.tuning, create)
        streams = tuple(stream.name for stream in session.streams)
        return ReadSession(table, streams, session.arrow_schema.serialized_schema.hex(), session.expire_time.seconds)

    def batches(self, session: ReadSession, stream: str, offset: int = 0) -> Iterator[pa.RecordBatch]:
        """Every row of the stream from `offset` on, once: a broken stream resumes at the row where it broke."""
        schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(session.schema_hex)))
        responses = None

        def receive() -> Any:
            nonlocal responses
            current, responses = responses, None
            with errors(f"Reading {session.table}", Need("bigquery.readsessions.getData", self._project)):
                try:
                    request = self._types.ReadRowsRequest(read_stream=stream, offset=offset)
                    current = current or next(self._clients).read_rows(request, retry=None)
                    response = next(current, None)
                except (exceptions.FailedPrecondition, exceptions.NotFound) as error:
                    raise SessionExpired(
                        f"Reading {session.table}: {error.message}", reason="session_expired"
                    ) from error
            responses = current
            return response

        try:
            while (response := retried(self._site.tuning, receive)) is not None:
                message = self._types.ReadRowsResponse.pb(response).arrow_record_batch.serialized_record_batch
                if message:
                    batch = pa.ipc.read_record_batch(pa.py_buffer(message), schema)
                    offset += len(batch)
                    yield batch
        finally:
            if responses:
                responses.cancel()


def _client(site: Site, login: Credentials) -> Any:
    """The generated client, without the wrapper that would retry by itself for a day."""
    from google.cloud.bigquery_storage_v1.services.big_query_read import BigQueryReadClient, transports

    settings = site.google
    tls = grpc.ssl_channel_credentials(settings.ca_file.read_bytes() if settings.ca_file else None)
    token = grpc.metadata_call_credentials(AuthMetadataPlugin(login, google.token_request(settings)))
    options = {
        "grpc.max_receive_message_length": -1,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.keepalive_time_ms": 120_000,
        "grpc.max_reconnect_backoff_ms": 5000,
    } | ({"grpc.http_proxy": settings.proxy} if settings.proxy else {})
    address = settings.read_api_endpoint or "bigquerystorage.googleapis.com:443"
    channel = grpc.secure_channel(address, grpc.composite_channel_credentials(tls, token), list(options.items()))
    return BigQueryReadClient(transport=transports.BigQueryReadGrpcTransport(channel=channel))
