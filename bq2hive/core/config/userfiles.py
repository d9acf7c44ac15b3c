"""Reads the files that users type, within stated limits, and reports every mistake with its line."""

from __future__ import annotations

import difflib
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo
from pydantic import model_validator as validates
from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from bq2hive.core.errors import UsageError

MAX_BYTES = 4 << 20
MAX_DEPTH = 20
MAX_VALUES = 300_000
_SHOWN_MISTAKES = 20

Location = Sequence[str | int]
Model = TypeVar("Model", bound="Section")


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "."), path.expanduser()).absolute()


def _must_exist(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
LocalFile = Annotated[LocalPath, AfterValidator(_must_exist)]


class Section(BaseModel):
    """A mapping in a user's file. Keys are matched in any letter case, and an unknown one is a mistake."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, use_attribute_docstrings=True, defer_build=True
    )

    @validates(mode="before")
    @classmethod
    def _lower_keys(cls, value: Any) -> Any:
        value = cls.from_text(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        lowered = {str(key).lower(): item for key, item in value.items()}
        if len(lowered) < len(value):
            raise ValueError("a key is given twice, in different letter case")
        return lowered

    @classmethod
    def from_text(cls, text: str) -> Any:
        """The mapping that a bare string stands for, where the section has such a short form."""
        return text


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)
        if len(content) > limit:
            raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB.", "Split it.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None


def load_yaml(path: Path, model: type[Model], overrides: Mapping[str, Any] | None = None) -> Model:
    text = read_text(path)
    if found := re.search(r"(?m)^[ -]*(?:\w+:?)?([^\S\x00-\x7f])", text):
        line, name = text.count("\n", 0, found.start()) + 1, unicodedata.name(found[1], "unusual space").lower()
        raise UsageError(f"{path}:{line}: there is a {name} where YAML needs a plain one.", "Type it again.")
    try:
        _check_limits(path, text)
        data = YAML(typ="safe").load(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The message for a repeated key goes on to quote both values, and one may be a secret.
        problem = str(error.problem).split(" with value ")[0]
        raise UsageError(f"{path}:{line}: not valid YAML: {problem}.", "Use spaces, and quote special text.") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise UsageError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.", "Save it as UTF-8.") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path}:1: expected keys such as `{next(iter(model.model_fields))}:`.")
    return validate(path, model, data | dict(overrides or {}), lambda: _line_finder(text))


def validate(path: Path, model: type[Model], data: Any, finder: Callable[[], Callable[[Location], int]]) -> Model:
    try:
        return model.model_validate(data, context={"folder": path.parent})
    except ValidationError as error:
        line_of, mistakes = finder(), error.errors()
        lines = [f"{path}:{line_of(m['loc'])}: {_explain(model, m)}" for m in mistakes[:_SHOWN_MISTAKES]]
        if len(mistakes) > _SHOWN_MISTAKES:
            lines.append(f"... and {len(mistakes) - _SHOWN_MISTAKES} more")
        raise UsageError("\n".join(lines)) from None


def nearest(word: str, choices: Sequence[str]) -> str:
    """A sentence that offers the closest choice."""
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.5)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(choices[:30])}."


def _check_limits(path: Path, text: str) -> None:
    """Counts values as if aliases were expanded, without expanding them."""
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    count = 0
    for event in YAML(typ="safe").parse(text):
        if isinstance(event, events.CollectionEndEvent):
            anchor, count_before = open_collections.pop()
            anchor_sizes[anchor] = count - count_before
            continue
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            anchor_sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        count += anchor_sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise UsageError(f"{path}:{event.start_mark.line + 1}: nested deeper than the limit of {MAX_DEPTH}.")
        if count > MAX_VALUES:
            cause = f"{path}:{event.start_mark.line + 1}: more than the limit of {MAX_VALUES:,} values"
            raise UsageError(f"{cause}, counting what aliases repeat.", "Use `defaults` and patterns, or split it.")


def _line_finder(text: str) -> Callable[[Location], int]:
    root = YAML(typ="safe").compose(text)

    def line_of(location: Location) -> int:
        node, line = root, root.start_mark.line
        for step in location:
            if isinstance(node, nodes.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                line = node.start_mark.line
            elif isinstance(node, nodes.MappingNode):
                for key, value in node.value:
                    if str(key.value).lower() == str(step).lower():
                        node, line = value, key.start_mark.line
                        break
        return int(line) + 1

    return line_of


def _explain(model: type[Section], mistake: Any) -> str:
    keys = [step for step in mistake["loc"] if isinstance(step, str)]
    if mistake["type"] == "extra_forbidden":
        for key in keys[:-1]:
            model = _section_in(_fields(model)[key].annotation) or model
        return f"unknown key `{keys[-1]}`. {nearest(keys[-1], list(_fields(model)))}"
    if mistake["type"] == "missing":
        return f"`{'.'.join(keys)}` is missing."
    message = mistake["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if mistake["type"] == "model_type":
        message = "should be a mapping of keys to values"
    if mistake["type"].startswith("date_"):
        message = "should be a date written like 2024-01-31"
    if mistake["type"] == "string_type":
        message = "should be text; put it in quotes"
    return f"`{'.'.join(keys)}`: {message}." if keys else f"{message}."


def _fields(model: type[Section]) -> dict[str, Any]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
