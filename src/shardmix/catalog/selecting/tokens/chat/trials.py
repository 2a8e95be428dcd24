"""Tries a template on a stand-in for each shape of chat, and renders real chats as that has shown.

Templates fail silently. They skip a role that they do not know, print a list of parts as Python
would, or leave out tools. A stand-in has the roles, parts and calls of a real chat, with a unique
word for each text. Where those words come out shows whether all is printed, and whether the turns
are found in the right places. Most chats share a few shapes, so this costs next to nothing.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardmix.catalog.selecting.tokens.chat import turns
from shardmix.catalog.selecting.tokens.chat.messages import (
    ASSISTANT,
    REASONING_KEYS,
    USER,
    Chat,
    Message,
    as_json,
    is_parts,
    text_part,
)
from shardmix.catalog.selecting.tokens.chat.template import (
    ChatTemplate,
    Rendered,
    Span,
    TemplateFailure,
)
from shardmix.catalog.selecting.tokens.chat.turns import TurnFinder, UnknownMask
from shardmix.config.lengths import TOOLS
from shardmix.errors import ConfigError, DataError
from shardmix.util.nesting import parse_json
from shardmix.util.text import printable

_KEPT_SHAPES = 2**12
_KEPT_FINDERS = 2**8
_JSON_VALUE = -1  # in place of a number of parts

# The words of a stand-in have the index of their message, and a number within it.
_WORD = re.compile(r"(?:Text|Call|Argument|Thought)(\d+)n\d+Z")
_TOOL_NAME = "Tool0Z"
_PYTHON_OBJECT = re.compile(r"'(?:text|key)': '(?:Text|Argument)\d+n|\"text\": \"Text\d+n")
_STAND_IN_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}
_OTHER_TEMPLATE = "Set pack.template to one that takes it"
_MASK_CURE = (
    "Set pack.template to one that has {% generation %} and {% endgeneration %} around each "
    "assistant's turn and its end token, or train on every token with pack.loss_on: all"
)


class _MessageShape(NamedTuple):
    """All that the stand-in for a message is made from. For most messages the role is enough."""

    role: str
    parts: int | None  # 0 for a text, None for no content, or `_JSON_VALUE`
    calls: tuple[tuple[str, ...], ...]  # the keys of each tool call
    others: tuple[tuple[str, Any], ...]  # the other keys, with a truth value or else a type


class _Shape(NamedTuple):
    messages: tuple[str | _MessageShape, ...]
    wanted: tuple[int, ...]  # the messages whose turns are to be found
    has_tools: bool
    variables: str  # as JSON


class _Dialect(NamedTuple):
    """The form in which a template takes what can be said in several ways."""

    content: str = "as stored"  # or always "text", or always "parts"
    arguments: str = "object"  # or "text"

    def of(self, chat: Chat) -> Chat:
        """Return a chat in this form."""
        if self == _DIALECTS[0]:
            return chat
        return chat._replace(messages=list(map(self._message, chat.messages)))

    def _message(self, message: Message) -> Message:
        message = dict(message)
        content = message.get("content", "")
        if self.content != "as stored" and not isinstance(content, str):
            texts = [part["text"] for part in content] if is_parts(content) else [as_json(content)]
            content = "".join(texts)
        if self.content == "text":
            message["content"] = content
        elif self.content == "parts":
            has_parts = is_parts(message.get("content"))
            message["content"] = message["content"] if has_parts else [text_part(content)]
        if self.arguments == "text" and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        return message


_DIALECTS = [
    _Dialect(content, arguments)
    for arguments in ("object", "text")
    for content in ("as stored", "text", "parts")
]


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": as_json(function["arguments"])}}


class _Verdict(NamedTuple):
    """How chats of one shape are rendered, or why they cannot be."""

    dialect: _Dialect = _Dialect()
    finder: TurnFinder | None = None
    error: DataError | None = None


class TriedTemplate:
    """Renders only the chats that a template gets right. Several threads may use it at once.

    Args:
        template: The template.
        special_tokens: All those of the tokenizer.
    """

    def __init__(self, template: ChatTemplate, special_tokens: Sequence[str]) -> None:
        self._template = template
        named = template.named_tokens.values()
        self._special_tokens = [
            token for token in special_tokens if token in template.source or token in named
        ]
        self._verdict = functools.lru_cache(_KEPT_SHAPES)(self._judge)
        self._finder = functools.lru_cache(_KEPT_FINDERS)(self._make_finder)

    def render(self, chat: Chat, wanted: list[int]) -> tuple[str, list[Span]]:
        """Return a chat's text and the turns of some of its messages, or raise a `DataError`."""
        dialect, finder, error = self._verdict(_shape_of(chat, wanted))
        if error:
            raise type(error)(str(error))
        chat = dialect.of(chat)
        rendered = self._template.render(chat)
        if finder is None:
            return rendered.text, []
        try:
            return rendered.text, list(itertools.chain(*finder.find(chat, rendered, wanted)))
        except UnknownMask as unknown:
            raise _with_cure(unknown) from None

    def check_plain_chats(self, loss_on: str) -> str:
        """Refuse a template that gets the plainest chats wrong. Return what it prints for them."""
        text = ""
        for roles in ([USER, ASSISTANT], [USER, ASSISTANT] * 2, ["system", USER, ASSISTANT]):
            answers = [index for index, role in enumerate(roles) if role == ASSISTANT]
            wanted = {"assistant": answers, "last": answers[-1:], "all": []}[loss_on]
            chat = Chat([{"role": role, "content": "Text"} for role in roles])
            try:
                text += self.render(chat, wanted)[0]
            except TemplateFailure:
                continue  # it may need what the real chats have, such as a system turn
            except DataError as error:
                if "system" not in roles:
                    raise ConfigError(f"pack.chat: for a plain chat, {error}") from None
        return text

    def _judge(self, shape: _Shape) -> _Verdict:
        stand_in = _stand_in(shape)
        errors: dict[_Dialect, DataError] = {}
        for dialect in _DIALECTS:
            chat = dialect.of(stand_in)
            try:
                rendered = self._template.render(chat)
                _check_printed(stand_in, rendered.text)
                self._check_roles(chat, rendered.text)
            except DataError as error:
                errors[dialect] = error.with_traceback(None)
                continue
            try:
                return _Verdict(dialect, self._right_finder(shape, dialect, chat, rendered))
            except UnknownMask as unknown:
                return _Verdict(error=_with_cure(unknown))
        # A chat of texts says most about a template, and a failure may be due to the dialect alone.
        telling = [errors[_Dialect("text", arguments)] for arguments in ("object", "text")]
        return _Verdict(error=min(telling, key=lambda error: isinstance(error, TemplateFailure)))

    def _check_roles(self, chat: Chat, text: str) -> None:
        """Refuse a role that the template never names, and prints just like another."""
        roles = dict.fromkeys(message["role"] for message in chat.messages)
        for role, other in itertools.product(roles, (USER, ASSISTANT)):
            if role in (USER, ASSISTANT) or self._template.mentions(role):
                continue
            renamed = [
                message | {"role": other} if message["role"] == role else message
                for message in chat.messages
            ]
            with contextlib.suppress(TemplateFailure):
                if self._template.render(chat._replace(messages=renamed)).text == text:
                    name = printable(role, 40)
                    raise DataError(
                        f"the chat template takes the role {name!r} for {other!r}. "
                        f"{_OTHER_TEMPLATE}, or agree by pack.roles: {{{name}: {other}}}"
                    )

    def _right_finder(
        self, shape: _Shape, dialect: _Dialect, chat: Chat, rendered: Rendered
    ) -> TurnFinder | None:
        """Return the first way of finding turns that is right for a stand-in."""
        wanted = list(shape.wanted)
        if not wanted:
            return None
        kinds = [turns.ByTags] if self._template.has_tags else [turns.ByLoop, turns.ByPrefixes]
        reasons = []
        for kind in kinds:
            finder = self._finder(kind, shape.variables, dialect.content == "parts")
            try:
                found = finder.find(chat, rendered, wanted)
                _check_turns(chat, rendered.text, dict(zip(wanted, found)), kind is turns.ByTags)
            except (UnknownMask, TemplateFailure) as error:
                reasons.append(str(error))
            else:
                return finder
        raise UnknownMask(turns.NO_END if turns.NO_END in reasons else ", and ".join(reasons))

    def _make_finder(self, kind: type[TurnFinder], variables: str, needs_parts: bool) -> TurnFinder:
        probe = turns.probe(parse_json(variables), needs_parts)
        return kind(self._template, probe, self._special_tokens)


def _with_cure(error: UnknownMask) -> UnknownMask:
    return UnknownMask(
        f"the chat template does not show which tokens to train on: {error}. {_MASK_CURE}"
    )


def _shape_of(chat: Chat, wanted: list[int]) -> _Shape:
    messages = [
        message["role"]
        if len(message) == 2 and type(message.get("content")) is str
        else _shape_of_message(message)
        for message in chat.messages
    ]
    variables = as_json(chat.variables) if chat.variables else "{}"
    return _Shape(tuple(messages), tuple(wanted), chat.tools is not None, variables)


def _shape_of_message(message: Message) -> _MessageShape:
    content = message.get("content")
    parts: int | None = _JSON_VALUE
    if content is None or isinstance(content, str):
        parts = None if content is None else 0
    elif is_parts(content):
        parts = len(content)
    calls = tuple(map(tuple, message.get("tool_calls", ())))
    others = tuple(
        (key, value if isinstance(value, bool) else type(value))
        for key, value in message.items()
        if key not in ("role", "content", "tool_calls")
    )
    return _MessageShape(message["role"], parts, calls, others)


def _stand_in(shape: _Shape) -> Chat:
    """Return a chat of a shape, in which each tool's result answers the next open call."""
    call_ids = (f"call{number:05}" for number in itertools.count())  # Mistral wants 9 characters
    open_calls: list[str] = []
    messages = []
    for index, of_message in enumerate(shape.messages):
        if isinstance(of_message, str):
            of_message = _MessageShape(of_message, 0, (), ())
        message = _stand_in_message(of_message, index, call_ids)
        if "tool_calls" in message:
            open_calls = [call["id"] for call in message["tool_calls"] if "id" in call]
        if "tool_call_id" in message:
            message["tool_call_id"] = open_calls.pop(0) if open_calls else next(call_ids)
        messages.append(message)
    tools = [_STAND_IN_TOOL] if shape.has_tools else None
    return Chat(messages, tools, parse_json(shape.variables))


def _stand_in_message(shape: _MessageShape, index: int, call_ids: Iterator[str]) -> Message:
    message: Message = {"role": shape.role}
    if shape.parts == _JSON_VALUE:
        message["content"] = {"key": f"Text{index}n0Z"}
    elif shape.parts:
        message["content"] = [text_part(f"Text{index}n{number}Z") for number in range(shape.parts)]
    elif shape.parts is not None:
        message["content"] = f"Text{index}n0Z"
    for number, keys in enumerate(shape.calls):
        arguments = {"key": f"Argument{index}n{number}Z"}
        function = {"name": f"Call{index}n{number}Z", "arguments": arguments}
        call = {"id": next(call_ids), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append({key: call.get(key, "") for key in keys})
    for key, kind in shape.others:
        if key in REASONING_KEYS:
            message[key] = f"Thought{index}n0Z"
        elif kind is str:
            message[key] = "other"
        elif isinstance(kind, bool):
            message[key] = kind
        else:
            message[key] = kind(1) if kind in (int, float) else kind()
    if shape.calls and "content" in message and not shape.parts:
        message["content"] = ""  # as it usually is. Many templates print either it or the calls
    return message


def _words_of(message: Message) -> list[str]:
    """Return the words of a stand-in's message that must be printed. Reasoning need not be."""
    said = message.get("tool_calls") or message.get("content")
    return [word[0] for word in _WORD.finditer(str(said))]


def _check_printed(stand_in: Chat, text: str) -> None:
    """Refuse a text that lacks a part of its chat, or has one as Python prints an object."""
    printed = {word[0] for word in _WORD.finditer(text)}
    for index, message in enumerate(stand_in.messages):
        if printed.issuperset(_words_of(message)):
            continue
        if "tool_calls" in message:
            raise DataError(
                f"the chat template leaves out a tool call of message {index}. {_OTHER_TEMPLATE}"
            )
        role = printable(message["role"], 40)
        raise DataError(
            f"the chat template leaves out message {index}, which has the role {role!r}. "
            f"{_OTHER_TEMPLATE}, or give it another role by pack.roles"
        )
    if stand_in.tools and _TOOL_NAME not in text:
        raise DataError(
            f"the chat template leaves out its {TOOLS}. Set pack.template to one that takes them. "
            f"If the model is not to see them, set pack: {{ignore: [{TOOLS}]}}"
        )
    if _PYTHON_OBJECT.search(text):
        raise DataError(f"the chat template prints a message's raw form. {_OTHER_TEMPLATE}")


def _check_turns(
    stand_in: Chat, text: str, found: Mapping[int, list[Span]], are_tagged: bool
) -> None:
    """Refuse turns that have another message's words, lack their own, or have no end.

    Generation tags may leave out what their author wants them to, but not all of the last turn.
    """
    for index, spans in found.items():
        if are_tagged and not spans and index < len(stand_in.messages) - 1:
            continue
        turn = "".join(text[start:stop] for start, stop in spans)
        words = list(_WORD.finditer(turn))
        if any(int(word[1]) != index for word in words):
            raise UnknownMask("it prints other messages within the turn")
        required = _words_of(stand_in.messages[index])
        if not words or not (are_tagged or {word[0] for word in words}.issuperset(required)):
            raise UnknownMask("it prints the message outside the turn")
        if not turn[words[-1].end() :].strip():
            raise UnknownMask(turns.NO_END)
