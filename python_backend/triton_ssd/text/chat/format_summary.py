"""What the start and `doctor` say of the target's format."""

from collections.abc import Iterator

from triton_ssd.text.chat.detection.matching import writes_calls_as
from triton_ssd.text.chat.detection.samples import THOUGHT
from triton_ssd.text.chat.tokenizer import Tokenizer


def format_summary(tokenizer: Tokenizer) -> str:
    chat_format = tokenizer.format
    if not tokenizer.has_chat_template:
        return "none, since the target has no chat template."
    tools = " The server describes the tools itself." if chat_format.prompted else ""
    return f"{chat_format.name}, {'with' if chat_format.thought else 'without'} thoughts.{tools}"


def format_warnings(tokenizer: Tokenizer) -> Iterator[str]:
    chat_format, samples = tokenizer.format, tokenizer.samples
    if samples.tool_prompt and samples.call and not writes_calls_as(chat_format.calls, samples):
        name = chat_format.name
        yield f"The chat template writes calls in another format than {name}, so the target may call tools badly."
    if THOUGHT in samples.answer and not chat_format.thought:
        yield "The chat template marks thoughts in an unknown way, so they stay in an answer's text."
    if unknown := ", ".join(f"{marker!r:.60}" for marker in tokenizer.added.unknown):
        yield f"The chat template has markers that the format does not know. They stay in an answer's text: {unknown}."
