"""JSON Schemas of the two YAML files, from which editors offer completion."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from bq2hive.core.config.manifest import Manifest
from bq2hive.core.config.site import Site

_TEXT_FORMS = ("Entry", "PartitionBy", "Login", "Ssh", "Hive")


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def list_schema(self, schema: Any) -> dict[str, Any]:
        listed = super().list_schema(schema)
        return {"anyOf": [listed, listed["items"]]}


def json_schema(kind: str) -> dict[str, Any]:
    schema = {"manifest": Manifest, "site": Site}[kind].model_json_schema(schema_generator=_ForEditors)  # type: ignore[attr-defined]
    for name in set(_TEXT_FORMS) & set(schema["$defs"]):
        schema["$defs"][name]["type"] = ["object", "string"]
    return {"$schema": _ForEditors.schema_dialect, **schema}
