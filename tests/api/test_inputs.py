"""From the values of the input tensors to a request, with no server."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import CONTEXT, VOCAB_SIZE
from triton_ssd.api.declaration import REAL, real, tensors_of
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.api.stock import own_inputs
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError, TooLongError
from triton_ssd.ranges import Range
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import InvalidRequestError

USER = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def maker(tiny):
    return RequestMaker(Prompter(Tokenizer(Checkpoint("tiny", tiny())), CONTEXT), VOCAB_SIZE)


def request(maker, **values):
    with own_inputs(values if "messages" in values else {"text_input": b"a"} | values) as inputs:
        return maker(inputs)


def as_json(value):
    return json.dumps(value).encode()


def test_one_declaration_gives_a_field_its_tensor_its_checks_and_its_refusal():
    class Extended(Inputs):
        top_a: float = real(0.0, Range(0, 1), "An example.", openai=True)

    assert tensors_of(Extended) == tensors_of(Inputs) | {"top_a": REAL}
    assert Extended.parse({"text_input": b"a", "top_a": 0.5}).top_a == 0.5
    with pytest.raises(RequestError, match=r"^top_a: expected a number from 0 to 1, not 2$"):
        Extended.parse({"text_input": b"a", "top_a": 2.0})


def test_idle_values_change_nothing(maker):
    lists = {name: [b""] for name in ("stop_words", "bad_words", "embedding_bias_words")}
    idle = {"logit_bias": b"", "stop_token_ids": [], "top_k": -1, "top_p": 1.0, "min_p": 0.0, "return_log_probs": False}
    assert request(maker, **lists, **idle) == request(maker)
    assert request(maker, messages=b"", text_input=b"a") == request(maker)


def test_a_prediction_is_tokenized_as_an_answer_is_and_cut_to_the_context(maker):
    assert maker.tokenizer.decode(request(maker, prediction="é\r\n".encode()).prediction, with_special=True) == "é\r\n"
    assert len(request(maker, prediction=b"a" * 2 * CONTEXT).prediction) == CONTEXT
    assert request(maker, prediction=b"") == request(maker)


SAMPLED = {"temperature": 0.5, "seed": 1}
ANY_JSON = {"guided_decoding_guide_type": b"json"}


@pytest.mark.parametrize(
    ("stock", "own"),
    [
        ({"temperature": 0.5, "random_seed": 0}, {"temperature": 0.5, "seed": 0}),
        (SAMPLED | {"random_seed": 1}, SAMPLED),
        ({"min_length": 3}, {"min_tokens": 3}),
        ({"end_id": 7}, {"ignore_eos": True, "stop_token_ids": [7]}),
        ({"end_id": 0}, {"ignore_eos": True, "stop_token_ids": [0]}),
        ({"end_id": -1}, {"ignore_eos": True}),
        ({"max_tokens": 2000, "max_completion_tokens": 8}, {"max_tokens": 8}),
        ({"sampling_parameters": b'{"max_tokens": "8", "min_tokens": "1"}'}, {"max_tokens": 8, "min_tokens": 1}),
        ({"sampling_parameters": as_json(SAMPLED | {"ignore_eos": True})}, SAMPLED | {"ignore_eos": True}),
        ({"sampling_parameters": b""}, {}),
        ({"beam_width": 1, "num_return_sequences": 1, "length_penalty": 1.0, "pad_id": 2}, {}),
        ({"length_penalty": 0.0, "return_num_input_tokens": True, "return_num_output_tokens": False}, {}),
        ({"return_context_logits": False, "return_generation_logits": False, "return_perf_metrics": False}, {}),
        ({"beam_width": 1, "exclude_input_in_output": False}, {"exclude_input_in_output": False}),
        ({"beam_width": 1, "exclude_input_in_output": False, "stream": True}, {"stream": True}),
    ],
    ids=lambda value: ",".join(value)[:40],
)
def test_stock_inputs_give_the_request_that_ours_would(maker, stock, own):
    assert request(maker, **stock) == request(maker, **own)


def test_an_end_id_may_come_with_a_schema():
    with own_inputs({"text_input": b"a", "end_id": 2} | ANY_JSON) as inputs:
        assert (inputs.ignore_eos, inputs.stop_token_ids) == (False, [2])


@pytest.mark.parametrize("word", [b"ab", b" ab"])
def test_a_bad_word_is_banned_with_and_without_a_space(maker, word):
    banned = request(maker, bad_words=[word]).sampling.processors.bad_words
    assert set(map(maker.tokenizer.decode, banned)) == {"ab", " ab"}


def test_the_echo_of_a_chat_is_the_prompt_that_it_became(maker):
    assert request(maker, messages=as_json([USER]), exclude_input_in_output=False).echo == "user\naassistant\n"


def test_the_echo_of_ids_is_the_text_that_they_are_the_tokens_of(maker):
    text = "a<|end|>聪明<|start|>"
    with own_inputs({"input_ids": [*maker.tokenizer.encode(text)], "exclude_input_in_output": False}) as inputs:
        assert maker(inputs).echo == text


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": b"right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 56}, slice(56 - CONTEXT, None)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 2**31 - 1}, slice(1 - CONTEXT, None)),
    ],
)
def test_a_prompt_far_over_the_context_may_be_cut(maker, values, kept):
    text = "".join(map(str, range(3000)))
    made = request(maker, text_input=text.encode(), exclude_input_in_output=False, **values)
    assert (made.prompt, made.echo) == (maker.tokenizer.encode(text)[kept], text[kept])


@pytest.mark.parametrize(
    ("length", "values", "refusal"),
    [
        (12500, {}, "262500 logprobs; allowed are 262144 without split_prompt_log_probs"),
        (50000, {"stream": True, "split_prompt_log_probs": True}, "1050000 logprobs; allowed are 1048576"),
    ],
)
def test_a_prompt_with_too_many_logprobs_is_refused(maker, length, values, refusal):
    roomy = replace(maker, prompter=replace(maker.prompter, max_context=2**16))
    scored = {"text_input": b"a" * length, "return_prompt_log_probs": True, **values}
    assert request(roomy, **scored, top_logprobs=19).scores_prompt
    with pytest.raises(RequestError, match=f"^return_prompt_log_probs: .* {refusal}$"):
        request(roomy, **scored, top_logprobs=20)


def test_a_short_request_that_its_template_blows_up_is_refused_before_it_is_tokenized(tiny):
    tokenizer = Tokenizer(Checkpoint("tiny", tiny()), "{{ nested | tojson(indent=4) }}{{ messages[0].content }}")
    nested = b'{"nested": %b%b0%b}' % (b"[" * 100, b"0," * 11000, b"]" * 100)
    values = {"messages": as_json([USER]), "chat_template_kwargs": nested, "max_tokens": 0}
    with pytest.raises(TooLongError, match=r"^messages: the chat template makes \d+ characters; allowed are 4194304"):
        request(RequestMaker(Prompter(tokenizer, CONTEXT), VOCAB_SIZE), **values)


def test_biases_that_add_up_stay_in_range(maker):
    (token,) = maker.tokenizer.encode("a")
    words = {"embedding_bias_words": [b"aa"], "embedding_bias_weights": [-60.0]}
    assert request(maker, **words).sampling.processors.logit_bias == ((token, -100),)


def test_a_request_at_every_limit_is_taken(maker):
    request(
        replace(maker, vocab_size=4096),
        text_input=b"a" * (CONTEXT - 1),
        stop_words=["🦜".encode() * 1024] * 64,
        stop_token_ids=[4095] * 1024,
        bad_words=[str(number).encode() for number in range(1023)] + [b"a" * 127],
        logit_bias=as_json(dict.fromkeys(range(4096), 100)),
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"text_input": b""}, "text_input: the prompt has 0 tokens; allowed are 1 to 255"),
        ({"text_input": b"a" * CONTEXT}, "text_input: the prompt has 256 tokens; allowed are 1 to 255"),
        ({"text_input": b"a" * 2**21}, "text_input: the prompt has over 255 tokens"),
        ({"text_input": b"a\xed\xa0\x80"}, "text_input: not valid UTF-8 at byte 1"),
        ({"messages": as_json([USER] * 50)}, "messages: the prompt has"),
        ({"messages": as_json([USER] * 4097)}, "messages: expected a JSON list of 1 to 4096 .* not 4097 items"),
        ({"messages": as_json(USER)}, "messages: expected a JSON list"),
        ({"messages": as_json([USER, USER | {"content": "\ud800"}])}, "messages.1.content: .*valid Unicode"),
        ({"messages": as_json([USER | {"content": None}])}, "messages.0.content: missing"),
        ({"messages": as_json([USER | {"\udc00": 1}])}, "messages.0"),
        ({"messages": as_json([USER | {"mood": "b"}])}, "messages.0.mood: unknown"),
        ({"messages": b"[" * 10**6}, "messages: invalid JSON: it is nested too deeply"),
        ({"messages": b'[{"role": "user", "content": "a", "role": "system"}]'}, "messages: .*'role' occurs twice"),
        ({"max_tokens": 4, "min_tokens": 5}, r"min_tokens: expected at most max_tokens \(4\)"),
        ({"max_tokens": True}, "max_tokens: expected an integer from 0 to 2147483647"),
        ({"temperature": math.inf}, "temperature: expected a finite number of at least 0, not inf"),
        ({"min_p": math.nan}, "min_p: expected a number from 0 to 1, not nan"),
        ({"top_k": -2}, "top_k: expected an integer from -1"),
        ({"seed": -1}, "seed: expected an integer from 0 to 18446744073709551615"),
        ({"repetition_penalty": 0.0}, "repetition_penalty: expected a number above 0"),
        ({"presence_penalty": 2.5}, "presence_penalty: expected a number from -2 to 2, not 2.5"),
        ({"stop_words": [b"a"] * 65}, "stop_words: expected up to 64 strings"),
        ({"stop_words": [b"a" * 1025]}, r"stop_words.0: .* 1024 characters, not 'a+'\.\.\. \(1025 characters\)"),
        ({"stop_words": [b"\xff"]}, "stop_words: not valid UTF-8"),
        ({"stop_token_ids": [-1]}, "stop_token_ids: the target has the token ids 0 to 257, and not -1"),
        ({"bad_words": ["🦜".encode() * 40]}, "bad_words: a word has 161 tokens; allowed are 128"),
        ({"logit_bias": b'{"258": 1}'}, "logit_bias: the target has the token ids 0 to 257, and not 258"),
        ({"logit_bias": b'{"1": 101}'}, "logit_bias.1: .* from -100 to 100, not 101"),
        ({"logit_bias": b'{"1": NaN}'}, "logit_bias.1: .* not nan"),
        ({"logit_bias": b'{"1": true}'}, "logit_bias.1"),
        ({"logit_bias": b'{"1": 1, "01": 2}'}, "logit_bias.01"),
        ({"logit_bias": b'{"1": 1, "1": 2}'}, "logit_bias: .*'1' occurs twice"),
        ({"logit_bias": b'{"1": %s}' % (b"9" * 5000)}, "logit_bias"),
        ({"embedding_bias_words": [b"a"]}, r"embedding_bias_weights: .* \(1\), not 0"),
        ({"guided_choice": []}, "guided_choice: expected 1 to 1024 strings .* not 0 items"),
        ({"guided_choice": [b""]}, "guided_choice.0: "),
        ({"guided_regex": b""}, "guided_regex: "),
        ({"allowed_token_ids": []}, "allowed_token_ids: expected 1 to 8192 token ids, not 0 items"),
        ({"allowed_token_ids": [258]}, "allowed_token_ids: the target has the token ids 0 to 257"),
        ({"allowed_token_ids": [1]} | ANY_JSON, "allowed_token_ids: not with a schema"),
        ({"split_prompt_log_probs": True}, "split_prompt_log_probs: allowed only when stream is true"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: expected -1 or at least 1"),
        ({"top_logprobs": 21}, "top_logprobs: expected an integer from 0 to 20"),
        ({"top_logprobs": 2, "return_log_probs": False}, "top_logprobs: expected 0"),
        ({"logprobs": 2}, "logprobs: no such input; did you mean top_logprobs"),
        ({"stop": "a"}, "stop: no such input; did you mean stop_words"),
        ({"beam_width": 2}, "beam_width: expected 1, not 2"),
        ({"num_return_sequences": 2}, "num_return_sequences: expected 1, not 2"),
        ({"length_penalty": 1.5}, "length_penalty: expected 0 or 1, not 1.5"),
        ({"return_context_logits": True}, "return_context_logits: expected false"),
        ({"return_generation_logits": True}, "return_generation_logits: expected false"),
        ({"return_perf_metrics": True}, "return_perf_metrics: expected false"),
        ({"random_seed": 1, "seed": 2}, "random_seed: disagrees with seed"),
        ({"min_length": 0, "min_tokens": 2}, "min_length: disagrees with min_tokens"),
        ({"min_length": 5, "max_tokens": 4}, r"min_length: expected at most max_tokens \(4\)"),
        ({"end_id": 1, "ignore_eos": False}, "end_id: disagrees with ignore_eos"),
        ({"end_id": 258}, "end_id: the target has the token ids 0 to 257, and not 258"),
        ({"end_id": -1} | ANY_JSON, "end_id: not with a schema"),
        ({"sampling_parameters": b'{"n": 2}'}, "sampling_parameters.n: expected a JSON object with any of max_tokens"),
        ({"sampling_parameters": b'{"top_p": "2"}'}, "sampling_parameters.top_p: expected a number from 0 to 1"),
        ({"sampling_parameters": b'{"seed": 1}', "random_seed": 2}, "sampling_parameters.seed: .* with random_seed"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_refusal_names_the_input_and_what_it_may_hold(maker, values, message):
    with pytest.raises(RequestError, match=f"^{message}") as refusal:
        request(maker, **values)
    assert len(str(refusal.value).encode()) < 400


def test_a_prompt_must_stay_within_the_targets_rows(maker):
    with pytest.raises(RequestError, match="text_input: the target has the token ids 0 to 255, and not 256"):
        request(replace(maker, vocab_size=256), text_input=b"<|end|>")


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "\ud800", "<|end|>"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "1"]), inner),
    max_leaves=6,
)
_ELEMENTS = {
    "BYTES": st.binary() | st.text().map(str.encode) | _JSON.map(as_json),
    "INT32": st.integers(-(2**31), 2**31 - 1),
    "UINT64": st.integers(0, 2**64 - 1),
    "FP32": st.floats(width=32),
    "BOOL": st.booleans(),
}


@pytest.mark.parametrize("name", ALL_INPUTS)
@settings(max_examples=25)
@given(data=st.data())
def test_whatever_a_tensor_holds_is_taken_or_refused_by_name(maker, name, data):
    element = _ELEMENTS[ALL_INPUTS[name].datatype]
    value = data.draw(st.lists(element, max_size=3) if ALL_INPUTS[name].is_list else element)
    try:
        request(maker, **{name: value})
    except RequestError as error:
        assert InvalidRequestError(str(error)).field in (name, "text_input", "embedding_bias_weights")
