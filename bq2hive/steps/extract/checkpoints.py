"""Remembers the finished pieces of a large load, so that a killed run does not pay for them again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from bq2hive.core.model.names import Target, short_hash
from bq2hive.core.plan.records import StagedFile, TablePlan, Written
from bq2hive.core.sql.digest import Digest
from bq2hive.core.sql.readback import Sample
from bq2hive.core.stored.json_records import from_json, to_json
from bq2hive.core.values.hazards import Hazard
from bq2hive.core.values.partitions import Values
from bq2hive.systems.read_api import ReadSession
from bq2hive.systems.state import State
from bq2hive.systems.storage import Store


@dataclass(frozen=True)
class _Piece:
    """A Written without its example values."""

    rows: int
    files: list[StagedFile]
    findings: list[tuple[Hazard, list[str]]]
    lossy_keys: set[str]
    samples: list[Sample]
    digests: list[tuple[Values, Digest]]
    highest: int | None
    readers: dict[str, str]
    restarted: bool
    unit_rows: dict[str, int] = field(default_factory=dict)
    unpinned: bool = False


def resumable_load(state: State, target: Target) -> str | None:
    return (state.recall(f"resume/{target}/load") or " ").split(" ")[0] or None


def forget_load(state: State, target: Target) -> None:
    state.forget(f"resume/{target}/")


class Checkpoints:
    """Pieces are reused only for the same `settings` and published load, and while their files are staged."""

    def __init__(self, state: State, store: Store, plan: TablePlan, settings: str, new_load_id: str) -> None:
        self._state, self._prefix = state, f"resume/{plan.request.target}/"
        loads = [load.id for load in plan.ledger.loads] if plan.ledger else []
        signature = short_hash(repr((settings, store.uri, plan.facts.root, loads)), 24)
        self.load_id, _, known = (state.recall(f"{self._prefix}load") or "").partition(" ")
        self.abandoned = self.load_id if known != signature else ""
        if known != signature:
            forget_load(state, plan.request.target)
            self.load_id = new_load_id
            state.remember(f"{self._prefix}load", f"{self.load_id} {signature}")
        self._staged = store.sizes(f"{self.load_id}/") if known == signature else {}
        self.on_files: Callable[[list[StagedFile]], None] = lambda files: None

    def piece(self, name: str) -> Written | None:
        text = self._state.recall(self._prefix + name)
        piece = from_json(_Piece, text) if text else None
        if piece is None or any(self._staged.get(f"{self.load_id}/{f.path}") != f.bytes for f in piece.files):
            return None
        findings = {hazard: dict.fromkeys(paths, "") for hazard, paths in piece.findings}
        return replace(Written(**vars(piece)), findings=findings, digests=dict(piece.digests))

    def save_piece(self, name: str, written: Written) -> None:
        findings = [(hazard, list(paths)) for hazard, paths in written.findings.items()]
        kept = {name: value for name, value in vars(written).items() if name != "each_row"}
        piece = replace(_Piece(**kept), findings=findings, digests=list(written.digests.items()))
        fresh = [file for file in written.files if f"{self.load_id}/{file.path}" not in self._staged]
        self._staged |= {f"{self.load_id}/{file.path}": file.bytes for file in fresh}
        self._state.remember(self._prefix + name, to_json(piece).decode())
        self.on_files(fresh)

    def session(self, identity: str) -> ReadSession | None:
        text = self._state.recall(f"{self._prefix}session/{identity}")
        return from_json(ReadSession, text) if text else None

    def save_session(self, identity: str, session: ReadSession | None) -> None:
        text = to_json(session).decode() if session else ""
        self._state.remember(f"{self._prefix}session/{identity}", text)
