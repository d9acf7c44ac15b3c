"""Functions, which the stand-in keeps as the statements that create them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.tokens import Token, TokenType

from bq2hive.core.model.schema import TableName
from bq2hive.sandbox.webserver import ApiError

_OPENING, _CLOSING = (TokenType.L_PAREN, TokenType.L_BRACKET), (TokenType.R_PAREN, TokenType.R_BRACKET)


@dataclass(frozen=True)
class Function:
    """Types are as they were written. An empty one is ANY TYPE, or was left out."""

    parameters: Sequence[tuple[str, str]]
    returns: str
    body: str
    language: str

    @classmethod
    def created_by(cls, sql: str) -> Function:
        if in_another_language := re.search(r"(?is)\bLANGUAGE\s+(js|python)\b", sql):
            sql = f"{sql[: in_another_language.end()]} AS ''"  # the stand-in could not run its body
        tokens = sqlglot.tokenize(sql, "bigquery")
        first = next(n for n, token in enumerate(tokens) if token.token_type == TokenType.L_PAREN)
        declared, end = _listed(sql, tokens, first, in_types=True)
        start = next(n for n in range(end, len(tokens)) if tokens[n].token_type == TokenType.ALIAS)
        between = " ".join(sql[token.start : token.end + 1] for token in tokens[end + 1 : start])
        language = re.search(r"(?i)\bLANGUAGE (\w+)", between)
        returns = re.search(r"(?i)RETURNS (.*?)(?: (?:NOT|DETERMINISTIC|LANGUAGE|OPTIONS)\b|$)", between)
        body = tokens[start + 1].text if language else _listed(sql, tokens, start + 1)[0][0]
        parameters = [
            (name.strip("`"), re.sub(r"(?i)^ANY\s+TYPE$", "", kind))
            for name, kind in (one.split(None, 1) for one in declared)
        ]
        return cls(parameters, returns[1] if returns else "", body, "JAVASCRIPT" if language else "SQL")

    def resource(self) -> dict[str, Any]:
        arguments = [
            {"name": name} | ({"dataType": _data_type(kind)} if kind else {"argumentKind": "ANY_TYPE"})
            for name, kind in self.parameters
        ]
        described = {"routineType": "SCALAR_FUNCTION", "language": self.language, "definitionBody": self.body}
        return described | {"arguments": arguments} | ({"returnType": _data_type(self.returns)} if self.returns else {})


def with_calls_spelt_out(sql: str, project: str, function: Callable[[TableName], Function | None]) -> str:
    """ZetaSQL's service takes no function in SQL, so each call becomes a WITH expression. All else stays as written."""
    tokens = sqlglot.tokenize(sql, "bigquery")
    for first, bracket, name in _calls(tokens, project):
        if not (called := function(name)):
            continue
        if called.language != "SQL":
            raise ApiError(400, f"The stand-in cannot run {name}, which is not in SQL.", "invalidQuery")
        arguments, end = _listed(sql, tokens, bracket)
        pairs = list(enumerate(zip(called.parameters, arguments, strict=True)))
        # In two steps, or one parameter would hide a column from the next argument.
        given = [
            f"argument_{n} AS {_cast(with_calls_spelt_out(text, project, function), kind)}"
            for n, ((_, kind), text) in pairs
        ]
        named = [f"`{parameter}` AS argument_{n}" for n, ((parameter, _), _) in pairs]
        body = _cast(with_calls_spelt_out(called.body, name.project, function), called.returns)
        call = f"WITH({', '.join(given)}, WITH({', '.join(named)}, {body}))" if pairs else body
        return sql[: tokens[first].start] + call + with_calls_spelt_out(sql[tokens[end].end + 1 :], project, function)
    return sql


def _cast(expression: str, kind: str) -> str:
    return f"CAST({expression} AS {kind})" if kind else f"({expression})"


def _calls(tokens: Sequence[Token], project: str) -> Iterator[tuple[int, int, TableName]]:
    """Where each dotted name before a bracket starts, and where that bracket is."""
    for bracket in (n for n, token in enumerate(tokens) if token.token_type == TokenType.L_PAREN and n):
        first = bracket - 1
        while first > 1 and tokens[first - 1].token_type == TokenType.DOT:
            first -= 2
        parts = "".join(token.text for token in tokens[first:bracket]).split(".")
        if len(parts) in (2, 3):
            yield first, bracket, TableName(*[project, *parts][-3:])


def _listed(sql: str, tokens: Sequence[Token], bracket: int, in_types: bool = False) -> tuple[list[str], int]:
    """The texts between the commas inside a bracket, and where it closes."""
    opening = (*_OPENING, TokenType.LT) if in_types else _OPENING
    closing = (*_CLOSING, TokenType.GT) if in_types else _CLOSING
    texts, depth, start = [], 0, bracket + 1
    for place in range(bracket, len(tokens)):
        kind = tokens[place].token_type
        depth += (kind in opening) - (kind in closing)
        if depth == 0 or (depth == 1 and kind == TokenType.COMMA):
            texts += [sql[tokens[start].start : tokens[place - 1].end + 1]] if start < place else []
            start = place + 1
        if depth == 0:
            return texts, place
    raise ApiError(400, 'Syntax error: Expected ")" but got end of script', "invalidQuery")


def _data_type(spelt: str | exp.Expr) -> dict[str, Any]:
    kind = exp.DataType.build(spelt, dialect="bigquery") if isinstance(spelt, str) else spelt
    if kind.is_type("array"):
        return {"typeKind": "ARRAY", "arrayElementType": _data_type(kind.expressions[0])}
    if kind.is_type("struct"):
        fields = [{"name": one.name, "type": _data_type(one.args["kind"])} for one in kind.expressions]
        return {"typeKind": "STRUCT", "structType": {"fields": fields}}
    return {"typeKind": kind.sql("bigquery")}
