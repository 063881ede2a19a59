"""Ways to say the same in a plainer chat, for a template that refuses or drops something of the one that was sent."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from triton_ssd.text.chat.conversation import Chat, Json, is_continued, split_thought, without
from triton_ssd.text.chat.formats.declaration import Format, Span
from triton_ssd.text.chat.templates.call_rewrites import (
    answer_before_user,
    arguments_as_objects,
    complete_tools,
    one_call_a_turn,
    stray_results_as_user,
)
from triton_ssd.text.chat.templates.tool_prompt import calls_as_text, tools_as_text

Step = Callable[[Chat], Chat]

_SILENT_USER: Json = {"role": "user", "content": ""}


class Rewrite(NamedTuple):
    apply: Step
    always: bool = False
    last_resort: bool = False  # The prompt is no longer in the model's own form.


class Quirks(NamedTuple):
    preambles: tuple[Step, ...] = ()  # These are tried if it has no place for a text beside calls.
    calls: tuple[Step, ...] = ()  # These make it show tools, calls and ids.
    shapes: tuple[Step, ...] = ()  # These change the types of a message's values, so they come last.


def rewrites_for(chat_format: Format, quirks: Quirks) -> list[Rewrite]:
    """The rewrites in the order in which they apply. A later one is a greater change."""
    prompted = chat_format.prompted
    for_calls = (complete_tools, arguments_as_objects, text_joins_calls, *quirks.preambles, one_call_a_turn)
    for_results = (stray_results_as_user, answer_before_user)
    return [
        Rewrite(names_as_text),
        *(Rewrite(step) for step in for_calls if not prompted),
        Rewrite(one_system_message),
        Rewrite(later_system_as_user),
        *(Rewrite(step) for step in for_results if not prompted),
        *(Rewrite(step, always=True) for step in quirks.calls),
        *(Rewrite(step, always=prompted, last_resort=not prompted) for step in (calls_as_text, tools_as_text)),
        *(Rewrite(step) for step in (user_first, system_as_user, alternating, user_last)),
        *(Rewrite(step, always=True) for step in quirks.shapes),
        Rewrite(content_as_parts),
    ]


def named_roles(messages: Sequence[Json]) -> set[str]:
    """The roles whose names must reach the prompt. A lone assistant's need not, and a model would copy it."""
    assistants = {message.get("name") for message in messages if message["role"] == "assistant"} - {None}
    return {"system", "user", "assistant"} if len(assistants) > 1 or is_continued(messages) else {"system", "user"}


def names_as_text(chat: Chat) -> Chat:
    roles = named_roles(chat.messages)

    def with_name(message: Json) -> Json:
        if "name" not in message or message["role"] not in roles:
            return message
        return _prepended(f"{message['name']}: ", without(message, "name"), chat.thought)

    return chat.map_messages(with_name)


def text_joins_calls(chat: Chat) -> Chat:
    """Some clients send an answer's text and its calls as two messages."""
    runs: list[list[Json]] = []
    for message in reversed(chat.messages):
        if message["role"] == "assistant" and "tool_calls" not in message and runs and "tool_calls" in runs[-1][0]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return chat.with_messages([_merged(run[::-1], chat.thought) for run in reversed(runs)])


def one_system_message(chat: Chat) -> Chat:
    """Join the leading system messages. DeepSeek-R1-Distill and gpt-oss keep only one."""
    count = leading_system_messages(chat.messages)
    return chat.with_messages([_merged(chat.messages[:count], chat.thought), *chat.messages[count:]]) if count else chat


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
    return chat.with_messages([{**run[0], "content": _merged(run, chat.thought)["content"]} for run in runs])


def system_as_user(chat: Chat, start: int = 0) -> Chat:
    """Each system message stays where it is, since it holds from there on, and joins the user's words beside it."""
    messages = list(chat.messages[:start])
    for _, group in groupby(chat.messages[start:], lambda message: message["role"] in ("system", "user")):
        run = list(group)
        has_system = any(each["role"] == "system" for each in run)
        messages += [{**_merged(run, chat.thought), "role": "user"}] if has_system else run
    return chat.with_messages(messages)


def alternating(chat: Chat) -> Chat:
    """Join consecutive messages of one role, as Mistral needs."""
    messages: list[Json] = []
    for (role, calls), group in groupby(chat.messages, lambda message: (message["role"], "tool_calls" in message)):
        run = list(group)
        messages += run if role == "tool" or calls else [_merged(run, chat.thought)]
    return chat.with_messages(messages)


def user_first(chat: Chat) -> Chat:
    at = first_turn(chat.messages)
    if at < len(chat.messages) and chat.messages[at]["role"] == "user":
        return chat
    return chat.with_messages([*chat.messages[:at], _SILENT_USER, *chat.messages[at:]])


def user_last(chat: Chat) -> Chat:
    return chat.with_messages([*chat.messages, _SILENT_USER]) if is_unprompted(chat.messages) else chat


def thoughts_as_parts(chat: Chat) -> Chat:
    """Ministral 3's template takes a thought only as a part of the content."""

    def as_parts(message: Json) -> Json:
        if "reasoning_content" not in message:
            return message
        thought = {"type": "thinking", "thinking": message["reasoning_content"]}
        return without(message, "reasoning_content") | {"content": [thought, _text_part(message["content"])]}

    return chat.map_messages(as_parts)


def content_as_parts(chat: Chat) -> Chat:
    """The templates of some models that also take images know no other form."""
    return chat.map_messages(
        lambda each: {**each, "content": [_text_part(each["content"])]} if isinstance(each["content"], str) else each
    )


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def leading_system_messages(messages: Sequence[Json]) -> int:
    return next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))


def first_turn(messages: Sequence[Json]) -> int:
    """The index at which most templates expect the user."""
    return 1 if messages and messages[0]["role"] == "system" else 0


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
    merged = _prepended(texts.removesuffix("\n\n") if is_bare_call else texts, without(last, "name"), thought)
    thoughts = [each["reasoning_content"] for each in run if "reasoning_content" in each]
    return {**merged, "reasoning_content": "\n\n".join(thoughts)} if thoughts else merged


def _prepended(text: str, message: Json, thought: Span) -> Json:
    """The text goes after an answer's thought, since templates drop a thought with all that is before it."""
    content = message["content"]
    start, rest = split_thought(content, thought) if message["role"] == "assistant" else ("", content)
    return {**message, "content": start + text + rest}
