"""Gives each chat its token ids, and labels those that are trained on."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmix.catalog.selecting.tokens.chat.loading import DEFAULT, TOOL_USE, template_sources
from shardmix.catalog.selecting.tokens.chat.messages import (
    ASSISTANT,
    Chat,
    ChatReader,
    TextPair,
    is_parts,
)
from shardmix.catalog.selecting.tokens.chat.offsets import SpanEncoder, Tokens
from shardmix.catalog.selecting.tokens.chat.template import ChatTemplate, Span
from shardmix.catalog.selecting.tokens.chat.trials import TriedTemplate
from shardmix.catalog.selecting.tokens.chat.turns import any_of
from shardmix.catalog.selecting.tokens.loading import LoadedTokenizer
from shardmix.catalog.selecting.tokens.stored import LabelledIds
from shardmix.config.lengths import IGNORED_LABEL, Pack
from shardmix.errors import ConfigError, DataError
from shardmix.util.text import printable

# Cached counts depend on this. Raise it when a chat gets other ids, or is left out or refused anew.
_REVISION = 1
_NO_TEMPLATE = (
    "the tokenizer has no chat template, as is usual for a base model. Set pack.template to a "
    "Jinja text, a file with one, or the name of a tokenizer that has one"
)
_NO_TARGET = LabelledIds(np.empty(0, np.int64), np.empty(0, np.int64))


class _Text(NamedTuple):
    """A document that is ready to be tokenized."""

    text: str
    targets: list[Span]
    is_rendered: bool  # then it has its start and end tokens


class _Renderer(NamedTuple):
    template: TriedTemplate
    turn_tokens: re.Pattern[str]  # finds the special tokens that tell one turn from another


class ChatEncoder:
    """Does what `Tokenizer.ids` does, for a subset that has `pack.chat`.

    A chat without a target gets no ids at all. So it is in no row, and its count of 0 shows why.

    Args:
        pack: The subset's settings.
        tokenizer: The loaded `pack.tokenizer`.
        prefix: The ids that the tokenizer puts before a plain text.
        suffix: Those that follow one, among them the end token.

    Attributes:
        description: All that decides the ids and the counts, beside the tokenizer.
    """

    def __init__(
        self, pack: Pack, tokenizer: LoadedTokenizer, prefix: list[int], suffix: list[int]
    ) -> None:
        self._reader = ChatReader(pack)
        self._backend = tokenizer.backend
        self._prefix = prefix
        self._suffix = suffix
        self._end_token = self._backend.id_to_token(suffix[-1])
        self._loss_on = pack.loss_on
        self._kept_tokens = pack.length if pack.too_long == "truncate" else None
        self._sources = template_sources(pack)
        if DEFAULT not in self._sources and len(pack.chat) == 1:  # a pair of texts needs none
            raise ConfigError(f"pack.chat: {_NO_TEMPLATE}")

        named = dict(tokenizer.named_tokens)
        if prefix and not named:  # a tokenizer.json alone names no token
            named["bos_token"] = self._backend.id_to_token(prefix[0])
        named.setdefault("eos_token", self._end_token)
        all_sources = "".join(self._sources.values())
        self._named_tokens = {name: named[name] for name in sorted(named) if name in all_sources}
        if len(pack.chat) == 1:
            self._renderers  # noqa: B018 (a template that cannot serve is refused at once)
        self.description = (
            (_REVISION, self._sources, self._named_tokens),
            (pack.chat, pack.beside_tokens, pack.roles, self._loss_on, self._kept_tokens),
        )

    def __getstate__(self) -> dict[str, Any]:
        cached = ("_renderers", "_span_encoder")
        return {name: value for name, value in vars(self).items() if name not in cached}

    @functools.cached_property
    def _span_encoder(self) -> SpanEncoder:
        return SpanEncoder(self._backend, self._end_token)

    @functools.cached_property
    def _renderers(self) -> dict[str, _Renderer]:
        """The templates by their names. Each process compiles them for itself."""
        added = self._backend.get_added_tokens_decoder().values()
        special_tokens = [token.content for token in added if token.special]
        renderers = {}
        for name, source in self._sources.items():
            template = TriedTemplate(ChatTemplate(source, self._named_tokens), special_tokens)
            printed = template.check_plain_chats(self._loss_on) + self._end_token
            turn_tokens = [token.content for token in added if _marks_turns(token, printed)]
            renderers[name] = _Renderer(template, re.compile(any_of(turn_tokens)))
        return renderers

    def ids(self, documents: Sequence[Any]) -> list[Any]:
        """Return each document's `LabelledIds`, or a `DataError`."""
        results = list(map(self._text_of, documents))
        indices = [index for index, result in enumerate(results) if type(result) is _Text]
        texts = [results[index].text for index in indices]
        targets = [results[index].targets for index in indices]
        for index, tokens in zip(indices, self._span_encoder.encode(texts, targets)):
            if isinstance(tokens, DataError):
                results[index] = tokens
            else:
                results[index] = self._labelled(tokens, results[index].is_rendered)
        return results

    def _text_of(self, document: Any) -> Any:
        """Return a `_Text`, or else the result of `ids`."""
        try:
            chat = self._reader.read(document)
            if isinstance(chat, Chat):
                return self._rendered(chat)
            return self._joined(chat)
        except DataError as error:
            return DataError(str(error))

    def _joined(self, pair: TextPair) -> _Text:
        text = pair.prompt + pair.completion
        start = 0 if self._loss_on == "all" else len(pair.prompt)
        return _Text(text, [(start, len(text))], is_rendered=False)

    def _rendered(self, chat: Chat) -> _Text | LabelledIds:
        wanted = [] if self._loss_on == "all" else self._target_messages(chat)
        if not chat.messages or not (wanted or self._loss_on == "all"):
            return _NO_TARGET
        name = TOOL_USE if chat.tools and TOOL_USE in self._sources else DEFAULT
        if name not in self._sources:
            raise ConfigError(f"pack.chat names lists of messages, but {_NO_TEMPLATE}")
        renderer = self._renderers[name]
        _refuse_turn_tokens(chat, renderer.turn_tokens)
        text, targets = renderer.template.render(chat, wanted)
        return _Text(text, targets if wanted else [(0, len(text))], is_rendered=True)

    def _target_messages(self, chat: Chat) -> list[int]:
        """Return the indices of the messages that are trained on."""
        messages = chat.messages
        indices = range(chat.prompt_length, len(messages))
        answers = [index for index in indices if messages[index]["role"] == ASSISTANT]
        if self._loss_on == "last":
            answers = answers[-1:]
        return [index for index in answers if messages[index].get("weight") != 0]

    def _labelled(self, tokens: Tokens, is_rendered: bool) -> LabelledIds:
        """Label each token that has a character of a target."""
        ids, runs = tokens
        if not is_rendered:  # it gets the start and end tokens that it lacks, as any text does
            prefix = [] if ids[:1] == self._prefix[:1] else self._prefix
            suffix = [token for token in self._suffix if [token] != ids[-1:]]
            ids = prefix + ids + suffix
            runs = [(len(prefix) + runs[0][0], len(ids))]
        kept = self._kept_tokens or len(ids)
        # Nothing comes before the first token that could predict it.
        if not any(max(first, 1) < min(last, kept) for first, last in runs):
            return _NO_TARGET
        array = np.fromiter(ids, np.int64, len(ids))
        labels = np.empty_like(array)
        labels.fill(IGNORED_LABEL)
        for first, last in runs:
            labels[first:last] = array[first:last]
        return LabelledIds(array, labels)


def _marks_turns(token: Any, printed: str) -> bool:
    """Tell whether an added token begins or ends turns, given what plain chats are printed as.

    DeepSeek's are not flagged as special. Some templates print an empty block of reasoning, and a
    message may well have its own.
    """
    is_control = token.special or token.content.startswith(("<|", "<\uff5c"))
    return is_control and token.content in printed and "think" not in token.content.lower()


def _refuse_turn_tokens(chat: Chat, turn_tokens: re.Pattern[str]) -> None:
    """Refuse a chat that spells out a token which would forge or end a turn."""
    texts = []
    for message in chat.messages:
        content = message.get("content")
        if type(content) is not str or len(message) > 2:
            texts.append(str(message))
        if type(content) is str:
            texts.append(content)
        elif is_parts(content):  # a token may begin in one part and end in the next
            texts.append("".join(part["text"] for part in message["content"]))
    if chat.tools or chat.variables:
        texts.append(str((chat.tools, chat.variables)))
    if token := turn_tokens.search("\n".join(texts)):
        raise DataError(
            f"it spells out the special token {printable(token[0])}, which the model would take "
            "for the start or the end of a turn. Remove it from the text"
        )
