"""Reads a stored chat, in whichever form it was saved, into the form that templates take."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from shardmix.catalog.selecting.tokens.stored import Document
from shardmix.config.lengths import SYSTEM_PROMPT, TEMPLATE_VARIABLES, TOOLS, Pack
from shardmix.errors import DataError
from shardmix.util.nesting import parse_json
from shardmix.util.text import first_few, printable
from shardmix.util.text_fields import decode_text

Message: TypeAlias = dict[str, Any]

USER = "user"
ASSISTANT = "assistant"
# Templates look for a message's reasoning under these names. transformers fills the first two.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_FUNCTION_CALL = "function_call"  # ShareGPT's role for a tool call, and OpenAI's older key for one
_ROLES = {
    **{role: role for role in ("system", "developer", USER, ASSISTANT, "tool", "ipython")},
    "human": USER,
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    _FUNCTION_CALL: _FUNCTION_CALL,
}
_USUAL_KEYS = ("messages", "conversations")  # of the chat in a JSON object
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file")
_SCHEMA_VALUES = ("default", "const")  # the keys for which JSON Schema gives null a meaning
# What a sample's variables must not replace.
_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})


class Chat(NamedTuple):
    """What a template is given. It holds only JSON's types, so a template can call nothing else."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}
    prompt_length: int = 0  # so many messages are a stored prompt, and are never targets


class TextPair(NamedTuple):
    """A prompt and its completion as plain texts, which need no template."""

    prompt: str
    completion: str


class ChatReader:
    """Reads the documents of a subset that has `pack.chat`."""

    def __init__(self, pack: Pack) -> None:
        self._roles = _ROLES | dict(pack.roles)
        self._completion_field = pack.chat[1] if len(pack.chat) > 1 else None
        # If the field is a whole JSON object, these are its keys for the chat and the other fields.
        self._chat_keys = [_last_name(pack.chat[0])]
        if not self._completion_field:
            self._chat_keys += _USUAL_KEYS
        self._other_keys = {name: _last_name(name) for name in pack.beside_tokens}

    def read(self, document: Any) -> Chat | TextPair:
        """Return a sample's chat, or raise a `DataError`."""
        stored, beside = self._fields_of(document)
        if self._completion_field is None:
            return self._chat(_entries_of(stored), beside)
        completion = beside.get(self._completion_field)
        if completion is None:
            raise DataError(f"it lacks its completion, {printable(self._completion_field)!r}")
        prompt = _text_or_entries(stored)
        completion = _text_or_entries(completion)
        if isinstance(prompt, str) and isinstance(completion, str):
            return TextPair(prompt, completion)
        if isinstance(prompt, str) or isinstance(completion, str):
            raise DataError(
                "one of its prompt and its completion is a text, and the other a list of messages. "
                "If that list is the whole chat, name it alone in pack.chat"
            )
        return self._chat(prompt + completion, beside, len(completion))

    def _fields_of(self, document: Any) -> tuple[Any, Mapping[str, Any]]:
        """Return the stored chat and the fields beside it, which may be keys of one object."""
        stored, beside = document, {}
        if type(document) is Document:
            stored, beside = document.content, dict(document.beside)
        if type(stored) is list or self._completion_field in beside:
            return stored, beside
        parsed = _parsed_if_json(stored)
        if not isinstance(parsed, dict) or _has_role(parsed):
            return stored if self._completion_field else parsed, beside
        for key in self._chat_keys:
            if parsed.get(key) is not None:
                inside = {name: parsed.get(key) for name, key in self._other_keys.items()}
                return parsed[key], inside | beside
        raise DataError(
            f"it has no key {printable(self._chat_keys[0])!r}, but only {first_few(parsed, 10)}"
        )

    def _chat(
        self, entries: list[Any], beside: Mapping[str, Any], completion_length: int | None = None
    ) -> Chat:
        messages = []
        for entry in entries:
            if type(entry) is dict and len(entry) == 2:  # nearly all are of this kind
                role, content = entry.get("role"), entry.get("content")
                if role is None:
                    role, content = entry.get("from"), entry.get("value")
                role = self._roles.get(role) if type(role) is str else None
                if role and role != _FUNCTION_CALL and type(content) is str:
                    messages.append({"role": role, "content": content})
                    continue
            messages.append(self._message(entry, entries))
        tools = None
        variables = {}
        if beside and messages:
            messages = _with_system_prompt(messages, beside.get(SYSTEM_PROMPT))
            tools = _tools_of(beside.get(TOOLS), entries)
            variables = _variables_of(beside.get(TEMPLATE_VARIABLES))
        prompt_length = 0 if completion_length is None else len(messages) - completion_length
        return Chat(messages, tools, variables, prompt_length)

    def _message(self, entry: Any, entries: list[Any]) -> Message:
        """Convert one of a chat's `entries`."""
        entry = _as_object(entry, "a message")
        role_key, content_key = ("role", "content")
        if entry.get("role") is None:
            role_key, content_key = ("from", "value")
        message: Message = {"role": self._role(entry.get(role_key), entry)}
        content = entry.get(content_key)
        calls = entry.get("tool_calls") or entry.get(_FUNCTION_CALL)
        if message["role"] == _FUNCTION_CALL:
            message["role"], calls, content = ASSISTANT, content, ""
        if content is not None:
            message["content"] = _content_of(content, message["role"])
        if calls := _as_objects(calls, "tool_calls"):
            message["tool_calls"] = [_tool_call(call, _are_padded(entries)) for call in calls]
        elif content is None:
            raise DataError(
                f"a message of the role {printable(message['role'])!r} has no {content_key}"
            )
        for key, value in entry.items():
            is_converted = key in (role_key, content_key, "tool_calls", _FUNCTION_CALL)
            if value is not None and not is_converted:
                message[key] = _plain(value)
        for key in REASONING_KEYS:
            if key in message:
                return {"thinking": message[key], **message, "reasoning_content": message[key]}
        return message

    def _role(self, stored: Any, entry: Mapping[str, Any]) -> str:
        if not isinstance(stored, str):
            raise DataError(
                "a message has neither role and content nor from and value, but "
                f"{first_few(entry) or 'no keys'}"
            )
        if role := self._roles.get(stored) or self._roles.get(stored.strip().lower()):
            return role
        name = printable(stored, 40)
        raise DataError(
            f"it has the role {name!r}, which a template could drop or mistake. Say what it is, as "
            f"in pack.roles: {{{name}: user}}"
        )


def _last_name(field: str) -> str:
    return field.rpartition(".")[2]


def _has_role(entry: Any) -> bool:
    return isinstance(entry, dict) and ("role" in entry or "from" in entry)


def _as_text(value: Any) -> Any:
    """Decode a file's content. Anything else is returned as it is."""
    if isinstance(value, DataError):
        raise DataError(str(value))
    if not isinstance(value, bytes):
        return value
    try:
        return decode_text(value)
    except UnicodeDecodeError:
        raise DataError("it is not UTF-8") from None


def _parsed_if_json(value: Any) -> Any:
    """Parse a text or a file if it is a JSON list or object."""
    value = _as_text(value)
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError):
            return parse_json(value)
    return value


def _parsed(value: Any, what: str) -> Any:
    """Parse a text or a file, which must be JSON. An empty one gives None."""
    value = _as_text(value)
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError as error:
        raise DataError(f"{what} is a text, but not JSON ({printable(error)})") from None


def _entries_of(stored: Any) -> list[Any]:
    """Return the messages of a chat as they are stored."""
    if type(stored) is list:
        return stored
    stored = _parsed_if_json(stored)
    if isinstance(stored, str):
        raise DataError(
            "it is a text, and not a list of messages in JSON. For a prompt, name its completion "
            "too, as in pack.chat: [prompt, completion]. For a rendered chat, use pack.field"
        )
    if isinstance(stored, list | tuple):
        return list(stored)
    if not isinstance(stored, dict):
        raise DataError(f"it has the type {type(stored).__name__}, and is no list of messages")
    # Hugging Face's datasets stores a Sequence of structs as a struct of lists.
    columns = {key: column for key, column in stored.items() if column is not None}
    if not all(isinstance(column, list) for column in columns.values()):
        return [stored]
    if len(set(map(len, columns.values()))) > 1:
        raise DataError(f"its lists {first_few(columns)} differ in length")
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def _text_or_entries(stored: Any) -> str | list[Any]:
    """Return a prompt or a completion. A text counts as messages only if it is those in JSON."""
    stored = _as_text(stored)
    if not isinstance(stored, str):
        return _entries_of(stored)
    parsed = _parsed_if_json(stored)
    if isinstance(parsed, list) and parsed and all(map(_is_message, parsed)):
        return parsed
    return stored


def _is_message(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    if "role" in entry:
        return "content" in entry or "tool_calls" in entry
    return "from" in entry and "value" in entry


def _is_arrow_map(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is tuple


def _as_object(value: Any, what: str) -> dict[str, Any]:
    value = _parsed(value, what)
    if _is_arrow_map(value):
        return dict(value)
    if not isinstance(value, dict):
        raise DataError(f"{what} has the type {type(value).__name__}, and is no object")
    return value


def _as_objects(value: Any, what: str) -> list[Any]:
    """Return the entries of a list, of which a single one may stand alone."""
    value = _parsed(value, what)
    if not value:
        return []
    return value if isinstance(value, list) and not _is_arrow_map(value) else [value]


def _plain(value: Any, drops_nulls: bool = False, except_for: tuple[str, ...] = ()) -> Any:
    """Copy a value in JSON's types. Any other, such as a date, becomes its text.

    Args:
        value: Anything.
        drops_nulls: Whether keys that have a null are left out.
        except_for: The keys that may have a null nevertheless.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if _is_arrow_map(value):
        value = dict(value)
    if isinstance(value, dict):
        return {
            str(key): _plain(item, drops_nulls, except_for)
            for key, item in value.items()
            if item is not None or not drops_nulls or key in except_for
        }
    if isinstance(value, list | tuple):
        return [_plain(item, drops_nulls, except_for) for item in value]
    if hasattr(value, "tolist"):  # an array or one of its numbers
        return _plain(value.tolist(), drops_nulls, except_for)
    return str(_as_text(value))


def _are_padded(entries: list[Any]) -> bool:
    """Tell whether messages have been structs, in which every absent key has become a null.

    Such nulls stay when a table is exported to JSON, so the shard's format does not tell.
    """
    if not all(isinstance(entry, dict) for entry in entries):
        return False
    keys = entries[0].keys()
    has_nulls = any(None in entry.values() for entry in entries)
    return has_nulls and all(entry.keys() == keys for entry in entries)


def _content_of(stored: Any, role: str) -> Any:
    """Return a text, several parts with texts, or the JSON value that a tool has returned."""
    content = stored if type(stored) is str else _plain(stored)
    if isinstance(content, str):
        return content
    if role == "tool" and not (isinstance(content, list) and any(map(_is_part, content))):
        return content
    if not isinstance(content, list):
        raise DataError(
            f"the content of a message has the type {type(stored).__name__}, and is neither a "
            "text nor a list of parts"
        )
    texts = list(map(_text_of_part, content))
    if len(texts) < 2:
        return "".join(texts)
    return [text_part(text) for text in texts]


def _is_part(entry: Any) -> bool:
    """Tell a part of a message from an entry of a tool's result, which may have a type too."""
    return isinstance(entry, dict) and entry.get("type") in (*_TEXT_PARTS, *_MEDIA_PARTS)


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise DataError(
            f"a message has a part of the type {printable(kind, 40)!r} that is no text, and a row "
            "holds only tokens. To pack whole samples, use pack.by"
        )
    return part["text"]


def text_part(text: str) -> dict[str, str]:
    """Return a text as one part of a message's content."""
    return {"type": "text", "text": text}


def is_parts(content: Any) -> bool:
    """Tell whether the content of a message that has been read is a list of parts."""
    return isinstance(content, list) and any(map(_is_part, content))


def _tool_call(stored: Any, is_padded: bool) -> dict[str, Any]:
    """Return a call in OpenAI's form, but with its arguments as an object."""
    call = _plain(_as_object(stored, "a tool call"), is_padded and isinstance(stored, dict))
    if call.get("function") is None:
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        if "parameters" in call:
            function.setdefault("arguments", call.pop("parameters"))
        call = {"type": "function", **call, "function": function}
    function = _as_object(call["function"], "a tool call's function")
    if not isinstance(function.get("name"), str):
        raise DataError("a tool call has no name")
    what = f"the arguments of {printable(function['name'], 40)!r}"
    arguments = _as_object(_parsed(function.get("arguments"), what) or {}, what)
    return call | {"function": function | {"arguments": arguments}}


def _tools_of(stored: Any, entries: list[Any]) -> list[Any] | None:
    """Return the schemas of a chat's tools, or None if it has none."""
    schemas = _as_objects(stored, TOOLS)
    if not schemas:
        return None
    may_be_null = () if _are_padded(entries) else _SCHEMA_VALUES
    is_sharegpt = isinstance(entries[0], dict) and "from" in entries[0]
    tools = []
    for schema in schemas:
        may_be_padded = not isinstance(stored, str | bytes) and not isinstance(schema, str)
        tool = _plain(_as_object(schema, "a tool"), may_be_padded, may_be_null)
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(function.get("parameters"), str):
            function["parameters"] = _parsed(function["parameters"], "a tool's parameters") or {}
        if is_sharegpt and "function" not in tool:
            tool = {"type": "function", "function": tool}
        tools.append(tool)
    return tools


def _variables_of(stored: Any) -> dict[str, Any]:
    parsed = _parsed(stored, TEMPLATE_VARIABLES)
    if not parsed:
        return {}
    variables = _plain(_as_object(parsed, TEMPLATE_VARIABLES), drops_nulls=True)
    if reserved := _RESERVED_VARIABLES.intersection(variables):
        raise DataError(f"its {TEMPLATE_VARIABLES} must not set {min(reserved)}")
    return variables


def _with_system_prompt(messages: list[Message], stored: Any) -> list[Message]:
    """Put the system prompt that is stored beside a chat before its messages."""
    prompt = _as_text(stored)
    if prompt is None or prompt == "":
        return messages
    cure = f"To do without that field, set pack: {{ignore: [{SYSTEM_PROMPT}]}}"
    if not isinstance(prompt, str):
        raise DataError(f"the {SYSTEM_PROMPT} beside it is not a text. {cure}")
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": prompt}, *messages]
    if messages[0].get("content") != prompt:
        raise DataError(f"its system turn differs from the {SYSTEM_PROMPT} beside it. {cure}")
    return messages


def as_json(value: Any) -> str:
    """Write a value as the templates' filter `tojson` does."""
    return json.dumps(value, ensure_ascii=False)
