"""Ways to say the same in a plainer chat, for a template that refuses or drops something of the one that was sent."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from triton_ssd.text.chat import Chat, Json, split_thought, without
from triton_ssd.text.formats.declaration import Format
from triton_ssd.text.tool_prompt import calls_as_text, tools_as_text

_SILENT_USER: Json = {"role": "user", "content": ""}


class Rewrite(NamedTuple):
    apply: Callable[[Chat], Chat]
    always: bool = False


def rewrites_for(chat_format: Format) -> list[Rewrite]:
    """In the order in which they apply. A later one is a greater change."""
    prompted = chat_format.prompted
    return [
        Rewrite(names_as_text),
        *([] if prompted else [Rewrite(text_before_calls), Rewrite(one_call_a_turn)]),
        Rewrite(one_system_message),
        Rewrite(later_system_as_user),
        Rewrite(partial(calls_as_text, chat_format.calls), always=prompted),
        *([] if chat_format.name == "llama3" else [Rewrite(tools_as_text, always=prompted)]),
        Rewrite(user_first),
        Rewrite(system_as_user),
        Rewrite(alternating),
        Rewrite(user_last),
        Rewrite(content_as_parts),
    ]


def named_roles(messages: Sequence[Json]) -> set[str]:
    """Those whose names say something. A lone assistant's does not, and a model would copy it into its answer."""
    assistants = {message.get("name") for message in messages if message["role"] == "assistant"} - {None}
    return {"system", "user"} | ({"assistant"} if len(assistants) > 1 or messages[-1].get("prefix") else set())


def names_as_text(chat: Chat) -> Chat:
    roles = named_roles(chat.messages) if chat.messages else ()
    return chat.having(
        [
            _after(f"{message['name']}: ", without(message, "name"))
            if "name" in message and message["role"] in roles
            else message
            for message in chat.messages
        ]
    )


def text_before_calls(chat: Chat) -> Chat:
    def apart(message: Json) -> list[Json]:
        if not (message["content"] and "tool_calls" in message):
            return [message]
        return [without(message, "tool_calls"), _calling(message["tool_calls"])]

    return chat.having([each for message in chat.messages for each in apart(message)])


def one_call_a_turn(chat: Chat) -> Chat:
    def turns() -> Iterator[Json]:
        due: deque[Json] = deque()
        for message in chat.messages:
            while due and message["role"] != "tool":
                yield _calling([due.popleft()])
            calls = message.get("tool_calls")
            yield {**message, "tool_calls": calls[:1]} if calls else message
            if calls:
                due.extend(calls[1:])
            elif due:
                yield _calling([due.popleft()])
        yield from (_calling([call]) for call in due)

    return chat.having(list(turns()))


def one_system_message(chat: Chat) -> Chat:
    """Of those with which the chat starts."""
    count = leading_system_messages(chat.messages)
    return chat.having([_merged(chat.messages[:count]), *chat.messages[count:]]) if count else chat


def later_system_as_user(chat: Chat) -> Chat:
    """The leading ones are left alone, so that the prompt starts the same with and without a later one."""
    return system_as_user(_system_in_results(chat), leading_system_messages(chat.messages))


def _system_in_results(chat: Chat) -> Chat:
    """A system message joins the result before it, if the model has thought since the user spoke.

    Templates drop the thoughts before the user's last turn. Some agents add a system message after every result, and
    as a turn of the user's, each would cost the model its thoughts and the prompt its cached ending.
    """
    runs: list[list[Json]] = []
    has_thought = False
    for message in chat.messages:
        if message["role"] == "system" and has_thought and runs[-1][0]["role"] == "tool":
            runs[-1].append(message)
            continue
        runs.append([message])
        if message["role"] == "assistant":
            has_thought |= "reasoning_content" in message or bool(split_thought(message["content"])[0])
        elif message["role"] != "tool":
            has_thought = False
    return chat.having([{**run[0], "content": _merged(run)["content"]} for run in runs])


def system_as_user(chat: Chat, start: int = 0) -> Chat:
    """Each stays where it is, since it holds from there on, and joins the user's words beside it."""
    messages = list(chat.messages[:start])
    for _, group in groupby(chat.messages[start:], lambda message: message["role"] in ("system", "user")):
        run = list(group)
        messages += [{**_merged(run), "role": "user"}] if any(each["role"] == "system" for each in run) else run
    return chat.having(messages)


def alternating(chat: Chat) -> Chat:
    messages: list[Json] = []
    for (role, calls), group in groupby(chat.messages, lambda message: (message["role"], "tool_calls" in message)):
        run = list(group)
        messages += run if role == "tool" or calls else [_merged(run)]
    return chat.having(messages)


def user_first(chat: Chat) -> Chat:
    at = first_turn(chat.messages)
    if [message["role"] for message in chat.messages[at : at + 1]] == ["user"]:
        return chat
    return chat.having([*chat.messages[:at], _SILENT_USER, *chat.messages[at:]])


def user_last(chat: Chat) -> Chat:
    return chat.having([*chat.messages, _SILENT_USER]) if is_unprompted(chat.messages) else chat


def content_as_parts(chat: Chat) -> Chat:
    """The templates of some models that also take images know no other form."""
    return chat.having([{**each, "content": [{"type": "text", "text": each["content"]}]} for each in chat.messages])


def leading_system_messages(messages: Sequence[Json]) -> int:
    return next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))


def first_turn(messages: Sequence[Json]) -> int:
    """Where most templates expect the user."""
    return int(bool(messages) and messages[0]["role"] == "system")


def is_unprompted(messages: Sequence[Json]) -> bool:
    """Whether a new answer is to follow neither the user nor a result."""
    last = next((message for message in reversed(messages) if message["role"] != "system"), {"role": "assistant"})
    return last["role"] == "assistant" and not last.get("prefix")


def _calling(calls: Sequence[Json]) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _merged(run: Sequence[Json]) -> Json:
    *earlier, last = run
    if not earlier:
        return last
    merged = _after("".join(f"{each['content']}\n\n" for each in earlier if each["content"]), without(last, "name"))
    thoughts = [each["reasoning_content"] for each in run if "reasoning_content" in each]
    return {**merged, "reasoning_content": "\n\n".join(thoughts)} if thoughts else merged


def _after(text: str, message: Json) -> Json:
    """Templates drop an answer's thought with all that is before it."""
    thought, rest = split_thought(message["content"]) if message["role"] == "assistant" else ("", message["content"])
    return {**message, "content": thought + text + rest}
