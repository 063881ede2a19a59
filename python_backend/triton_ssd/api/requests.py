"""Makes a request of checked inputs. This is the part that depends on the target: its tokens and its limits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompt, Prompter
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import MAX_BAD_WORD_TOKENS, MAX_BIASED_TOKENS, Request
from triton_ssd.ranges import MAX_INT
from triton_ssd.sampling.settings import MAX_BIAS, ProcessorSettings, Sampling
from triton_ssd.speculation.config import SpeculationConfig
from triton_ssd.speculation.paths import Tokens
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.spellings import markers_in
from triton_ssd.text.chat.tokenizer import Tokenizer


class Stopping:
    """A request's stops. A stop string may spell a special token, and a stop token may be a marker of the format."""

    def __init__(self, inputs: Inputs, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._guided = bool(inputs.guided_by)
        texts = {token: self._spelling(token) for token in inputs.stop_token_ids}
        markers = {token: text for token, text in texts.items() if self._is_marker(text) and self._guided}
        self._tokens = tuple(token for token in texts if token not in markers)
        own = tokenizer.end_strings if inputs.messages and not inputs.ignore_eos else ()
        # Stock clients send one empty string for "none".
        self._words = (*filter(None, inputs.stop_words), *markers.values(), *own)

    @property
    def at_first_call(self) -> bool:
        """Whether a stop names a call's end. The grammar then ends the answer, so the call keeps its closing."""
        return any(name in word for name in self._names_of_call_end() for word in self._words)

    def applied(self, request: Request) -> Request:
        if not (self._words or self._tokens):
            return request
        spelt = {token for word in self._tokenizer.encode_words(self._words) for token in word}
        special = {token: self._spelling(token) for token in sorted(spelt) if self._adds_no_text(token)}
        ends = [token for token, spelling in special.items() if spelling in self._words]
        plain = self._plain_tokens() if request.layout.spellings or self._guided else ()
        return replace(
            request,
            stop_words=self._words,
            special_in_stop_words=tuple(special.items()),
            stop_tokens=tuple({*self._tokens, *ends}.difference(plain)),
            content_stop_tokens=plain,
        )

    def _names_of_call_end(self) -> Iterator[str]:
        """The markers that only a call's closing has. Where it shares them all, only the whole closing names it."""
        own = self._tokenizer.format
        closings = own.calls.each.closing
        shared = markers_in(*(spelling for spelling in own.spellings if spelling not in closings))
        for closing in filter(markers_in, closings):
            yield from [marker for marker in markers_in(closing) if marker not in shared] or [closing]

    def _plain_tokens(self) -> Tokens:
        """The stop tokens that are text. As end tokens they would cut a thought, and be banned within JSON."""
        return tuple(
            token
            for token in self._tokens
            if not self._adds_no_text(token) and not self._is_marker(self._spelling(token))
        )

    def _is_marker(self, text: str) -> bool:
        return text in self._tokenizer.format.markers

    def _spelling(self, token: int) -> str:
        return self._tokenizer.spell(token).decode(errors="replace")

    def _adds_no_text(self, token: int) -> bool:
        return not self._tokenizer.decode((token, token))  # One lone space may have no text either, but two have.


class Tokenized(NamedTuple):
    prompt: Tokens
    prediction: Tokens


@dataclass(frozen=True)
class RequestMaker:
    prompter: Prompter
    vocab_size: int  # the target's rows, which may be more or fewer than the tokenizer's tokens

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompter.tokenizer

    def tokenize(self, inputs: Inputs) -> Tokenized:
        """This step takes much memory, so `Intake` runs it apart."""
        return Tokenized(self.prompter.tokenize(inputs), self._prediction(inputs))

    def __call__(self, inputs: Inputs, tokenized: Tokenized | None = None) -> Request:
        self._in_vocabulary("stop_token_ids", inputs.stop_token_ids)
        stopping = Stopping(inputs, self.tokenizer)
        if stopping.at_first_call:
            inputs = inputs.model_copy(update={"parallel_tool_calls": False})
        prompt = self.prompter(inputs, tokenized.prompt if tokenized else None)
        self._in_vocabulary(inputs.prompt_name, prompt.tokens)
        opening = prompt.opening if inputs.allow_reasoning else ""
        request = Request(
            prompt.tokens,
            _max_tokens(inputs, prompt.layout),
            self._sampling(inputs, prompt),
            mode=inputs.mode,
            lookahead=inputs.num_draft_tokens,
            speculation=SpeculationConfig(**inputs.speculation),
            prediction=tokenized.prediction if tokenized else self._prediction(inputs),
            lookup_answers=inputs.lookup_answers,
            ignore_eos=inputs.ignore_eos,
            stream=inputs.stream,
            min_tokens=inputs.min_tokens,
            timeline=inputs.return_timeline,
            echo=opening if inputs.exclude_input_in_output else self._echo(inputs, prompt.tokens),
            keeps_stop=inputs.include_stop_str_in_output,
            schema_to_check=prompt.schema_to_check,
            layout=prompt.layout,
            with_special_tokens=not inputs.skip_special_tokens,
            return_prompt=inputs.return_prompt_ids,
            return_parts=inputs.return_parts,
            return_admission=inputs.return_admission,
            splits_scores=inputs.split_prompt_log_probs,
            priority=inputs.priority,
        )
        return stopping.applied(request)

    def _prediction(self, inputs: Inputs) -> Tokens:
        """No answer is longer than the context, so neither is the part of a prediction that counts."""
        if not inputs.prediction:
            return ()
        return self.tokenizer.encode(inputs.prediction, add_special_tokens=False)[: self.prompter.max_context]

    def _echo(self, inputs: Inputs, prompt: Tokens) -> str:
        """Ids give the text that they are the tokens of, which has all special tokens but those that lead any text."""
        if inputs.text_input and not inputs.truncate_prompt_tokens:
            return inputs.text_input
        if inputs.messages or not inputs.skip_special_tokens:
            return self.tokenizer.decode(prompt, with_special=not inputs.skip_special_tokens)
        leading = self.tokenizer.with_leading(())
        own = prompt[len(leading) :] if prompt[: len(leading)] == leading else prompt
        return self.tokenizer.decode(own, with_special=True)

    def _sampling(self, inputs: Inputs, prompt: Prompt) -> Sampling:
        processors = ProcessorSettings(
            repetition_penalty=inputs.repetition_penalty,
            presence_penalty=inputs.presence_penalty,
            frequency_penalty=inputs.frequency_penalty,
            logit_bias=self._biases(inputs),
            bad_words=self._bad_words(inputs.bad_words),
            grammar=prompt.grammar,
            thought=prompt.budget,
            allowed_tokens=self._in_vocabulary("allowed_token_ids", inputs.allowed_token_ids or ()),
        )
        sampling = Sampling.from_request(inputs.temperature, inputs.top_k, inputs.top_p, inputs.seed, inputs.min_p)
        logprobs = inputs.top_logprobs if inputs.return_log_probs or inputs.top_logprobs else None
        of_prompt = inputs.top_logprobs if inputs.return_prompt_log_probs else None
        return replace(
            sampling, processors=processors, logprobs=logprobs, prompt_logprobs=of_prompt, cache_salt=inputs.cache_salt
        )

    def _biases(self, inputs: Inputs) -> tuple[tuple[int, float], ...]:
        biases = defaultdict(float, {int(token): bias for token, bias in inputs.logit_bias.items()})
        self._in_vocabulary("logit_bias", biases)
        words = self.tokenizer.encode_words(inputs.embedding_bias_words)
        for word, weight in zip(words, inputs.embedding_bias_weights, strict=False):
            for token in self._in_vocabulary("embedding_bias_words", word):
                biases[token] += weight
        if len(biases) > MAX_BIASED_TOKENS:
            raise RequestError(
                f"embedding_bias_words: {len(biases)} tokens get a bias; allowed are {MAX_BIASED_TOKENS}"
            )
        return tuple((token, max(-MAX_BIAS, min(bias, MAX_BIAS))) for token, bias in biases.items())

    def _bad_words(self, words: list[str]) -> tuple[Tokens, ...]:
        """Within a sentence a word has other tokens than at the start of a line, so both forms are banned."""
        bare = [word.removeprefix(" ") for word in words]
        forms = {*words, *bare, *(f" {word}" for word in bare if word)}
        banned = set(self.tokenizer.encode_words(list(forms))) - {()}
        if (longest := max(map(len, banned), default=0)) > MAX_BAD_WORD_TOKENS:
            raise RequestError(f"bad_words: a word has {longest} tokens; allowed are {MAX_BAD_WORD_TOKENS}")
        return tuple(sorted(banned))

    def _in_vocabulary(self, name: str, tokens: Iterable[int]) -> Tokens:
        tokens = tuple(tokens)
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{name}: the target has the token ids 0 to {self.vocab_size - 1}, and not {token}")
        return tokens


def _max_tokens(inputs: Inputs, layout: Layout) -> int | None:
    """A thought alone often takes more than the default, and would leave no answer."""
    thinks = inputs.allow_reasoning and layout.thought and layout.start in (Start.BEFORE_THOUGHT, Start.IN_THOUGHT)
    return MAX_INT if thinks and inputs.max_tokens is None else inputs.max_tokens
