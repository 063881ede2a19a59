"""Ways to say the same in a plainer chat, for a template that refuses or drops something of the one that was sent."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from triton_ssd.text.chat.conversation import Chat, Json, split_thought, without
from triton_ssd.text.chat.formats.declaration import Format, Span
from triton_ssd.text.chat.templates.call_rewrites import (
    answer_before_user,
    arguments_as_objects,
    one_call_a_turn,
    stray_results_as_user,
    tools_in_full,
)
from triton_ssd.text.chat.templates.tool_prompt import calls_as_text, tools_as_text

Step = Callable[[Chat], Chat]

_SILENT_USER: Json = {"role": "user", "content": ""}


class Rewrite(NamedTuple):
    apply: Step
    always: bool = False
    last_resort: bool = False  # The prompt is no longer in the model's own form.


class Quirks(NamedTuple):
    """What one template needs, whatever the chat."""

    preambles: tuple[Step, ...] = ()  # the ways out if it has no place for a text beside calls
    calls: tuple[Step, ...] = ()  # to show tools, calls and ids
    shapes: tuple[Step, ...] = ()  # to read a message. They change the types of its values, so they come last.


def rewrites_for(chat_format: Format, quirks: Quirks | None = None) -> list[Rewrite]:
    """In the order in which they apply. A later one is a greater change."""
    quirks, prompted = quirks or Quirks(), chat_format.prompted
    for_calls = (tools_in_full, arguments_as_objects, text_joins_calls, *quirks.preambles, one_call_a_turn)
    for_results = (stray_results_as_user, answer_before_user)
    return [
        Rewrite(names_as_text),
        *map(Rewrite, () if prompted else for_calls),
        Rewrite(one_system_message),
        Rewrite(later_system_as_user),
        *map(Rewrite, () if prompted else for_results),
        *(Rewrite(step, always=True) for step in quirks.calls),
        *(Rewrite(step, always=prompted, last_resort=not prompted) for step in (calls_as_text, tools_as_text)),
        *map(Rewrite, (user_first, system_as_user, alternating, user_last)),
        *(Rewrite(step, always=True) for step in quirks.shapes),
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
            _after(f"{message['name']}: ", without(message, "name"), chat.thought)
            if "name" in message and message["role"] in roles
            else message
            for message in chat.messages
        ]
    )


def text_joins_calls(chat: Chat) -> Chat:
    """Some clients send an answer's text and its calls as two messages."""
    runs: list[list[Json]] = []
    for message in reversed(chat.messages):
        if message["role"] == "assistant" and "tool_calls" not in message and runs and "tool_calls" in runs[-1][0]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return chat.having([_merged(run[::-1], chat.thought) for run in reversed(runs)])


def one_system_message(chat: Chat) -> Chat:
    """Of those with which the chat starts."""
    count = leading_system_messages(chat.messages)
    return chat.having([_merged(chat.messages[:count], chat.thought), *chat.messages[count:]]) if count else chat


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
            has_thought |= "reasoning_content" in message or bool(split_thought(message["content"], chat.thought)[0])
        elif message["role"] != "tool":
            has_thought = False
    return chat.having([{**run[0], "content": _merged(run, chat.thought)["content"]} for run in runs])


def system_as_user(chat: Chat, start: int = 0) -> Chat:
    """Each stays where it is, since it holds from there on, and joins the user's words beside it."""
    messages = list(chat.messages[:start])
    for _, group in groupby(chat.messages[start:], lambda message: message["role"] in ("system", "user")):
        run = list(group)
        has_system = any(each["role"] == "system" for each in run)
        messages += [{**_merged(run, chat.thought), "role": "user"}] if has_system else run
    return chat.having(messages)


def alternating(chat: Chat) -> Chat:
    messages: list[Json] = []
    for (role, calls), group in groupby(chat.messages, lambda message: (message["role"], "tool_calls" in message)):
        run = list(group)
        messages += run if role == "tool" or calls else [_merged(run, chat.thought)]
    return chat.having(messages)


def user_first(chat: Chat) -> Chat:
    at = first_turn(chat.messages)
    if [message["role"] for message in chat.messages[at : at + 1]] == ["user"]:
        return chat
    return chat.having([*chat.messages[:at], _SILENT_USER, *chat.messages[at:]])


def user_last(chat: Chat) -> Chat:
    return chat.having([*chat.messages, _SILENT_USER]) if is_unprompted(chat.messages) else chat


def thoughts_as_parts(chat: Chat) -> Chat:
    def as_parts(message: Json) -> Json:
        if "reasoning_content" not in message:
            return message
        thought = {"type": "thinking", "thinking": message["reasoning_content"]}
        return without(message, "reasoning_content") | {"content": [thought, _text_part(message["content"])]}

    return chat.with_each(as_parts)


def content_as_parts(chat: Chat) -> Chat:
    """The templates of some models that also take images know no other form."""
    return chat.with_each(
        lambda each: {**each, "content": [_text_part(each["content"])]} if isinstance(each["content"], str) else each
    )


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def leading_system_messages(messages: Sequence[Json]) -> int:
    return next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))


def first_turn(messages: Sequence[Json]) -> int:
    """Where most templates expect the user."""
    return int(bool(messages) and messages[0]["role"] == "system")


def is_unprompted(messages: Sequence[Json]) -> bool:
    """Whether a new answer is to follow neither the user nor a result."""
    last = next((message for message in reversed(messages) if message["role"] != "system"), {"role": "assistant"})
    return last["role"] == "assistant" and not last.get("prefix")


def _merged(run: Sequence[Json], thought: Span) -> Json:
    *earlier, last = run
    if not earlier:
        return last
    texts = "".join(f"{each['content']}\n\n" for each in earlier if each["content"])
    is_bare_call = "tool_calls" in last and not last["content"]
    merged = _after(texts.removesuffix("\n\n") if is_bare_call else texts, without(last, "name"), thought)
    thoughts = [each["reasoning_content"] for each in run if "reasoning_content" in each]
    return {**merged, "reasoning_content": "\n\n".join(thoughts)} if thoughts else merged


def _after(text: str, message: Json, thought: Span) -> Json:
    """Templates drop an answer's thought with all that is before it."""
    content = message["content"]
    start, rest = split_thought(content, thought) if message["role"] == "assistant" else ("", content)
    return {**message, "content": start + text + rest}
