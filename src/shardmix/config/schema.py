"""The JSON Schema of a config, for editors. ``python -m shardmix.config.schema`` prints it."""

import json
from collections.abc import Mapping
from typing import Any, get_args

from shardmix.config.decoding import CROP_OPTIONS, KIND_OPTIONS, CropName, KindName
from shardmix.config.rules import Rule
from shardmix.config.settings import Settings


def schema() -> dict[str, Any]:
    """Pydantic's schema, with the short forms that the settings accept on top of it."""
    whole = Settings.model_json_schema()
    parts = whole["$defs"]
    detailed = {key: parts["Stop"]["properties"][key] for key in ("steps", "up_down")}
    parts["Stop"] = {
        "anyOf": [
            {"enum": [rule for rule in get_args(Rule) if rule != "steps"]},
            {
                "type": "object",
                "properties": detailed,
                "additionalProperties": False,
                "maxProperties": 1,
            },
        ]
    }
    parts["Kind"] = _name_or_options(parts["Kind"], KindName, KIND_OPTIONS)
    parts["Kind"]["anyOf"].append({"type": "string", "pattern": ":"})
    parts["Crop"] = _name_or_options(parts["Crop"], CropName, CROP_OPTIONS)
    for settings in (whole, parts["SubsetSettings"]):
        settings["properties"]["decode"]["anyOf"].append({"type": ["boolean", "array", "string"]})
    shards = parts["SubsetSettings"]["properties"]["shards"]
    whole["properties"]["subsets"]["additionalProperties"] = {
        "anyOf": [{"$ref": "#/$defs/SubsetSettings"}, shards]
    }
    whole["properties"]["$schema"] = {"type": "string"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **whole,
        "title": "shardmix config",
    }


def _name_or_options(
    model: dict[str, Any], names: Any, options: Mapping[str, tuple[str, ...]]
) -> dict[str, Any]:
    def mapping(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "additionalProperties": False}

    detailed = {
        name: mapping({key: model["properties"][key] for key in own})
        for name, own in options.items()
    }
    return {"anyOf": [{"enum": list(get_args(names))}, mapping(detailed) | {"maxProperties": 1}]}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
