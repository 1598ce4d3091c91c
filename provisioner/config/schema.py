"""A JSON Schema of the settings, for editors."""

import contextlib
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from provisioner.backend import backend_class, backend_types
from provisioner.config.settings import Settings


class _AsWritten(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> JsonSchemaValue:
        # Leave defaults out: they are stored as seconds and MiB, but must be written with a unit.
        return self.generate_inner(schema["schema"])


def json_schema() -> dict[str, Any]:
    models = {}
    for name in backend_types():
        with contextlib.suppress(ImportError):  # its extra is not installed
            models[name] = backend_class(name).settings_model
    wanted: list[type[BaseModel]] = [Settings, *models.values()]
    references, schema = models_json_schema([(m, "validation") for m in wanted], schema_generator=_AsWritten)
    by_type = [
        {"if": {"properties": {"type": {"const": name}}}, "then": references[model, "validation"]}
        for name, model in models.items()
    ]
    root = schema["$defs"].pop("Settings")
    root["properties"]["backends"]["additionalProperties"] = {
        "required": ["type"],
        "properties": {"type": {"enum": list(models)}},
        "allOf": by_type,
    }
    return {"$schema": GenerateJsonSchema.schema_dialect, **root, **schema}
