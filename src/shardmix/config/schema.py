"""The JSON Schema of a config, for editors. ``python -m shardmix.config.schema`` prints it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, get_args

from shardmix.config.decoding import CROP_OPTIONS, KIND_OPTIONS, CropName, KindName
from shardmix.config.rules import COUNTED_RULES, Rule
from shardmix.config.settings import Settings

_Schema: TypeAlias = dict[str, Any]


def schema() -> _Schema:
    """Return pydantic's schema of the settings, extended by the short forms that they accept."""
    root = Settings.model_json_schema()
    models = root["$defs"]
    subset = models["SubsetSettings"]

    models["Stop"] = _stop_schema(models["Stop"])
    models["Crop"] = _name_or_options(models["Crop"], get_args(CropName), CROP_OPTIONS)
    models["Kind"] = _name_or_options(models["Kind"], get_args(KindName), KIND_OPTIONS)
    models["Kind"]["anyOf"].append({"type": "string", "pattern": ":"})  # module:function

    # `decode` may be true, or name one or more fields.
    for model in (root, subset):
        model["properties"]["decode"]["anyOf"].append({"type": ["boolean", "array", "string"]})
        # `holdout` may be only its fraction.
        model["properties"]["holdout"]["anyOf"].append({"type": ["number", "string", "boolean"]})
    # A subset may be only its shards.
    root["properties"]["subsets"]["additionalProperties"] = {
        "anyOf": [{"$ref": "#/$defs/SubsetSettings"}, subset["properties"]["shards"]]
    }
    # A config may name this schema.
    root["properties"]["$schema"] = {"type": "string"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **root,
        "title": "shardmix config",
    }


def _stop_schema(model: _Schema) -> _Schema:
    names = [rule for rule in get_args(Rule) if rule not in COUNTED_RULES]
    details = {rule: model["properties"][rule] for rule in (*COUNTED_RULES, "up_down")}
    return _name_or_one_key(names, details)


def _name_or_options(
    model: _Schema, names: Sequence[str], options: Mapping[str, Sequence[str]]
) -> _Schema:
    """Return the schema of a `model` that is written as a name, or as ``{name: {options}}``."""
    details = {}
    for name, keys in options.items():
        details[name] = _object_with({key: model["properties"][key] for key in keys})
    return _name_or_one_key(names, details)


def _name_or_one_key(names: Sequence[str], details: dict[str, _Schema]) -> _Schema:
    return {"anyOf": [{"enum": list(names)}, {**_object_with(details), "maxProperties": 1}]}


def _object_with(properties: dict[str, _Schema]) -> _Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
