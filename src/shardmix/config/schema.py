"""The JSON Schema of a config, for editors. ``python -m shardmix.config.schema`` prints it."""

import json
from typing import Any, get_args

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
            {"type": "object", "properties": detailed, "additionalProperties": False, "maxProperties": 1},
        ]
    }
    shards = parts["SubsetSettings"]["properties"]["shards"]
    whole["properties"]["subsets"]["additionalProperties"] = {"anyOf": [{"$ref": "#/$defs/SubsetSettings"}, shards]}
    whole["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **whole, "title": "shardmix config"}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
