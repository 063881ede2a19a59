"""From checked inputs to a prompt's tokens, and to the grammar that its answer must follow."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from triton_ssd.api.inputs import Inputs
from triton_ssd.api.json_reader import read_json
from triton_ssd.api.thinking import Thinking, thought_budget
from triton_ssd.errors import RequestError, TooLongError
from triton_ssd.pipeline.request import MAX_PROMPT_TOKENS
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.settings import ThoughtBudget
from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.conversation import map_arguments
from triton_ssd.text.chat.formats.grammar import ANY_OBJECT, Form, Function, Grammar, schema_to_check, write_grammar
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.spellings import trigger
from triton_ssd.text.chat.templates.prefix import Prefix
from triton_ssd.text.chat.templates.tool_prompt import with_schema
from triton_ssd.text.chat.tokenizer import PromptTooLongError, Tokenizer
from triton_ssd.text.grammars.schemas import Strictness

_ENDING_TOKENS = 48  # enough to hold a marker that is spelt out
_NO_GRAMMARS = "this needs a tokenizer.json that llguidance reads; the target has none"
# The key is the input guided_decoding_strict.
_STRICTNESS = {True: Strictness.STRICT, None: Strictness.CHECKED, False: Strictness.LENIENT}


class Prompt(NamedTuple):
    tokens: Tokens
    grammar: str
    layout: Layout
    schema_to_check: str = ""
    budget: ThoughtBudget | None = None

    @property
    def opening(self) -> str:
        """What the template has already written of the answer."""
        thought = self.layout.thought
        return thought.opening[0] if thought and self.layout.start is Start.IN_THOUGHT else ""


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    max_context: int
    grammars: Grammars | None = None

    def __call__(self, inputs: Inputs, tokens: Tokens | None = None) -> Prompt:
        """`tokens` are the result of `tokenize`, if that has been called already."""
        prefix = Prefix.of(inputs.chat, self.tokenizer.format)
        if prefix and prefix.text:
            self._check_grammar_may_follow(prefix.text, inputs)
        tokens = self.tokenize(inputs) if tokens is None else tokens
        layout = self._layout(inputs, tokens, prefix)
        if inputs.runs_no_model:
            return Prompt(tokens, "", layout)
        budget = self._budget(inputs, layout)
        if not inputs.guided_by:
            return Prompt(tokens, "", layout, budget=budget)
        form = _form(inputs, layout)
        return Prompt(tokens, *self._grammar(form, inputs.guided_by), schema_to_check(form), budget)

    def tokenize(self, inputs: Inputs) -> Tokens:
        """A prompt that is only tokenized may be empty, or longer than the context."""
        name = inputs.prompt_name
        least = 0 if inputs.runs_no_model else 1
        limit = MAX_PROMPT_TOKENS if inputs.runs_no_model else self.max_context - 1
        readable = MAX_PROMPT_TOKENS if inputs.truncate_prompt_tokens else limit
        try:
            tokens = tuple(inputs.input_ids) or self._encode(inputs, readable)
        except PromptTooLongError as error:
            raise TooLongError(f"{name}: the prompt has over {limit} tokens; allowed are {least} to {limit}") from error
        tokens = self._truncated(tokens, inputs)
        if not least <= len(tokens) <= limit:
            refusal = TooLongError if tokens else RequestError
            raise refusal(f"{name}: the prompt has {len(tokens)} tokens; allowed are {least} to {limit}")
        return tokens

    def _truncated(self, tokens: Tokens, inputs: Inputs) -> Tokens:
        if not (kept := inputs.truncate_prompt_tokens):
            return tokens
        if kept < 0:  # A `max_tokens` that leaves the prompt no room only means "as many as fit".
            answer = inputs.max_tokens or 1
            kept = self.max_context - (answer if answer < self.max_context else 1)
        return tokens[-kept:] if inputs.truncation_side == "left" else tokens[:kept]

    def _encode(self, inputs: Inputs, limit: int) -> Tokens:
        if not inputs.messages:
            add = inputs.add_special_tokens is not False
            return self.tokenizer.encode(inputs.text_input or "", limit, add_special_tokens=add)
        parsed = [map_arguments(_parsed, message) for message in inputs.chat]
        messages = with_schema(parsed, inputs.guided_decoding_guide or {})
        next_turn = inputs.add_generation_prompt is not False
        variables = self._thinking.variables(inputs)
        tokens = self.tokenizer.encode_chat(
            messages, limit, inputs.offered_tools, variables, next_turn, inputs.documents
        )
        return self.tokenizer.with_leading(tokens) if inputs.add_special_tokens else tokens

    def _check_grammar_may_follow(self, text: str, inputs: Inputs) -> None:
        """A grammar starts with the first new token, so it cannot finish JSON or a call that a prefix has begun."""
        calls, frame = self.tokenizer.format.calls, self.tokenizer.format.frame
        if inputs.wants_json:
            reason = "an answer that must be JSON"
        elif inputs.constraints:
            reason = "an answer that must match a pattern"
        elif inputs.guided_by and not (calls.in_text or frame):
            reason = f"an answer that may be a call in the {self.tokenizer.format.name} format"
        elif inputs.guided_by and any(trigger(opening) in text for opening in calls.first):
            reason = "a call"
        else:
            return
        raise RequestError(f"messages.{len(inputs.messages or []) - 1}.prefix: it cannot begin {reason}")

    def _layout(self, inputs: Inputs, prompt: Tokens, prefix: Prefix | None) -> Layout:
        """After a plain prompt, the format counts only if the request asks for a thought."""
        own = self.tokenizer.format
        has_form = bool(inputs.constraints or inputs.must_call)
        # Free text can have a thought unasked, and a budget holds for that too.
        may_think = inputs.allow_reasoning or (self._thinking.limit(inputs) is not None and not has_form)
        thought = own.thought if may_think else None
        frame = own.frame if inputs.messages or may_think else None
        calls = own.calls if inputs.offered_tools else None
        if not (thought or frame):
            return Layout(calls=calls)
        start = self._start(prompt, prefix)
        start = Start.IN_TEXT if start is Start.IN_THOUGHT and not thought else start
        return Layout(thought, frame, calls, start, free_text=not has_form)

    def _start(self, prompt: Tokens, prefix: Prefix | None) -> Start:
        if prefix and (prefix.text or prefix.thought is not None):
            return Start.IN_THOUGHT if prefix.text is None else Start.IN_TEXT
        # Without the special tokens, some prompts would seem to end in the user's words.
        ending = self.tokenizer.decode(prompt[-_ENDING_TOKENS:], with_special=True)
        return Start.after(ending, self.tokenizer.format)

    def _budget(self, inputs: Inputs, layout: Layout) -> ThoughtBudget | None:
        """Without llguidance an engine cannot follow a thought, and only the template's switch turns thinking off."""
        if (tokens := self._thinking.limit(inputs)) is None:
            return None
        budget = thought_budget(tokens, layout, self.tokenizer.format.thought_end, bool(inputs.guided_by))
        if budget and not self.grammars and inputs.thinking_token_budget is not None:
            raise RequestError(f"thinking_token_budget: {_NO_GRAMMARS}")
        return budget if self.grammars else None

    @cached_property
    def _thinking(self) -> Thinking:
        return Thinking(self.tokenizer)

    def _grammar(self, form: Form, name: str) -> Grammar:
        if not self.grammars:
            raise RequestError(f"{name}: {_NO_GRAMMARS}")
        grammar = write_grammar(form, self.grammars.special, self.grammars.tags)
        if fault := self.grammars.fault(grammar.text):
            raise RequestError(f"{name}: too complex as a whole: {fault:.200}")
        return grammar


def _form(inputs: Inputs, layout: Layout) -> Form:
    functions = [
        Function(each["name"], each.get("parameters"), bool(each.get("strict")))
        for each in (tool["function"] for tool in inputs.offered_tools)
        if inputs.forced_tool in (None, each["name"])
    ]
    return Form(
        schema=ANY_OBJECT if inputs.guided_decoding_guide_type == "json" else inputs.guided_decoding_guide,
        regex=inputs.guided_regex,
        choices=inputs.guided_choice or (),
        functions=functions,
        must_call=inputs.must_call,
        several_calls=inputs.parallel_tool_calls and not inputs.forced_tool,
        layout=layout,
        strictness=_STRICTNESS[inputs.guided_decoding_strict],
    )


def _parsed(arguments: str) -> object:
    """Templates want an object. Arguments that were cut short, or are no object, stay as they are."""
    try:
        parsed = read_json(arguments.strip() or "null", last_key_wins=True)
    except ValueError:
        return arguments
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, dict) else arguments
