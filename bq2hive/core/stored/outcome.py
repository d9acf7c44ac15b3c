"""What became of a table: the record behind the terminal's summary, the JSON output and the report."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from bq2hive.core.errors import Bq2HiveError, Failed, Refused

Status = Literal[
    "planned",
    "published",
    "unchanged",
    "skipped",
    "refused",
    "failed",
    "verified",
    "differs",
    "source_changed",
    "erased",
    "finished",
]
_UNHAPPY = ("refused", "failed", "differs", "source_changed")


@dataclass
class Outcome:
    """`checks` maps each check that passed to its time, and `stages` each stage to its start and end (Unix seconds).

    `warnings` are those of the `notes` that every command prints. `examples` holds row values. It is for the
    terminal, and is left out of every stored form. So are the `files` that `plan --out` writes for a view,
    by their suffix.
    """

    source: str
    target: str
    status: Status = "planned"
    rows: int | None = None
    bytes_copied: int = 0
    ddl: list[str] = field(default_factory=list)
    error: str | None = None
    reason: str | None = None
    action: str = ""
    why: str = ""
    where: str = ""
    description: str = ""
    rows_read: int | None = 0
    source_bytes: int = 0
    bytes_to_read: int = 0
    query_bytes: int = 0
    cost_unknown: bool = False
    cost: dict[str, float] = field(default_factory=dict)
    load: str | None = None
    snapshot: str | None = None
    encoding: str | None = None
    provisional: bool = False
    fallbacks: list[str] = field(default_factory=list)
    readers: list[str] = field(default_factory=list)
    renames: dict[str, str] = field(default_factory=dict)
    kept_as_text: dict[str, str] = field(default_factory=dict)
    masked: dict[str, str] = field(default_factory=dict)
    accepted_policies: list[str] = field(default_factory=list)
    erasures: list[dict[str, Any]] = field(default_factory=list)
    run_by: str = ""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checks: dict[str, float] = field(default_factory=dict)
    stages: dict[str, tuple[float, float]] = field(default_factory=dict)
    removed: dict[str, int] = field(default_factory=dict)
    kind: Literal["table", "view"] = "table"
    proved: bool | None = None
    frozen_copy: bool = False
    examples: str = ""
    files: dict[str, str] = field(default_factory=dict)

    @property
    def unhappy(self) -> bool:
        return self.status in _UNHAPPY

    def warn(self, lines: list[str]) -> None:
        """In place of any earlier warnings."""
        self.notes = [note for note in self.notes if note not in self.warnings] + lines
        self.warnings = lines

    def fail(self, error: Bq2HiveError) -> Outcome:
        self.status = "refused" if isinstance(error, Refused) else "failed"
        self.error, self.reason, self.examples = str(error), error.reason, error.examples
        return self

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("examples", "files")}


@dataclass
class Result:
    """What a command did, table by table. `totals` holds a plan's estimates."""

    tables: list[Outcome]
    totals: dict[str, Any] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not any(outcome.unhappy for outcome in self.tables)

    def to_json(self) -> dict[str, Any]:
        return {"tables": [outcome.to_json() for outcome in self.tables]} | (
            {"totals": self.totals} if self.totals else {}
        )

    def raise_for_failures(self) -> None:
        if unhappy := [outcome for outcome in self.tables if outcome.unhappy]:
            raise Failed("\n".join(f"{outcome.source}: {outcome.error}" for outcome in unhappy), reason="tables_failed")
