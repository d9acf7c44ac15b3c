"""What a rule is, and how one is chosen for a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bq2hive.core.views.refusal import Untranslatable
from bq2hive.core.views.rows import Rows
from bq2hive.core.views.rules.coercion import coerce, common_type, may_become
from bq2hive.core.views.typed import FLOAT64, NUMERIC, Type, Value, array_of


@dataclass(frozen=True)
class Rule:
    """`signature` is like `LOWER|LCASE STRING -> STRING`: names, the arguments' types, and the result's.

    A type in quotes must be a literal. One that ends in `...` repeats. All arguments of type T get one common type,
    and ANY takes whatever comes. `hive` has #0 for the first argument, or is a function of the rows and the arguments.
    """

    signature: str
    hive: str | Callable[..., str | Value]

    @property
    def names(self) -> list[str]:
        first = self.signature.split()[0]
        return first.split("|") if first.strip("|") else [first]

    def parameters(self, count: int) -> list[str]:
        listed = self.signature.split()[1:-2]
        if listed and listed[-1].endswith("..."):
            return listed[:-1] + [listed[-1].removesuffix("...")] * max(1, count - len(listed) + 1)
        return listed

    def types_for(self, arguments: Sequence[Value]) -> list[Type] | None:
        """None if the rule is not for these."""
        if len(parameters := self.parameters(len(arguments))) != len(arguments):
            return None
        pairs, types = list(zip(parameters, arguments, strict=True)), []
        shared = common_type([argument for parameter, argument in pairs if parameter == "T"])
        for parameter, argument in pairs:
            wanted = shared if parameter == "T" else argument.type if parameter == "ANY" else _type(parameter)
            if not wanted or not may_become(argument, wanted) or (parameter[0] == "'" and argument.constant is None):
                return None
            if wanted == NUMERIC and argument.type == FLOAT64 and all(other.type != NUMERIC for other in arguments):
                return None  # a literal becomes NUMERIC only beside one
            types.append(wanted)
        return types


def apply_one_of(
    rules: Sequence[Rule], rows: Rows, name: str, arguments: Sequence[Value], context: Any = None
) -> Value:
    """The first that fits. Its function is given the `context` in place of the rows, if there is one."""
    for rule in rules:
        if (types := rule.types_for(arguments)) is not None:
            values = [coerce(rows, argument, kind) for argument, kind in zip(arguments, types, strict=True)]
            made = rows.fill(rule.hive, *values) if isinstance(rule.hive, str) else rule.hive(context or rows, *values)
            if isinstance(made, Value):
                return made
            result = rule.signature.split()[-1]
            return Value(made, types[rule.parameters(len(types)).index("T")] if result == "T" else _type(result))
    if not rules:
        raise Untranslatable(f"the function {name}")
    given = ", ".join(str(one.constant if one.type.kind == "PART" else one.type) for one in arguments)
    literals = any("'" in rule.signature for rule in rules)
    raise Untranslatable(f"{name} of ({given})" + (" whose pattern, format or zone is no literal" if literals else ""))


def _type(text: str) -> Type:
    return array_of(Type(text[1:-1])) if text.startswith("[") else Type(text.strip("'"))
