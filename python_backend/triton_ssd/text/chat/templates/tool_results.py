"""Puts each tool result in the place of its call. Most templates show no ids, so a model goes by the position."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from triton_ssd.errors import RequestError
from triton_ssd.text.chat.conversation import Json


@dataclass(eq=False)
class _Call:
    sent: Json
    past: bool = False  # The assistant has since answered in words.
    answered: bool = False
    results: list[Json] = field(default_factory=list)  # those that came before it was past


def with_results_in_order(messages: Sequence[Json]) -> Sequence[Json]:
    """The messages stay as they are if each result is for the first unanswered call of the latest calls."""
    history = _History()
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            history.add_result(message, index)
        else:
            history.add(message)
    return messages if history.in_order else list(history.rearranged())


def calls_of_results(messages: Sequence[Json]) -> Iterator[int | None]:
    """For each message, the index of the call that it answers, among the latest calls. Results must be in order."""
    ids: list[str | None] = []
    answered = 0
    for message in messages:
        if "tool_calls" in message:
            ids, answered = [call.get("id") for call in message["tool_calls"]], 0
        if message["role"] != "tool":
            yield None
        elif answered < len(ids):
            yield answered
            answered += 1
        else:
            yield 0 if ids == [message.get("tool_call_id", "")] else None


class _History:
    def __init__(self) -> None:
        self.in_order = True
        self._turns: list[tuple[Json, list[_Call]]] = []
        self._latest: list[_Call] = []  # the calls of the latest message that has any
        self._current: list[_Call] = []  # all that are not past
        self._by_id: dict[str | None, list[_Call]] = {}  # Some servers use an id twice, even within a message.

    def add(self, message: Json) -> None:
        calls = [_Call(call) for call in message.get("tool_calls", ())]
        self._turns.append((message, calls))
        self._latest = calls or self._latest
        self._current += calls
        self._by_id |= {call.sent.get("id"): calls for call in calls}
        if message["role"] == "assistant" and not calls:
            while self._current:
                self._current.pop().past = True

    def add_result(self, result: Json, index: int) -> None:
        waiting = [call for call in self._latest if not call.answered]
        if not (call := self._call_of(result, waiting)):
            if waiting:
                raise RequestError(f"messages.{index}.tool_call_id: no call before it has this id")
            self._turns.append((result, []))  # as when a client has cut the history short
            return
        if waiting[:1] != [call] and self._latest != [call]:
            self.in_order = False
        call.answered = True
        if call.past:  # The result must stay after the answer that did not know it, so its call is repeated.
            self._turns.append(({"role": "assistant", "content": ""}, [_Call(call.sent, results=[result])]))
        else:
            call.results.append(result)

    def rearranged(self) -> Iterator[Json]:
        """Calls with a result come before those without, and a call's several results become one."""
        for message, calls in self._turns:
            answered = [call for call in calls if call.results]
            ordered = answered + [call for call in calls if not call.results]
            yield {**message, "tool_calls": [call.sent for call in ordered]} if calls else message
            for call in answered:
                yield {**call.results[0], "content": "\n\n".join(each["content"] for each in call.results)}

    def _call_of(self, result: Json, waiting: list[_Call]) -> _Call | None:
        if (wanted := result.get("tool_call_id")) and wanted in self._by_id:
            same = [call for call in self._by_id[wanted] if call.sent.get("id") == wanted]
            return next((call for call in same if not call.answered), same[-1])
        possible = [call for call in waiting if not (wanted and call.sent.get("id"))]
        named = [call for call in possible if call.sent["function"]["name"] == result.get("name")]
        return next(iter(named or possible), None)
