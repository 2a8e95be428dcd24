"""JSON, YAML and TOML as people save them. Configs and sidecars are both read here."""

import itertools
import json
import re
import tomllib
from typing import Any, ClassVar

import yaml

from shardmix.util.text import to_text


class _Loader(yaml.SafeLoader):
    """YAML whose keys are always text, and whose values are text unless they plainly are not.

    YAML 1.1 reads ``no`` as false, ``010`` as 8 and ``16:9`` as 969. The settings convert text where they need to.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(
                    problem="a key must be a name", problem_mark=key.start_mark
                )
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} stands twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?[0-9]*\.[0-9]+([eE][-+][0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None
    )


def parse(data: bytes, name: str) -> Any:
    """Parse a file by its name's ending. A ValueError gives the line but never quotes it: it may hold a secret."""
    try:
        text = to_text(data)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8") from None
    try:
        if name.lower().endswith(".json"):
            return json.loads(text, object_pairs_hook=_no_repeats)
        if name.lower().endswith(".toml"):
            return tomllib.loads(text)
        return yaml.load(text, _Loader)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(_yaml_problem(error, text)) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"not readable ({type(error).__name__})") from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(
            f"the key {next(a for a, b in itertools.pairwise(keys) if a == b)!r} stands twice"
        )
    return result


def _yaml_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.splitlines()[number : number + 1])
    if "\t" in line and "\\t" in str(error.problem):
        return f"line {number + 1}: YAML does not allow a tab here. Use spaces"
    problem = str(error.problem)
    if (
        re.search(r"\b(tag|alias|handle)\b", problem) and "stands twice" not in problem
    ):  # these quote the value
        problem = "the value cannot be read"
    hint = ". Put quotes around a value that holds {, * or !" if re.search(r"[{*!]", line) else ""
    return f"line {number + 1}: {problem}{hint}"
