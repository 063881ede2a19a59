"""Rewrites of tools, calls and results that leave them to the template to write."""

import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from triton_ssd.text.chat.conversation import Chat, Json, map_arguments, without
from triton_ssd.text.chat.formats.spellings import ID, NAME, filled
from triton_ssd.text.chat.formats.writer import dumps
from triton_ssd.text.chat.templates.tool_results import calls_of_results

_SHORT_ID = 9  # characters
# Some templates refuse an empty answer.
_SILENT_ASSISTANT: Json = {"role": "assistant", "content": " "}


def complete_tools(chat: Chat) -> Chat:
    """OpenAI lets a function leave out what templates such as Hermes' count on."""

    def complete(function: Json) -> Json:
        parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
        return {**function, "description": function.get("description", ""), "parameters": parameters}

    return chat._replace(tools=[{**tool, "function": complete(tool["function"])} for tool in chat.tools])


def as_object(arguments: object) -> Json:
    """Arguments that are no object go under a key that tells the model so. They were cut short, or were wrong."""
    return arguments if isinstance(arguments, dict) else {"invalid_arguments": arguments}


def arguments_as_objects(chat: Chat) -> Chat:
    """Qwen3-Coder's template takes nothing else."""
    return chat.map_messages(partial(map_arguments, as_object))


def arguments_as_strings(chat: Chat) -> Chat:
    """The templates of DeepSeek R1 and V3.1 take nothing else."""
    return chat.map_messages(partial(map_arguments, lambda each: each if isinstance(each, str) else dumps(each)))


def missing_ids(chat: Chat) -> Chat:
    """Give an id to each call that has none, since some templates find a result's function by it."""
    return _with_ids(chat, lambda sent, _, number: sent or _short_id(number))


def short_ids(chat: Chat) -> Chat:
    """Mistral's templates take only ids of nine characters."""
    return _with_ids(chat, lambda sent, _, number: sent if len(sent) == _SHORT_ID else _short_id(number))


def _short_id(number: int) -> str:
    """It depends only on the number of earlier calls, so a longer chat starts with the same prompt."""
    return hashlib.sha256(str(number).encode()).hexdigest()[:_SHORT_ID]


def own_ids(chat: Chat, by_turn: bool = False) -> Chat:
    """Ids that name the function, as in Kimi K2. A model imitates the ids that it sees."""

    def own(sent: str, name: str, number: int) -> str:
        start = filled(chat.format.calls.id, {NAME: name, ID: ""})
        is_own = sent.startswith(start) and sent.removeprefix(start).isdecimal()
        return sent if is_own and not by_turn else f"{start}{number}"

    return _with_ids(chat, own, by_turn)


def _with_ids(chat: Chat, new_id: Callable[[str, str, int], str], by_turn: bool = False) -> Chat:
    """`new_id` gets the id that was sent, the function's name and the call's number."""
    messages: list[Json] = []
    renamed: list[Json] = []  # the calls of the latest message that has any
    count = 0
    for message, place in zip(chat.messages, calls_of_results(chat.messages), strict=True):
        if calls := message.get("tool_calls"):
            numbered = enumerate(calls, 0 if by_turn else count)
            renamed = [
                {**call, "id": new_id(call.get("id", ""), call["function"]["name"], at)} for at, call in numbered
            ]
            count += len(calls)
            messages.append({**message, "tool_calls": renamed})
        else:
            messages.append(message if place is None else {**message, "tool_call_id": renamed[place]["id"]})
    return chat.with_messages(messages)


def text_before_calls(chat: Chat) -> Chat:
    """A text beside calls gets its own turn, as Llama 3 needs."""

    def apart(message: Json) -> list[Json]:
        if not (message["content"] and "tool_calls" in message):
            return [message]
        return [without(message, "tool_calls"), _calling(message["tool_calls"])]

    return chat.with_messages([each for message in chat.messages for each in apart(message)])


def one_call_a_turn(chat: Chat) -> Chat:
    """Each call gets its own turn with its result after it, as Llama 3.1 and gpt-oss need."""
    messages: list[Json] = []
    pending: deque[Json] = deque()
    for message in chat.messages:
        while pending and message["role"] != "tool":
            messages.append(_calling([pending.popleft()]))
        calls = message.get("tool_calls")
        messages.append({**message, "tool_calls": calls[:1]} if calls else message)
        if calls:
            pending.extend(calls[1:])
        elif pending:
            messages.append(_calling([pending.popleft()]))
    return chat.with_messages(messages + [_calling([call]) for call in pending])


def stray_results_as_user(chat: Chat) -> Chat:
    """A result that does not follow its call becomes the user's text. gpt-oss and Gemma 4 have no place for it."""
    messages: list[Json] = []
    for message, place in zip(chat.messages, calls_of_results(chat.messages), strict=True):
        is_stray = message["role"] == "tool" and (place is None or not _is_call_or_result(messages[-1]))
        text = f"A tool has returned:\n{message['content']}"
        messages.append({"role": "user", "content": text} if is_stray else message)
    return chat.with_messages(messages)


def answer_before_user(chat: Chat) -> Chat:
    """Mistral's templates count neither calls nor results as a turn, and want one between any two of the user's."""
    messages: list[Json] = []
    for message in chat.messages:
        if message["role"] == "user" and messages and _is_call_or_result(messages[-1]):
            messages.append(_SILENT_ASSISTANT)
        is_empty = message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)
        messages.append({**message, **_SILENT_ASSISTANT} if is_empty else message)
    return chat.with_messages(messages)


def _is_call_or_result(message: Json) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _calling(calls: Sequence[Json]) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": calls}
