"""Runs a chat template in a sandbox, with the options and functions that transformers gives it.

Calls that print nothing are added to the parsed template. They note how far the text has come when
a loop takes its next message, and at generation tags. So one rendering gives the very text of
`apply_chat_template`, and also the part of it that belongs to each message.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from shardmix.catalog.selecting.tokens.chat.messages import Chat
from shardmix.errors import ConfigError, DataError
from shardmix.util.text import describe_error

Span: TypeAlias = tuple[int, int]  # the start and the end of some characters

# With the real date, a chat's length would change overnight. Llama 3's templates default to this.
_TODAY = datetime.datetime(2024, 7, 26)
_NAMES_OF_TODAY = {"%a": "Fri", "%A": "Friday", "%b": "Jul", "%B": "July"}  # in any locale
# No template can spell these names, since they have spaces.
_NOTES = "the notes"
_NOTE_ITEM = "note item"
_NOTE_TAG = "note tag"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})


class TemplateFailure(DataError):
    """A template has raised an error for a chat."""


class Rendered(NamedTuple):
    """A chat's text.

    Attributes:
        printed: What a loop over the messages has printed for each, by the message's index.
        tagged: What stands in generation tags.
    """

    text: str
    printed: dict[int, Span]
    tagged: list[Span]


class ChatTemplate:
    """A compiled template. Several threads may use it at once.

    Args:
        source: Its Jinja text.
        named_tokens: The tokenizer's special tokens, by names such as ``eos_token``.

    Attributes:
        has_tags: Whether it has generation tags, and prints what is in them straight away.
    """

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.named_tokens = {name: text for name, text in named_tokens.items() if name in source}
        self._compiled, self.has_tags = _compile(source)

    def mentions(self, role: str) -> bool:
        """Tell whether the template names a role, and so has been written with it in mind."""
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> Rendered:
        """Return a chat's text, or raise a `TemplateFailure`."""
        notes = _Notes([], [], [])
        variables = {
            "documents": None,
            **self.named_tokens,
            **chat.variables,
            "messages": chat.messages,
            "tools": chat.tools,
            "add_generation_prompt": add_generation_prompt,
            _NOTES: notes,
        }
        chunks = notes.chunks
        try:
            for chunk in self._compiled.generate(variables):
                chunks.append(chunk)
        except Exception as error:  # a template's expressions raise all kinds
            cause = describe_error(error)
            raise TemplateFailure(f"the chat template fails on it ({cause})") from None

        text = "".join(chunks)
        positions = [0, *itertools.accumulate(map(len, chunks))]
        index_of = {id(message): index for index, message in enumerate(chat.messages)}
        printed = {}
        for (first, item), (last, _) in itertools.pairwise(notes.items):
            start, stop = positions[first], positions[last]
            index = index_of.get(id(item))
            # A loop that only looks at the messages may still print the template's indentation.
            if index is not None and start < stop and not text[start:stop].isspace():
                printed[index] = start, stop
        bounds = [positions[chunk_count] for chunk_count in notes.tags]
        return Rendered(text, printed, list(zip(bounds[::2], bounds[1::2])))


class _Notes(NamedTuple):
    """What one rendering has printed, and how many chunks that was at each event."""

    chunks: list[str]
    items: list[tuple[int, Any]]  # a loop has taken this item, or None at the loop's end
    tags: list[int]  # a generation block has begun or ended


@jinja2.pass_context
def _note_item(context: Context, item: Any) -> None:
    notes = context.parent[_NOTES]
    notes.items.append((len(notes.chunks), item))


@jinja2.pass_context
def _note_tag(context: Context, _: None) -> None:
    notes = context.parent[_NOTES]
    notes.tags.append(len(notes.chunks))


class _GenerationTag(Extension):
    """``{% generation %}`` prints what it encloses."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("enclosed"), [], [], body).set_lineno(line)

    def enclosed(self, caller: Any) -> str:
        return caller()


def _is_generation_block(node: nodes.CallBlock) -> bool:
    return isinstance(node.call.node, nodes.ExtensionAttribute)


class _NoteAdder(NodeTransformer):
    """Adds the notes to the outermost loops and to generation blocks.

    What a macro or another block prints is collected first, and has no known place. So those are
    left alone.
    """

    def __init__(self) -> None:
        self._is_in_loop = False

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.For) and not node.recursive:
            return self._noted_loop(node)
        if isinstance(node, nodes.CallBlock) and _is_generation_block(node):
            return [_note(_NOTE_TAG), nodes.Scope(node.body), _note(_NOTE_TAG)]
        if isinstance(node, nodes.Template | nodes.If | nodes.With):
            return self.generic_visit(node)
        return node

    def _noted_loop(self, loop: nodes.For) -> nodes.Node | list[nodes.Node]:
        is_inner = self._is_in_loop
        self._is_in_loop = True
        self.generic_visit(loop)
        self._is_in_loop = is_inner
        if is_inner or not isinstance(loop.target, nodes.Name) or not loop.find(nodes.Output):
            return loop
        loop.body.insert(0, _note(_NOTE_ITEM, nodes.Name(loop.target.name, "load")))
        return [loop, _note(_NOTE_ITEM)]


def _note(name: str, value: nodes.Expr | None = None) -> nodes.Node:
    """Return a statement that passes a value to a filter, which is quicker than a call."""
    return nodes.ExprStmt(nodes.Filter(value or nodes.Const(None), name, [], [], None, None))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Lets a template read its variables, and neither change them nor reach anything else."""

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters |= {"tojson": _to_json, _NOTE_ITEM: _note_item, _NOTE_TAG: _note_tag}
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": _format_today,
            "dict": lambda *args, **keywords: dict(*args, **keywords),  # without its methods
            "namespace": _PublicNamespace,
        }
        # A chat must give the same text each time.
        del self.filters["random"], self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja's checks of `message.role` and `loop.first` would take half of a rendering's time.
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class _PublicNamespace(Namespace):
    """Refuses names such as ``__class__``, by which it could pose as another kind of object."""

    def __init__(self, /, *args: Any, **keywords: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **keywords).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot have the name {name!r}")
        super().__setitem__(name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON without the escapes for HTML that Jinja's own filter adds."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_today(layout: str) -> str:
    return _TODAY.strftime(re.sub("%.", lambda code: _NAMES_OF_TODAY.get(code[0], code[0]), layout))


@functools.lru_cache(64)
def _compile(source: str) -> tuple[jinja2.Template, bool]:
    """Return the template with its notes, and whether all of its generation tags have one."""
    sandbox = _Sandbox()
    try:
        parsed = sandbox.parse(source)
        has_tags = any(map(_is_generation_block, parsed.find_all(nodes.CallBlock)))
        parsed = _NoteAdder().visit(parsed).set_lineno(1).set_environment(sandbox)
        if any(map(_is_generation_block, parsed.find_all(nodes.CallBlock))):
            has_tags = False
        compiled = sandbox.from_string(parsed)
        compiled.globals = dict(
            compiled.globals
        )  # each rendering copies them, and a ChainMap slowly
        return compiled, has_tags
    except jinja2.TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {describe_error(error)}"
    except (SyntaxError, RecursionError) as error:  # as from a `break` outside of any loop
        problem = describe_error(error)
    raise ConfigError(f"the chat template is not valid Jinja ({problem}). Set pack.template")
