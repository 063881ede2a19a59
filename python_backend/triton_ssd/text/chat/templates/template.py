"""Fits a chat to a template, so that all that it says reaches the prompt.

A template is a program that was written for a few shapes of chat. It refuses others, or drops parts of them in
silence. So each text gets a mark, and the chat is rewritten no more than it takes for all the marks to come through.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.conversation import (
    THOUGHT_KEYS,
    Chat,
    Json,
    is_continued,
    map_strings,
    opens_thought,
    split_thought,
    without,
)
from triton_ssd.text.chat.formats.declaration import Span
from triton_ssd.text.chat.templates.escaping import secret_number
from triton_ssd.text.chat.templates.preambles import render_with_preambles
from triton_ssd.text.chat.templates.rewrites import (
    Rewrite,
    first_turn,
    is_unprompted,
    leading_system_messages,
    named_roles,
    user_last,
)
from triton_ssd.text.chat.templates.tool_results import with_results_in_order

Render = Callable[[Chat, bool], str]  # with or without the start of the assistant's next turn

MAX_SECONDS = 10  # This limits a chat's CPU time. Some templates are quadratic in the number of messages.

_SECRET = secret_number()
_MARK = re.compile(f"{_SECRET}0([0-9]{{7}})")
_CUT = f"{_SECRET}1"  # marks the end of a prefix, where the prompt is cut
_MENTION = f"{_SECRET}2"  # stands in for a thought's closing that closes no thought


@dataclass(frozen=True)
class Template:
    """It serves one request, on one thread, whose CPU time it limits."""

    render: Render
    rewrites: Sequence[Rewrite]
    started: float = field(default_factory=time.thread_time)

    def write(self, chat: Chat, next_turn: bool = True) -> str:
        """If the last message is a prefix, the text ends within that."""
        thought = chat.thought
        chat = chat.map_messages(lambda each: _with_mentions_hidden(each, thought))
        chat = chat._replace(tools=_listed(chat.tools))
        marks = _Marks(chat)
        try:
            rewrites = self._fewest_rewrites(_prepared(marks.chat), marks, next_turn)
            return self._text(_rewritten(_prepared(chat), rewrites), next_turn).replace(_MENTION, thought.closing[0])
        except TimeoutError as error:
            raise RequestError(f"messages: the chat template takes over {MAX_SECONDS} s for so many") from error

    def _fewest_rewrites(self, chat: Chat, marks: "_Marks", next_turn: bool) -> list[Rewrite]:
        """Add one after the other until the chat fits, and then take back each that it fits without."""
        tried: list[tuple[Chat, str]] = []  # each chat that has been rendered, and its fault

        def fits(rewrites: list[Rewrite]) -> bool:
            rewritten = _rewritten(chat, rewrites)
            if all(rewritten != each for each, _ in tried):
                tried.append((rewritten, self._fault(rewritten, marks, next_turn)))
            return (rewritten, "") in tried

        if (chosen := next(filter(fits, self._attempts()), None)) is None:
            # No rewrite moves a document, so one that is left out is the cause.
            raise RequestError(next((fault for _, fault in tried if fault.startswith("documents")), tried[0][1]))
        for rewrite in chosen[::-1]:
            fewer = [each for each in chosen if each is not rewrite]
            if not rewrite.always and fits(fewer):
                chosen = fewer
        return chosen

    def _attempts(self) -> Iterator[list[Rewrite]]:
        for rewrites in ([each for each in self.rewrites if not each.last_resort], self.rewrites):
            for count in range(len(rewrites) + 1):
                yield [each for at, each in enumerate(rewrites) if at < count or each.always]

    def _fault(self, chat: Chat, marks: "_Marks", next_turn: bool) -> str:
        """Why the template does not fit this chat, or "" if it does."""
        try:
            text = self._text(chat, next_turn)
        except RequestError as error:
            return str(error)
        if place := marks.missing_from(text):
            remedy = "; write it into a message" if place.startswith("documents") else ""
            return f"{place}: the chat template leaves it out{remedy}"
        if place := marks.moved_up_in(text):
            return f"{place}: the chat template moves it before the first turn"
        if next_turn and (place := marks.moved_down_in(text)):
            return f"{place}: the chat template moves it after the results"
        return self._misreading(chat, text, next_turn)

    def _misreading(self, chat: Chat, text: str, next_turn: bool) -> str:
        """Some templates count on the user to speak first and last, and do not look."""
        messages, at = list(chat.messages), first_turn(chat.messages)
        with suppress(RequestError):
            if next_turn and is_unprompted(messages) and self._text(user_last(chat), next_turn).startswith(text):
                return "messages: the chat template opens a turn for the answer only after the user's"
        with suppress(RequestError):
            if at < len(messages) and messages[at]["role"] != "user":
                messages[at] = {**without(messages[at], "tool_calls"), "role": "user"}
                if self._text(chat.with_messages(messages), next_turn) == text:
                    return "messages: the chat template takes the first turn for the user's, whoever's it is"
        return ""

    def _text(self, chat: Chat, next_turn: bool) -> str:
        if time.thread_time() - self.started > MAX_SECONDS:
            raise TimeoutError
        continued = is_continued(chat.messages)
        opens_turn = next_turn and not continued
        whole = render_with_preambles(lambda each: self.render(each, opens_turn), chat.map_messages(_for_any_template))
        text, cut, _ = whole.partition(_CUT)
        if continued and not cut:
            raise RequestError("messages: the chat template leaves out the message that is to be continued")
        return text


class _Marks:
    """A copy of a chat, with a mark at the end of each text that must reach the prompt.

    Thoughts get none, except in a prefix: a model is trained to see only those that its template keeps.
    """

    def __init__(self, chat: Chat) -> None:
        self._places: list[str] = []
        self._named = named_roles(chat.messages)
        leading = leading_system_messages(chat.messages)
        turns = list(enumerate(chat.messages))[leading:] if leading else []
        # After leading system messages, this tells for each later content whether it is a system message too.
        self._is_system = {f"messages.{at}.content": each["role"] == "system" for at, each in turns}
        self._waiting = _waiting_for_answer(chat.messages)
        self.chat = chat._replace(
            documents=[self._document(each, f"documents.{at}") for at, each in enumerate(chat.documents)],
            messages=[self._message(message, f"messages.{at}") for at, message in enumerate(chat.messages)],
            tools=[self._tool(tool, f"tools.{at}") for at, tool in enumerate(chat.tools)],
        )

    def missing_from(self, text: str) -> str | None:
        found = set(map(int, _MARK.findall(text)))
        return next((place for number, place in enumerate(self._places) if number not in found), None)

    def moved_up_in(self, text: str) -> str | None:
        """Some templates add later system messages to the first. Each new one would then cost the cached prefix."""
        written = [place for place in self._places_in(text) if place in self._is_system]
        sent = [place for place in self._places if place in self._is_system]
        return written[0] if written[:1] != sent[:1] and self._is_system[written[0]] else None

    def moved_down_in(self, text: str) -> str | None:
        """Gemma 4's takes a text beside the last calls for the answer to their results, and opens no turn after it."""
        written = [place for place in self._places_in(text) if place.startswith("messages")]
        return self._waiting if written and written[-1] == self._waiting else None

    def _places_in(self, text: str) -> list[str]:
        return [self._places[int(number)] for number in _MARK.findall(text)]

    def _message(self, message: Json, place: str) -> Json:
        needs_mark = {
            "content": message["content"] or message["role"] == "tool",
            "name": "name" in message and message["role"] in self._named,
            "reasoning_content": "reasoning_content" in message and message.get("prefix"),
        }
        marked = {key: message[key] + self._new(f"{place}.{key}") for key, needs in needs_mark.items() if needs}
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, f"{place}.tool_calls.{at}") for at, call in enumerate(calls)]
        return {**message, **marked}

    def _call(self, call: Json, place: str) -> Json:
        arguments, mark = call["function"]["arguments"], self._new(place)
        marked = {**arguments, _SECRET: mark} if isinstance(arguments, dict) else f"{arguments}{mark}"
        return {**call, "function": {**call["function"], "arguments": marked}}

    def _tool(self, tool: Json, place: str) -> Json:
        function = tool["function"]
        marked = {key: function[key] + self._new(place) for key in ("name", "description") if function.get(key)}
        return {**tool, "function": {**function, **marked}}

    def _document(self, document: Json, place: str) -> Json:
        """Its text must come through, or any of its values if it has none. A template may have no use for a title."""
        mark = self._new(place)
        keys = ["text"] if "text" in document else list(document)
        return {**document, **{key: f"{document[key]}{mark}" for key in keys}}

    def _new(self, place: str) -> str:
        self._places.append(place)
        return f"{_SECRET}0{len(self._places) - 1:07}"


def _waiting_for_answer(messages: Sequence[Json]) -> str | None:
    """The place of the text beside the calls in whose results the chat ends."""
    turns = [at for at, message in enumerate(messages) if message["role"] != "tool"]
    is_waiting = turns and turns[-1] < len(messages) - 1 and "tool_calls" in messages[turns[-1]]
    return f"messages.{turns[-1]}.content" if is_waiting else None


def _listed(tools: Sequence[Json]) -> Sequence[Json]:
    """Tools stand at the top of a prompt. Those with `defer_loading` stay out, so that the cached prefix is kept."""
    not_deferred = [tool for tool in tools if not tool.get("defer_loading")]
    listed = not_deferred or tools  # Without any, a template would not tell the model how to call one.
    return [without(tool, "defer_loading") for tool in listed]


def _with_mentions_hidden(message: Json, thought: Span) -> Json:
    """Templates drop all of an answer up to the last closing of a thought, even if that ends none."""
    if message["role"] != "assistant":
        return message
    start, rest = split_thought(message["content"], thought)
    if "reasoning_content" in message and not opens_thought(start, thought):
        start, rest = "", message["content"]
    hidden = map_strings(lambda text: text.replace(thought.closing[0], _MENTION), {**message, "content": rest})
    return {**hidden, "content": start + hidden["content"]}


def _prepared(chat: Chat) -> Chat:
    messages = list(with_results_in_order(chat.messages))
    if is_continued(messages):
        last = messages[-1]
        key = "reasoning_content" if "reasoning_content" in last and not last["content"] else "content"
        messages[-1] = {**last, key: last[key] + _CUT}
    return chat.with_messages(messages)


def _rewritten(chat: Chat, rewrites: Sequence[Rewrite]) -> Chat:
    for rewrite in rewrites:
        chat = rewrite.apply(chat)
    return chat


def _for_any_template(message: Json) -> Json:
    """Templates know a thought by three names, so it gets them all."""
    thoughts = dict.fromkeys(THOUGHT_KEYS, message["reasoning_content"]) if "reasoning_content" in message else {}
    return without(message, "prefix") | thoughts
