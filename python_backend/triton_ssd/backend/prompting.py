"""From checked inputs to a prompt's tokens, and to the grammar that its answer must follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triton_ssd.backend.chat_inputs import Tool
from triton_ssd.backend.inputs import Inputs
from triton_ssd.errors import RequestError, TooLongError
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.speculation.messages import Tokens
from triton_ssd.text.chat_format import THINK, THINK_END, ChatFormat, ToolFormat
from triton_ssd.text.grammar_writer import ANY_OBJECT, Form, Function, GrammarWriter, Thought
from triton_ssd.text.tokenizer import PromptTooLongError, Tokenizer
from triton_ssd.text.tool_prompt import with_tools_as_text

_ENDING_TOKENS = 16  # enough to hold a marker that is spelt out


class Prompt(NamedTuple):
    tokens: Tokens
    grammar: str
    opening: str  # what the template has already written of the answer


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    max_context: int
    format: ChatFormat = field(default_factory=ChatFormat)
    grammars: Grammars | None = None

    def __call__(self, inputs: Inputs) -> Prompt:
        tokens = self._tokens(inputs)
        thought = self._thought(tokens) if inputs.allow_reasoning and self.format.thinks else Thought.NONE
        grammar = self._grammar(inputs, thought) if inputs.guided_by else ""
        return Prompt(tokens, grammar, THINK if thought is Thought.BEGUN else "")

    def _tokens(self, inputs: Inputs) -> Tokens:
        name, limit = inputs.prompt_name, self.max_context - 1
        try:
            tokens = (
                self._chat(inputs, limit) if inputs.messages else self.tokenizer.encode(inputs.text_input or "", limit)
            )
        except PromptTooLongError as error:
            raise TooLongError(f"{name}: the prompt has over {limit} tokens; allowed are 1 to {limit}") from error
        if not 0 < len(tokens) <= limit:
            refusal = TooLongError if tokens else RequestError
            raise refusal(f"{name}: the prompt has {len(tokens)} tokens; allowed are 1 to {limit}")
        return tokens

    def _chat(self, inputs: Inputs, limit: int) -> Tokens:
        messages, tools, variables = inputs.messages or [], inputs.offered_tools, inputs.chat_template_kwargs
        if self.format.tools == ToolFormat.PROMPTED:
            plain = with_tools_as_text(messages, tools, self.tokenizer.shows_system_messages)
            return self.tokenizer.encode_chat(plain, limit, variables=variables)
        return self.tokenizer.encode_chat(messages, limit, list(map(_in_full, tools)), variables)

    def _thought(self, prompt: Tokens) -> Thought:
        """A template may begin a thought, or write an empty one to turn thinking off."""
        ending = self.tokenizer.decode(prompt[-_ENDING_TOKENS:]).rstrip()
        if ending.endswith(THINK):
            return Thought.BEGUN
        return Thought.NONE if ending.endswith(THINK_END) else Thought.ALLOWED

    def _grammar(self, inputs: Inputs, thought: Thought) -> str:
        if not self.grammars:
            raise RequestError(
                f"{inputs.guided_by}: this needs a tokenizer.json that llguidance reads; the target has none"
            )
        functions = [
            Function(each["name"], each.get("parameters"), bool(each.get("strict")))
            for each in (tool["function"] for tool in inputs.offered_tools)
            if inputs.forced_tool in (None, each["name"])
        ]
        form = Form(
            schema=ANY_OBJECT if inputs.guided_decoding_guide_type == "json" else inputs.guided_decoding_guide,
            functions=functions,
            must_call=inputs.tool_choice == "required" or bool(inputs.forced_tool),
            several_calls=inputs.parallel_tool_calls and not inputs.forced_tool,
            thought=thought,
        )
        grammar = GrammarWriter(self.format.calls, self.grammars.special)(form)
        if fault := self.grammars.compiled(grammar).result().get_error().partition("\n")[0]:
            raise RequestError(f"{inputs.guided_by}: too complex as a whole: {fault:.200}")
        return grammar


def _in_full(tool: Tool) -> Mapping[str, Any]:
    """OpenAI lets a function leave out what templates such as Hermes' count on."""
    function = tool["function"]
    parameters = {**ANY_OBJECT, "properties": {}, **(function.get("parameters") or {})}
    return {
        **tool,
        "function": {**function, "description": function.get("description") or "", "parameters": parameters},
    }
