"""Parses JSON, YAML and TOML as people save them, for configs, manifests and sidecars."""

import json
import re
import tomllib
from collections import Counter
from typing import Any, ClassVar

import yaml

from shardmix.util.text import to_text

# The only unquoted YAML values that are not read as strings, by the name of their tag.
_IMPLICIT_TYPES = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?[0-9]*\.[0-9]+([eE][-+][0-9]+)?",
    "merge": r"<<",
}


class _YamlLoader(yaml.SafeLoader):
    """Reads YAML's keys as strings, and its values too unless they are plainly something else.

    YAML 1.1 would read ``no`` as false, ``010`` as 8 and ``16:9`` as 969. Here they stay strings,
    and each setting converts a string as it needs to.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error_at(key, "a key must be a name, not a list or a mapping")
            if key.value in seen:
                raise _error_at(key, f"duplicate key {key.value!r}")
            seen.add(key.value)
        self.flatten_mapping(node)  # applies merge keys, whose entries may be overridden
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}


for _type, _pattern in _IMPLICIT_TYPES.items():
    _regex = re.compile(f"^(?:{_pattern})$")
    _YamlLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_type}", _regex, None)


def _error_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def parse(data: bytes, name: str) -> Any:
    """Parse a file as JSON or TOML if its `name` ends that way, and otherwise as YAML.

    A mistake is a ValueError. It gives the line's number but never quotes the line, which may hold
    a secret.
    """
    try:
        text = to_text(data)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8") from None
    try:
        if name.lower().endswith(".json"):
            return json.loads(text, object_pairs_hook=_dict_without_duplicates)
        if name.lower().endswith(".toml"):
            return tomllib.loads(text)
        return yaml.load(text, _YamlLoader)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(_describe_yaml_error(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count("\n") + 1
        raise ValueError(f"line {line}: YAML does not allow control characters") from None
    except RecursionError:
        raise ValueError("its lists or mappings are nested too deeply") from None


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(duplicate, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {duplicate!r}")
    return result


def _describe_yaml_error(error: yaml.MarkedYAMLError, text: str) -> str:
    line_index = error.problem_mark.line if error.problem_mark else 0
    lines = text.splitlines()
    line = lines[line_index] if line_index < len(lines) else ""
    return f"line {line_index + 1}: {_reword_yaml_problem(str(error.problem), line)}"


def _reword_yaml_problem(problem: str, line: str) -> str:
    if problem.startswith("duplicate key"):
        return problem
    if "\t" in line and "\\t" in problem:
        return "YAML does not allow a tab here. Use spaces"
    # PyYAML's words for these two quote the value, which may be a password.
    if re.search(r"\balias\b", problem):
        return "YAML reads a value that starts with * as an alias. Put quotes around it"
    if re.search(r"\b(tag|handle)\b", problem):
        return "YAML reads a value that starts with ! as a tag. Put quotes around it"
    if problem.endswith("but got '?'"):
        return 'within { } or [ ], YAML needs quotes around a value that holds a ?, as in "mp4?"'
    if re.search(r"[{*!]", line):
        return f"{problem}. Put quotes around a value that holds {{, * or !"
    return problem
