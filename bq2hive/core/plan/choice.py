"""Chooses the encoding in which this Hive reads every value that a table holds, or says why there is none.

Of several, it takes the one in which the site's other readers make the fewest mistakes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from bq2hive.core.errors import Failed, Refused
from bq2hive.core.model.types import Column, source_paths, walk_columns
from bq2hive.core.plan import explain, resync
from bq2hive.core.plan.reasons import Reason, Why
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.encodings import ENCODINGS, Encoding, EncodingSupport, HiveProfile
from bq2hive.core.values.hazards import Findings, Hazard, added_hazards, possible_hazards
from bq2hive.core.values.probe_rows import every_hazard
from bq2hive.core.values.readers import Readers, mistakes
from bq2hive.core.values.shaping import arrow_schema

ProfileOf = Callable[[bool], HiveProfile]
"""The profile of the files that Hive writes (True) or that bq2hive writes (False)."""


@dataclass(frozen=True)
class Choice:
    """`final` is what is published. `staged` is what bq2hive writes, which is nothing on the JDBC route.

    With `converts`, Hive writes every partition again, since a reader would treat the old files otherwise than the new.
    """

    final: Encoding
    staged: Encoding | None
    misread: frozenset[Hazard]
    converts: bool = False


class NeedsReload(Refused):
    """The new rows cannot stand beside the files that would stay."""

    def __init__(self, why: Why) -> None:
        cause = f"The table must be rebuilt: {explain.reason(Reason(why))}."
        super().__init__(cause, "Use --force.", "needs_force")
        self.why = why


def hazards_to_expect(plan: TablePlan) -> frozenset[Hazard]:
    """Those in arrays and structs that the table could come to hold."""
    columns, old = plan.layout.columns, plan.published
    if not any(column.repeated or column.fields for column in columns):
        return frozenset()
    added = added_hazards(columns, resync.added_paths(plan, old)) if old else ()
    return frozenset({*possible_hazards(arrow_schema(columns), every_hazard()), *added})


def choices(plan: TablePlan, profile_of: ProfileOf, wanted_format: str | None = None) -> Iterator[Choice]:
    """Best first, and lazily, since most sites never need to learn what their Hive writes."""
    return chain(_written_by_us(plan, profile_of, wanted_format), _written_by_hive(plan, profile_of, wanted_format))


def _wanted(plan: TablePlan, wanted_format: str | None) -> str:
    options = plan.request.options
    return wanted_format or ("orc" if options.table_type == "acid" else options.format)


def _written_by_us(plan: TablePlan, profile_of: ProfileOf, wanted_format: str | None = None) -> Iterator[Choice]:
    if not plan.needs_hive_to_write:
        for reading in _remembered_first(plan, profile_of(False).candidates(_wanted(plan, wanted_format))):
            yield Choice(reading.encoding, reading.encoding, reading.misread)


def _written_by_hive(plan: TablePlan, profile_of: ProfileOf, wanted_format: str | None = None) -> Iterator[Choice]:
    try:
        by_hive = profile_of(True).candidates(_wanted(plan, wanted_format))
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
    """`begun` is the choice that the files were written in. It stands unless their rows make another better."""
    base = plan.builds_on
    met = {*found, *(base.hazards if base else ())}

    def right_in_hive(candidates: Iterable[Choice]) -> Iterator[Choice]:
        return (choice for choice in candidates if choice.misread.isdisjoint(met))

    standing = list(right_in_hive([begun] if begun else []))
    if base and standing:
        return standing[0]
    if base:
        chosen = _beside(base, plan, lambda: right_in_hive(choices(plan, profile_of)))
    else:
        ours = [*standing, *right_in_hive(_written_by_us(plan, profile_of))]
        chosen = _best_for_other_readers(plan, ours, right_in_hive(_written_by_hive(plan, profile_of)), met)
    if chosen:
        return chosen
    if base and any(right_in_hive(choices(plan, profile_of))):
        raise NeedsReload(Why.NEEDS_OTHER_ENCODING)
    raise _refusal(plan, profile_of, found)


def for_first_rows(plan: TablePlan, profile_of: ProfileOf, found: Findings, planned: Choice) -> Choice:
    """Another encoding of our own, if Hive would misread these rows in the planned one and not in that."""
    if planned.final.by_hive or planned.misread.isdisjoint(found):
        return planned
    right = [choice for choice in _written_by_us(plan, profile_of) if choice.misread.isdisjoint(found)]
    return _best_for_other_readers(plan, right, iter(()), found) or planned


def ordinary_hazards(columns: Sequence[Column]) -> set[Hazard]:
    """Those that the types alone promise."""
    return {Hazard("timestamp", "column") for _, column in walk_columns(columns) if column.type == "timestamp"}


def _best_for_other_readers(
    plan: TablePlan, first: Sequence[Choice], by_hive: Iterator[Choice], met: Collection[Hazard]
) -> Choice | None:
    """Those `by_hive` are asked for only if they may be needed, since that can start a probe."""
    hazards = {*met, *ordinary_hazards(plan.layout.data_columns())}

    def score(choice: Choice) -> tuple[int, bool, int]:
        return mistakes(plan.facts.readers, choice.final, hazards)

    best = min(first, key=score, default=None)
    # Whoever sets the format gets our own files, unless they have had Hive write the table again.
    may_ask_hive = plan.request.options.format == "auto" or (plan.published and plan.published.written_by_hive)
    if best and not best.final.by_hive and not (may_ask_hive and score(best)[0]):
        return best
    return min([*first, *by_hive], key=score, default=None)


def _beside(base: Load, plan: TablePlan, candidates: Callable[[], Iterator[Choice]]) -> Choice | None:
    """For new files in a table whose other partitions keep theirs."""
    old = ENCODINGS[base.encoding]
    for choice in candidates():
        if choice.final == old or may_join(base, choice.final, plan.facts.readers):
            return choice
    rewritten = (choice for choice in candidates() if choice.final.by_hive and choice.final.format == old.format)
    return next((replace(choice, converts=True) for choice in rewritten if plan.mode.keeps_old_rows), None)


def may_join(load: Load, encoding: Encoding, readers: Readers) -> bool:
    """Whether Hive's files may stand beside those of a load of ours, or ours beside Hive's."""
    old = ENCODINGS[load.encoding]
    if old.by_hive == encoding.by_hive or (old.by_hive and any(key.has_a_spare_column for key in load.keys)):
        return False
    return readers.read_alike(old, encoding, load.hazards)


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
