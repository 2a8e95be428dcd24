"""Finds the assistant's turns in a rendered chat.

A turn is what the model has to generate. It starts after the header that a generation prompt would
supply, and includes the token that ends it. There are three ways to find it, and `trials.py`
chooses among them.
"""

import abc
import bisect
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardmix.catalog.selecting.tokens.chat.messages import (
    ASSISTANT,
    REASONING_KEYS,
    USER,
    Chat,
    Message,
    text_part,
)
from shardmix.catalog.selecting.tokens.chat.template import ChatTemplate, Rendered, Span
from shardmix.errors import DataError

NO_END = "it prints nothing that ends the turn, so the model would not learn to stop"

_ANSWER = "Answer0Z"
_UNFINISHED_TAG = re.compile(r"<[^<>]*$")


class UnknownMask(DataError):
    """Nothing shows which part of a chat's text is an assistant's turn."""


class TurnFinder(abc.ABC):
    """One way to find turns. It learns from two short chats how the template ends a turn.

    Args:
        template: Renders the chats.
        probe: A question and an answer, from `probe`.
        special_tokens: Those that the template may print.
    """

    def __init__(self, template: ChatTemplate, probe: Chat, special_tokens: Sequence[str]) -> None:
        self._template = template
        self._probe = probe
        self._special_tokens = tuple(special_tokens)
        self._special_token = re.compile(rf"\s*(?:{any_of(special_tokens)})")
        self._learn()
        self._leaves_end_outside = False
        self._ends: list[str] = []  # what then follows a turn, and ends it
        for chat, rendered, answer in self._rendered_probes():
            with contextlib.suppress(DataError):
                self._learn_end(rendered, answer, self._spans(chat, rendered, [1])[0])

    def find(self, chat: Chat, rendered: Rendered, wanted: list[int]) -> list[list[Span]]:
        """Return the characters of some messages' turns, or raise `UnknownMask`."""
        turns = self._spans(chat, rendered, wanted)
        text = rendered.text
        if self._leaves_end_outside:
            for spans in filter(None, turns):
                spans[-1] = spans[-1][0], self._end_of(text, *spans[-1])
        if wanted[-1] == len(chat.messages) - 1 and turns[-1]:
            start, stop = turns[-1][-1]
            if stop < len(text) and self._is_end_token(text[stop:]):  # it ends the whole chat
                turns[-1][-1] = start, len(text)
        return turns

    @abc.abstractmethod
    def _spans(self, chat: Chat, rendered: Rendered, wanted: list[int]) -> list[list[Span]]:
        """Do what `find` does, but maybe without the turns' ends."""

    def _learn(self) -> None:  # noqa: B027 (only one needs it)
        """Find out what `_spans` has to know of the template."""

    def _is_end_token(self, text: str) -> bool:
        return text.strip() == self._template.named_tokens.get("eos_token")

    def _rendered_probes(self) -> Iterator[tuple[Chat, Rendered, Span]]:
        """Yield the probe, and one in which another turn follows, each with its first answer."""
        messages = self._probe.messages
        longer = self._probe._replace(messages=[*messages, *map(dict, messages)])
        for chat in (self._probe, longer):
            try:
                rendered = self._template.render(chat)
            except DataError:
                continue
            if (start := rendered.text.find(_ANSWER)) >= 0:
                yield chat, rendered, (start, start + len(_ANSWER))

    def _learn_end(self, rendered: Rendered, answer: Span, spans: list[Span]) -> None:
        text = rendered.text
        if not spans or text[answer[1] : spans[-1][1]].strip():
            return
        self._leaves_end_outside = True
        stop = spans[-1][1]
        if token := self._special_token.match(text, stop):
            self._ends.append(token[0])
        elif 1 in rendered.printed and text[stop : rendered.printed[1][1]].strip():
            self._ends.append(text[stop : rendered.printed[1][1]])

    def _end_of(self, text: str, start: int, stop: int) -> int:
        """Return where a turn ends, given the part of it that has been found."""
        for end in self._ends:
            if text.startswith(end, stop):
                return stop + len(end)
        if text[start:stop].rstrip().endswith(self._special_tokens):
            return stop
        if token := self._special_token.match(text, stop):
            return token.end()
        raise UnknownMask(NO_END)


class ByTags(TurnFinder):
    """Goes by the template's generation tags."""

    def _spans(self, chat: Chat, rendered: Rendered, wanted: list[int]) -> list[list[Span]]:
        roles = [message["role"] for message in chat.messages]
        answers = [index for index, role in enumerate(roles) if role == ASSISTANT]
        turns: dict[int, list[Span]] = {index: [] for index in answers}
        if rendered.printed.keys() >= turns.keys():
            starts = [rendered.printed[index][0] for index in answers]
            for span in rendered.tagged:
                if begun := bisect.bisect_right(starts, span[0]):
                    turns[answers[begun - 1]].append(span)
        else:
            spans = _joined(rendered.tagged)
            if len(spans) != len(answers):
                raise UnknownMask("its generation tags cannot be matched with the messages")
            turns = {index: [span] for index, span in zip(answers, spans)}
        return [turns[index] for index in wanted]


def _joined(spans: list[Span]) -> list[Span]:
    """Join the spans that touch."""
    joined: list[Span] = []
    for start, stop in spans:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined


class ByLoop(TurnFinder):
    """Takes what the template's loop prints for a message, without the header.

    This also suits a template that prints a turn differently once others follow it.
    """

    def _learn(self) -> None:
        headers = set()
        question, answer = self._probe.messages
        with contextlib.suppress(DataError):
            asked = self._probe._replace(messages=[question])
            prompt = self._template.render(asked, add_generation_prompt=True).text
            has_prompt = prompt != self._template.render(asked).text
            for _, rendered, (answer_start, _) in self._rendered_probes():
                if 1 in rendered.printed:
                    before_answer = rendered.text[rendered.printed[1][0] : answer_start]
                    supplied = _supplied_by(prompt, rendered) if has_prompt else []
                    headers.update(supplied or [before_answer if before_answer.strip() else ""])
            reasoned = answer | dict.fromkeys(REASONING_KEYS, "Thought")
            rendered = self._template.render(asked._replace(messages=[question, reasoned]))
            if has_prompt and 1 in rendered.printed:
                headers.update(_supplied_by(prompt, rendered))
        # A generation prompt may go on into a block of reasoning, which not every turn has.
        self._headers = sorted(headers, key=lambda header: (-len(header), header))

    def _spans(self, chat: Chat, rendered: Rendered, wanted: list[int]) -> list[list[Span]]:
        turns = []
        for index in wanted:
            if index not in rendered.printed or not self._headers:
                raise UnknownMask("no loop over the messages prints the turn")
            start, stop = rendered.printed[index]
            if index == 0:  # a start token or a default system prompt may come first
                start = max(start, rendered.text.find(self._headers[-1], start, stop))
            turns.append([(self._after_header(rendered.text, start), stop)])
        return turns

    def _after_header(self, text: str, start: int) -> int:
        for header in self._headers:
            if text.startswith(header, start):
                return start + len(header)
        raise UnknownMask("the turn does not start with the generation prompt")


def _supplied_by(prompt: str, rendered: Rendered) -> list[str]:
    """Return what a generation prompt supplies of an answer, and how much of that a probe's has.

    The list is empty if the prompt and the probe do not go together.
    """
    start, stop = rendered.printed[1]
    if not prompt.startswith(rendered.text[:start]):
        return []
    supplied = prompt[start:]
    shared = supplied
    while not rendered.text.startswith(shared, start, stop):
        shared = shared[:-1]
    if shared != supplied:
        shared = _UNFINISHED_TAG.sub("", shared)
    return [] if supplied.strip() and not shared.strip() else [supplied, shared]


class ByPrefixes(TurnFinder):
    """Renders the chat up to each turn and through it, which is slow, but needs no loop."""

    def _spans(self, chat: Chat, rendered: Rendered, wanted: list[int]) -> list[list[Span]]:
        turns = []
        for index in wanted:
            before = chat._replace(messages=chat.messages[:index])
            through = chat._replace(messages=chat.messages[: index + 1])
            prompt = self._template.render(before, add_generation_prompt=True).text
            answered = self._template.render(through).text
            if not (answered.startswith(prompt) and rendered.text.startswith(answered)):
                raise UnknownMask("it prints the start of a chat differently once more follows")
            turns.append([(len(prompt), len(answered))])
        return turns


def probe(variables: Mapping[str, Any], needs_parts: bool) -> Chat:
    """Return a chat of one question and its answer."""

    def message(role: str, text: str) -> Message:
        return {"role": role, "content": [text_part(text)] if needs_parts else text}

    return Chat([message(USER, "Question0Z"), message(ASSISTANT, _ANSWER)], None, variables)


def any_of(texts: Sequence[str]) -> str:
    """Return a pattern for the longest of some texts. If there are none, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
