"""What a template has no place for becomes ordinary text: tools, their calls and results, and an answer's schema."""

from collections.abc import Sequence

from triton_ssd.text.chat.conversation import Chat, Json, without
from triton_ssd.text.chat.formats.declaration import Format
from triton_ssd.text.chat.formats.writer import Call, dumps, write_calls, write_preamble
from triton_ssd.text.chat.templates.call_rewrites import as_object
from triton_ssd.text.chat.templates.preambles import PREAMBLE
from triton_ssd.text.chat.templates.tool_results import calls_of_results

# These instructions do not name the tags around a result, since SmolLM2 would then write its calls in them.
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

When a function helps with the user's request, reply with nothing but the call:
{example}
Its result then comes in the next message. Use that result to answer the user in plain words."""


def with_schema(messages: Sequence[Json], schema: Json) -> Sequence[Json]:
    """A grammar enforces all of a schema but its descriptions. So a schema that has any is shown in the prompt."""
    if not _has_description(schema):
        return messages
    turns = [at for at, message in enumerate(messages) if message["role"] in ("system", "user")]
    text = f"Answer with JSON that follows this schema:\n{dumps(schema)}"
    if not turns:
        return [{"role": "system", "content": text}, *messages]
    at = turns[0] if messages[turns[0]]["role"] == "system" else turns[-1]
    return [*messages[:at], {**messages[at], "content": f"{messages[at]['content']}\n\n{text}"}, *messages[at + 1 :]]


def _has_description(schema: object) -> bool:
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(_has_description, schema))
    own = schema.get("description")  # A property of that name has a schema here.
    return bool(isinstance(own, str) and own) or any(map(_has_description, schema.values()))


def tools_as_text(chat: Chat) -> Chat:
    """Describe the tools in the system message. The templates of DeepSeek V3, R1 and V3.1 list none."""
    if not chat.tools:
        return chat
    described = "\n".join(dumps(tool["function"]) for tool in chat.tools)
    example = write_calls(chat.format.calls, [Call("function_name", {"argument_name": "value"})])
    instructions = _INSTRUCTIONS.format(tools=described, example=example)
    if chat.messages and (first := chat.messages[0])["role"] == "system":
        messages = [{**first, "content": f"{first['content']}\n\n{instructions}"}, *chat.messages[1:]]
    else:
        messages = [{"role": "system", "content": instructions}, *chat.messages]
    return chat._replace(messages=messages, tools=())


def calls_in_content(chat: Chat) -> Chat:
    """Write calls as the model does, for a template that drops `tool_calls`, as SmolLM3's and Granite 3's do.

    Results keep their role. Each gets its function's name, which the template can no longer look up.
    """
    messages: list[Json] = []
    calls: Sequence[Json] = ()
    for message, place in zip(chat.messages, calls_of_results(chat.messages), strict=True):
        calls = message.get("tool_calls", calls)
        named = {} if place is None else {"name": calls[place]["function"]["name"]}
        messages.append({**named, **_with_calls_written(message, chat.format)})
    return chat.with_messages(messages)


def thoughts_in_content(chat: Chat) -> Chat:
    """Write the thoughts that lead to calls into the content, for a template that keeps none."""

    def written(message: Json) -> Json:
        if not ("tool_calls" in message and "reasoning_content" in message):
            return message
        thought = chat.thought.opening[0] + message["reasoning_content"] + chat.thought.closing[0]
        return without(message, "reasoning_content") | {"content": f"{thought}\n{message['content']}".rstrip("\n")}

    return chat.map_messages(written)


def results_in_tags(chat: Chat) -> Chat:
    """Some templates write a result as the user's words. Without tags, a thinking SmolLM3 then calls again."""
    placed = zip(chat.messages, calls_of_results(chat.messages), strict=True)
    return chat.with_messages([each if at is None else {**each, "content": _in_tags(each)} for each, at in placed])


def calls_as_text(chat: Chat) -> Chat:
    """Calls become text. Their results become one turn of the user's, together with what the user says next."""
    plain: list[Json] = []
    for before, message in zip([None, *chat.messages], chat.messages, strict=False):
        plain_message = {"role": "user", "content": _in_tags(message)} if message["role"] == "tool" else message
        text = _with_calls_written(plain_message, chat.format)
        if before and before["role"] == "tool" and text["role"] == "user":
            text = {**text, "content": f"{plain.pop()['content']}\n{text['content']}"}
        plain.append(text)
    return chat.with_messages(plain)


def _in_tags(result: Json) -> str:
    return f"<tool_response>\n{result['content']}\n</tool_response>"


def _with_calls_written(message: Json, chat_format: Format) -> Json:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [Call(each["name"], as_object(each["arguments"]), at) for at, each in enumerate(functions)]
    preamble = write_preamble(chat_format, message.get(PREAMBLE) or message["content"])
    return without(message, "tool_calls", PREAMBLE) | {"content": preamble + write_calls(chat_format.calls, calls)}
