"""What the people who query a table must be told about it."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from bq2hive.core.model.schema import PSEUDO_COLUMNS
from bq2hive.core.model.types import Column, columns_from, walk_columns
from bq2hive.core.plan.choice import ordinary_hazards
from bq2hive.core.plan.records import TablePlan
from bq2hive.core.sizes import a_few
from bq2hive.core.stored.ledger import Load
from bq2hive.core.values.encodings import ENCODINGS, Encoding
from bq2hive.core.values.hazards import DESCRIPTIONS, TIME_SPANS, Hazard
from bq2hive.core.values.readers import Readers

_EXAMPLES = {"hour": "'2024-01-15-10'", "day": "DATE '2024-01-15'", "month": "'2024-01'", "year": "2024"}


def mistakes_in(load: Load, readers: Readers) -> list[str]:
    """A line for each reader that shows a published column wrong."""
    if load.view or not readers.misreadings(encoding := ENCODINGS[load.encoding], load.hazards):
        return []
    columns = [c for c in columns_from(load.hive_columns, load.fields) if c.name not in load.definition.key_names]
    return _mistakes(readers, encoding, columns, load.hazards, load.odd_times)


def wrong_in_a_load(plan: TablePlan, load: Load) -> list[str]:
    """With what to do about it."""
    readers, encoding = plan.facts.readers, ENCODINGS[load.encoding]
    lines = mistakes_in(load, readers)
    if any("timestamp" in one.kinds for one in readers.misreadings(encoding, load.hazards)):
        command = shlex.join(["bq2hive", "rewrite", "MANIFEST", "--table", plan.request.label])
        lines.append(
            f"`{command}` has Hive write it again, with every row, if there is an encoding that they all read right."
        )
        if plan.request.options.format != "auto":
            lines.append("With `format: auto`, bq2hive looks for such an encoding by itself.")
    return lines


def wrong_in_a_preview(plan: TablePlan, encoding: Encoding) -> list[str]:
    if plan.builds_on and plan.builds_on.encoding == encoding.name:
        return wrong_in_a_load(plan, plan.builds_on)
    columns = plan.layout.data_columns()
    return _mistakes(plan.facts.readers, encoding, columns, ordinary_hazards(columns), {})


def why_this_encoding(plan: TablePlan, chosen: Encoding, passed_over: Sequence[Encoding]) -> list[str]:
    hazards, readers = ordinary_hazards(plan.layout.data_columns()), plan.facts.readers
    rivals = (one for encoding in passed_over[:1] for one in readers.misreadings(encoding, hazards))
    names = " and ".join(dict.fromkeys(one.reader.title() for one in rivals))
    if not names or plan.builds_on or readers.misreadings(chosen, hazards):
        return []
    return [f"It is {chosen.name} because outside UTC {names} would shift the timestamps of {passed_over[0].name}."]


def about_a_new_table(plan: TablePlan) -> Iterator[str]:
    layout = plan.layout
    origins = {column.name: column for column in (*layout.columns, *layout.inputs)}
    for key in (key for key in layout.keys if key.rule in (*_EXAMPLES, "range")):
        origin, example = origins[key.source], f"`{key.name} = {_EXAMPLES.get(key.rule, key.start)}`"
        if origin in layout.columns:
            yield f"In Hive a filter on {origin.name} reads every partition. One like {example} reads only its own."
        elif origin.source.name in PSEUDO_COLUMNS:
            was = "_TABLE_SUFFIX" if plan.request.sharded else origin.source.name
            yield f"In Hive a filter like {example} takes the place of one on {was}."
    if layout.sort_by:
        yield f"Its files are sorted by {', '.join(layout.sort_by)}."
    if traits := plan.table.traits:
        listed = "; ".join(f"{name} ({a_few(text.split(', '))})" for name, text in traits)
        yield f"Hive only records these, in the property bq2hive.bigquery, and does not act on them: {listed}."


def for_impala(plan: TablePlan) -> list[str]:
    if "impala" not in plan.facts.readers.names:
        return []
    return [f"Unless Impala follows the metastore's events, send it: INVALIDATE METADATA {plan.request.target}"]


def _mistakes(
    readers: Readers,
    encoding: Encoding,
    columns: Sequence[Column],
    hazards: Collection[Hazard],
    odd_times: Mapping[str, Sequence[str]],
) -> list[str]:
    """Where the ledger does not say which columns hold a kind of value, all of that type are named."""
    of_family = defaultdict(list)
    for path, column in walk_columns(columns):
        of_family[column.type].append(path)
    lines = []
    for one in readers.misreadings(encoding, hazards):
        for kind in ["timestamp"] if "timestamp" in one.kinds else sorted(one.kinds):
            paths = odd_times.get(kind) or of_family[TIME_SPANS[kind].family if kind in TIME_SPANS else "timestamp"]
            as_text = ", ".join(f"{path}: string" for path in paths)
            remedy = (
                f"Set {one.setting} in {one.reader.title()}."
                if one.setting
                else f"No setting mends it; `types: {{{as_text}}}` does."
            )
            what = DESCRIPTIONS.get(kind, "every timestamp")
            lines.append(f"{one.reader.title()} shows wrong values in {', '.join(paths)}: {what}. {remedy}")
    return lines
