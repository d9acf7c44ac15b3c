"""What the tests of masks and erasure share: the key, and a search of everything that bq2hive leaves behind."""

import hmac
import io
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import orc

KEY = "a-key-that-nobody-may-ever-find"


def hashed(value):
    return hmac.new(KEY.encode(), str(value).encode(), "sha256").hexdigest()


def erase(rig, manifest, column, *values, options=("--yes",), site=None):
    (file := rig.folder.with_name(f"{rig.db}-values.txt")).write_text("".join(f"{value}\r\n" for value in values))
    return rig.cli_json("erase", manifest, "--column", column, "--values", file, *options, site=site)[1]


def stored_bytes(rig):
    """The test's files on the cluster and on this machine, decoded, with their names and what Hive's catalogue says."""
    local = (path for folder in (rig.root / ".bq2hive", rig.folder) for path in folder.rglob("*") if path.is_file())
    files = _on_the_cluster(rig) | {str(path): path.read_bytes() for path in local}
    catalogue = [rig.sql(f"DESCRIBE FORMATTED {table}") for table in rig.tables()]
    assert not rig.staged()
    return repr((list(files), catalogue, list(map(_rows_in, files.values())))).encode() + b"".join(files.values())


def stored_rows(rig):
    """Those of every data file on the cluster, published or not. An ACID table's are wrapped."""
    return [
        row.get("row", row) or {"id": None} for content in _on_the_cluster(rig).values() for row in _rows_in(content)
    ]


def _on_the_cluster(rig):
    parents = (rig.settings["warehouse"], "/user/hive/warehouse")
    with tempfile.TemporaryDirectory() as fetched:
        for number, parent in enumerate(parents):
            Path(fetched, str(number)).mkdir()
            found = (line.split()[-1] for line in rig.hadoop("fs", "-ls", "-d", f"{parent}/*").splitlines())
            for folder in (name for name in found if name.removesuffix(".db").endswith(rig.db)):
                rig.hadoop("fs", "-get", folder, Path(fetched, str(number)))
        return {
            str(path.relative_to(fetched)): path.read_bytes() for path in Path(fetched).rglob("*") if path.is_file()
        }


def _rows_in(content):
    read = {b"PAR": pq.read_table, b"ORC": lambda file: orc.ORCFile(file).read()}.get(content[:3])
    return read(io.BytesIO(content)).to_pylist() if read else []
