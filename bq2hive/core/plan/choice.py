"""Chooses the encoding in which this Hive reads every value that a table holds, or says why there is none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.types import source_paths
from bq2hive.core.plan import explain
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.values.encodings import Encoding, EncodingSupport, HiveProfile
from bq2hive.core.values.hazards import Findings, Hazard

ProfileOf = Callable[[bool], HiveProfile]
"""The profile of the files that Hive writes (True) or that bq2hive writes (False)."""


@dataclass(frozen=True)
class Choice:
    """`final` is what is published. `staged` is what bq2hive writes, which is nothing on the JDBC route."""

    final: Encoding
    staged: Encoding | None
    misread: frozenset[Hazard]


class NeedsReload(Refused):
    """The new rows cannot stand beside the files that would stay."""

    def __init__(self, why: Why) -> None:
        cause = f"The table must be rebuilt: {explain.reason(Reason(why))}."
        super().__init__(cause, "Use --force.", "needs_force")
        self.why = why


def choices(plan: TablePlan, profile_of: ProfileOf, wanted_format: str | None = None) -> Iterator[Choice]:
    """Best first, and lazily, since most sites never need to learn what their Hive writes."""
    options = plan.request.options
    wanted_format = wanted_format or ("orc" if options.table_type == "acid" else options.format)
    if not plan.needs_hive_to_write:
        for reading in _remembered_first(plan, profile_of(False).candidates(wanted_format)):
            yield Choice(reading.encoding, reading.encoding, reading.misread)
    try:
        by_hive = profile_of(True).candidates(wanted_format)
    except Failed as error:
        # Where Hive may not write, a table that only might have been helped by that gets the ordinary refusal.
        if plan.needs_hive_to_write or error.reason not in ("permission_denied", "hive_rejected"):
            raise
        return
    for final in _remembered_first(plan, by_hive):
        if plan.route == "jdbc":
            yield Choice(final.encoding, None, final.misread)
            continue
        for staged in profile_of(False).candidates("parquet"):
            yield Choice(final.encoding, staged.encoding, final.misread | staged.misread_by_rows)


def choose(plan: TablePlan, profile_of: ProfileOf, found: Findings, begun: Choice | None = None) -> Choice:
    """`begun` is the choice that the files were written in, which stands unless it misreads what they hold."""
    base = plan.builds_on
    met = {*found, *(base.hazards if base else ())}
    if begun and begun.misread.isdisjoint(met):
        return begun
    for choice in choices(plan, profile_of):
        if (base is None or choice.final.name == base.encoding) and choice.misread.isdisjoint(met):
            return choice
    # Hive rewrites only some partitions of a table, and the others keep their files.
    for choice in choices(plan, profile_of) if base else ():
        if (
            base
            and choice.final.by_hive
            and choice.final.format == base.definition.format
            and choice.misread.isdisjoint(met)
        ):
            return choice
    if base and any(choice.misread.isdisjoint(met) for choice in choices(plan, profile_of)):
        raise NeedsReload(Why.NEEDS_OTHER_ENCODING)
    raise _refusal(plan, profile_of, found)


def _remembered_first(plan: TablePlan, readings: list[EncodingSupport]) -> list[EncodingSupport]:
    remembered = plan.published.encoding if plan.published and not plan.facts.force else None
    return sorted(readings, key=lambda reading: reading.encoding.name != remembered)


def _offenders(choice: Choice, found: Findings) -> dict[str, tuple[Hazard, str]]:
    return {
        path: (hazard, example)
        for hazard in sorted(choice.misread & set(found))
        for path, example in found[hazard].items()
    }


def _refusal(plan: TablePlan, profile_of: ProfileOf, found: Findings) -> Refused:
    wanted = plan.request.options.format
    nearest = min((_offenders(choice, found) for choice in choices(plan, profile_of)), key=len, default=None)
    if not nearest:
        cause = f"This Hive read none of the {'' if wanted == 'auto' else f'{wanted} '}test files right."
        return Refused(cause, "`bq2hive doctor` shows what it made of each.", "no_usable_format")
    paths = source_paths(plan.layout.columns)
    causes = "; ".join(f"{paths[path]} holds {hazard}" for path, (hazard, _) in nearest.items())
    remedy = f"Keep as text with `types: {{{', '.join(f'{_yaml_key(paths[path])}: string' for path in nearest)}}}`."
    if (
        wanted != "auto"
        and _any_safe(choices(plan, profile_of, "auto"), found)
        and plan.request.options.table_type != "acid"
    ):
        remedy = f"Set `format: auto`, which has a right encoding. Or: {remedy}"
    return Refused(
        f"This Hive would misread {'the table' if wanted == 'auto' else f'the table as {wanted}'}: {causes}.",
        remedy,
        "unsupported_value",
        examples="; ".join(f"{paths[path]} = {example}" for path, (_, example) in nearest.items() if example),
    ).unless_as_text(paths[path] for path in nearest)


def _any_safe(candidates: Iterator[Choice], met: Collection[Hazard]) -> bool:
    return any(choice.misread.isdisjoint(met) for choice in candidates)


def _yaml_key(path: str) -> str:
    return path if path.replace(".", "_").isidentifier() else "'" + path.replace("'", "''") + "'"
