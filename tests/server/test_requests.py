"""Requests through the real server, by our client and by stock ones."""

import asyncio
import json
import os
import queue
import re
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
from scipy.special import log_softmax
from tritonclient.utils import np_to_triton_dtype

from tests.support.commands import as_flags
from tests.support.models import CONTEXT, END_TOKEN, VOCAB_SIZE, oracle_generate, oracle_greedy, oracle_logits
from tests.support.pipeline import Pipeline, decoder
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.settings import Sampling
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import AsyncClient, Completion, InvalidRequestError, TooLongError

PROMPT = "Once upon a time 🦜"
CHAT = [{"role": "user", "content": PROMPT}]
LENGTH = 40
FIXED = {"max_tokens": LENGTH, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Checkpoint("tiny", tiny()))


@pytest.fixture(scope="module")
def expected(tiny, tokenizer):
    return oracle_greedy(tiny(), tokenizer.encode(PROMPT), LENGTH)


def post(server, body, model="ensemble", route="generate"):
    url = f"{server.url('http')}/v2/models/{model}/{route}"
    return httpx.post(url, content=json.dumps(body), timeout=60, trust_env=False)


def stock_grpc(server, tensors):
    """The responses, or errors, that tritonclient gets up to the final one."""
    inputs, results = [], queue.Queue()
    for name, (datatype, array) in tensors.items():
        inputs.append(triton_grpc.InferInput(name, array.shape, datatype).set_data_from_numpy(array))
    with triton_grpc.InferenceServerClient(server.url().removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: results.put(error or result), stream_timeout=60)
        client.async_stream_infer("ensemble", inputs, enable_empty_final_response=True)
        client.stop_stream()
    return list(results.queue)


@pytest.mark.parametrize("mode", ["ar", "sd", "ssd", None])
def test_every_mode_gives_the_targets_own_tokens(client, tokenizer, expected, mode):
    answer = client.generate(PROMPT, mode=mode, **FIXED)
    assert (answer.token_ids, answer.text) == (expected, tokenizer.decode(expected))
    assert (answer.finish_reason, answer.prompt_tokens) == ("length", len(tokenizer.encode(PROMPT)))
    assert answer.stats.rounds + answer.stats.accepted == LENGTH
    assert (answer.stats.accepted > 0) == (mode != "ar")
    assert (answer.stats.cache_hits > 0) == (mode in ("ssd", None))


def test_auto_gives_them_too_and_says_what_it_chose(client, expected):
    answer = client.generate(PROMPT, mode="auto", **FIXED)
    assert answer.token_ids == expected
    speeds = r"ar [\d.]+, sd [\d.]+, ssd [\d.]+|not measured"
    assert re.fullmatch(rf"(ar|sd|ssd)\b.* expected tokens/s: ({speeds})\)", answer.stats.choice)


def test_a_request_sets_its_own_controls(client, expected):
    def ask(**controls):
        answer = client.generate(PROMPT, speculation=controls, return_timeline=True, **FIXED)
        assert answer.token_ids == expected
        return [event.details for event in answer.stats.timeline if event.name == "verify"]

    assert all(each["nodes"] == each["drafted"] for each in ask(branches=1, fallback="AR"))
    assert any(each["nodes"] > each["drafted"] for each in ask(proposal="Tree", spread="uniform", fallback="redraft"))
    assert not any(each["nodes"] for each in ask(confidence=1))


def test_a_stream_comes_round_by_round_and_joins_to_the_whole(client):
    pieces, whole = list(client.stream(PROMPT, **FIXED)), client.generate(PROMPT, **FIXED)
    assert len(pieces) == pieces[-1].stats.rounds
    assert all(piece.finish_reason is None and piece.stats is None for piece in pieces[:-1])
    assert (Completion.join(pieces).text, Completion.join(pieces).token_ids) == (whole.text, whole.token_ids)


def test_the_async_client_gets_the_same(url, expected):
    async def main():
        async with AsyncClient(url, timeout=60) as client:
            with pytest.raises(InvalidRequestError, match="max_tokens"):
                await client.generate(PROMPT, max_tokens=-1)
            assert (await client.parameters("orchestrator"))["lookahead"] == "4"
            pieces = [piece async for piece in client.stream(PROMPT, **FIXED)]
            return Completion.join(pieces), *await asyncio.gather(*(client.generate(PROMPT, **FIXED) for _ in range(3)))

    assert [answer.token_ids for answer in asyncio.run(main())] == [expected] * 4


def test_a_seed_gives_one_text_in_every_mode(client, tiny, tokenizer):
    options = {"temperature": 0.75, "top_k": 50, "top_p": 0.875, "seed": 2**64 - 1}
    plain = Pipeline(decoder(tiny())).generate(
        tokenizer.encode(PROMPT), LENGTH, sampling=Sampling(**options), mode="ar"
    )
    for mode in ("ar", "sd", "ssd", "auto"):
        assert client.generate(PROMPT, mode=mode, **options, **FIXED).token_ids == plain.tokens


def test_messages_go_through_the_chat_template(client, tiny, tokenizer):
    assert client.generate(CHAT, **FIXED).token_ids == oracle_greedy(tiny(), tokenizer.encode_chat(CHAT), LENGTH)


def test_the_end_token_is_in_the_ids_and_not_in_the_text(client, tokenizer):
    answers = (client.generate("a", temperature=5, seed=seed) for seed in range(20))
    answer = next(answer for answer in answers if answer.finish_reason == "stop")
    assert answer.token_ids.index(END_TOKEN) == len(answer.token_ids) - 1
    assert answer.text == tokenizer.decode(answer.token_ids[:-1])


def test_control_characters_survive_both_protocols(client, tokenizer):
    prompt, (nul,) = 'a\x00b\r\n\u2028"\\', tokenizer.encode("\x00")
    answer = client.generate(prompt, max_tokens=2, logit_bias={nul: 100}, exclude_input_in_output=False)
    assert answer.text == f"{prompt}\x00\x00"


def test_the_lookahead_can_be_set_for_a_request(client):
    stats = client.generate(PROMPT, num_draft_tokens=1, **FIXED).stats
    assert 0 < stats.drafted < stats.rounds


def test_many_clients_at_once_each_get_their_own_answer(client, tiny, tokenizer):
    prompts = [f"Request number {number}" for number in range(20)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = pool.map(lambda prompt: Completion.join(client.stream(prompt, **FIXED)).token_ids, prompts)
        assert list(streams) == [oracle_greedy(tiny(), tokenizer.encode(prompt), LENGTH) for prompt in prompts]


def test_leaving_a_stream_harms_no_later_request(client, expected):
    for _ in range(3):
        stream = client.stream(PROMPT, **FIXED)
        next(stream)
        stream.close()
    assert client.generate(PROMPT, **FIXED).token_ids == expected


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt has 0 tokens"),
        ("a" * CONTEXT, {}, f"allowed are 1 to {CONTEXT - 1}"),
        ("a" * (2**21 + 1), {}, "text_input: .* over the limit"),
        ("a\ud800", {}, "text_input: not valid Unicode"),
        ("a", {"max_tokens": -1}, "max_tokens: expected an integer from 0 to"),
        ("a", {"max_tokens": 2**31}, "max_tokens: expected an integer"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"mode": "fast"}, "mode: .*'ar', 'sd' or 'ssd'"),
        ("a", {"num_draft_tokens": 33}, "num_draft_tokens: .* 32"),
        ("a", {"speculation": {"branches": 0}}, "speculation.branches: .* branches \\(1 to"),
        ("a", {"speculation": {"fallback": "wait"}}, "speculation.fallback: .*redraft, short"),
        ("a", {"speculation": {"branch": 4}}, "speculation.branch: unknown"),
        ("a", {"min_tokens": 9, "max_tokens": 8}, "min_tokens: expected at most max_tokens"),
        ("a", {"stop_token_ids": [1, VOCAB_SIZE]}, f"stop_token_ids: .* 0 to {VOCAB_SIZE - 1}"),
        ("a", {"guided_choice": []}, "guided_choice: expected at least one"),
        ("a", {"stop_words": ["a"] * 1000}, "stop_words: expected up to 64"),
        ("a", {"logit_bias": {1: float("inf")}}, "logit_bias.1: .* -100 to 100"),
        ([], {}, "messages"),
        ([{"role": "user"}], {}, "messages.0.content"),
        ([{"role": "user", "content": "\ud800"}], {}, "messages"),
        ([{"role": "<|end|>", "content": "a"}], {}, "messages.0.role"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_a_client_error_that_names_the_field(client, prompt, options, message):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        client.generate(prompt, **options)
    assert refusal.value.field == next(iter(options), "text_input" if isinstance(prompt, str) else "messages")
    assert isinstance(refusal.value, TooLongError) == (len(prompt) >= CONTEXT)


def test_large_requests_are_answered_beside_small_ones(client, expected):
    def ask(number):
        return client.generate(PROMPT, stop_words=["never" * 200] * 64 * (number % 2), **FIXED).token_ids

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == [expected] * 6


def test_plain_http_gets_one_json_object(server, expected):
    reply = post(server, {"text_input": PROMPT, **FIXED}).json()
    assert (reply["output_ids"], reply["num_output_tokens"]) == (list(expected), LENGTH)
    assert json.loads(reply["stats"]).keys() >= {
        *("rounds", "drafted", "accepted", "cache_hits", "cache_misses"),
        *("bubble_ratio", "prefill_seconds", "decode_seconds"),
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"text_input": "a", "max_token": 5}, "did you mean max_tokens?"),
        ({"text_input": "a", "beam_width": 4}, "beam_width: expected 1, not 4"),
        ({"text_input": "a", "lora_task_id": 1}, "lora_task_id: no such input"),
        ({"text_input": "a", "guided_choice": []}, "guided_choice: expected 1 to"),
        ({"max_tokens": 5}, "exactly one of text_input, messages and input_ids"),
        ({"text_input": "a", "messages": json.dumps(CHAT)}, "exactly one of text_input, messages and input_ids"),
        ({"messages": "[{"}, "messages: invalid JSON"),
        ({"messages": "[" * 100_000}, "messages: invalid JSON: it is nested too deeply"),
        ({"text_input": "a", "temperature": float("nan")}, "temperature: expected a finite number"),
        ({"text_input": "a", "top_p": 1e39}, "top_p: expected a finite number, not 1e+39"),
        ({"text_input": "a\udc00"}, "text_input: not valid Unicode at character 1"),
        ({"text_input": "a", "\udc00": 1}, "udc00: no such input"),
    ],
)
def test_plain_http_mistakes_get_a_400(server, body, message):
    reply = post(server, body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]


def test_tritonclient_gets_the_final_flag_on_the_last_data(server, expected):
    results = stock_grpc(
        server,
        {
            "text_input": ("BYTES", np.array([[PROMPT.encode()]], object)),
            "max_tokens": ("INT32", np.array([[LENGTH]], np.int32)),
            "stream": ("BOOL", np.array([[True]])),
            "ignore_eos": ("BOOL", np.array([[True]])),
        },
    )
    assert tuple(np.hstack([result.as_numpy("output_ids") for result in results])[0]) == expected
    finals = [result.get_response().parameters["triton_final_response"].bool_param for result in results]
    assert finals == [False] * (len(results) - 1) + [True]
    assert results[0].as_numpy("text_output").shape == (1, 1)


def test_stock_clients_idle_values_mean_none(server, expected):
    idle = {"max_tokens": LENGTH, "stop_words": [""], "bad_words": [""], "stop_token_ids": [], "ignore_eos": True}
    assert post(server, {"id": "1", "text_input": PROMPT, "parameters": idle}).json()["output_ids"] == list(expected)


def test_a_stock_client_gets_the_stock_ensembles_outputs(server, tokenizer, expected):
    """Every stock input, in its stock type. tests/ecosystem runs the clients themselves."""
    yes, no, one = np.True_, np.False_, np.int32(1)
    values = {
        "text_input": np.bytes_(PROMPT.encode()),
        "max_tokens": np.int32(LENGTH),
        "min_length": one,
        "end_id": -one,
        "pad_id": one,
        "beam_width": one,
        "num_return_sequences": one,
        "length_penalty": np.float32(1),
        "temperature": np.float32(1),
        "top_k": one,
        "top_p": np.float32(0),
        "random_seed": np.uint64(0),
        "stream": yes,
        "return_log_probs": yes,
        "exclude_input_in_output": no,
        "return_num_input_tokens": yes,
        "return_num_output_tokens": yes,
        "return_context_logits": no,
        "return_generation_logits": no,
        "return_perf_metrics": no,
        "sampling_parameters": np.bytes_(b"{}"),
    }
    tensors = {name: (np_to_triton_dtype(value.dtype), np.array([[value]])) for name, value in values.items()}
    results = stock_grpc(server, tensors)
    assert "".join(result.as_numpy("text_output")[0].decode() for result in results) == tokenizer.decode(expected)
    assert {result.as_numpy("batch_index")[0][0] for result in results} == {0}
    sums = np.cumsum([result.as_numpy("output_log_probs").sum() for result in results])
    assert len(sums) > 1
    assert [result.as_numpy("cum_log_probs")[0][0] for result in results] == pytest.approx(sums, abs=1e-3)


def test_stock_inputs_come_over_http_too(server, tokenizer, expected):
    idle = {"text_input": PROMPT, "max_tokens": 2000, "bad_words": "", "stop_words": "", "pad_id": 2}
    short = post(server, idle | {"parameters": {"max_completion_tokens": 3}}).json()
    assert (short["output_ids"], short["text_output"]) == (list(expected[:3]), tokenizer.decode(expected[:3]))
    ended = post(server, idle | {"end_id": expected[5]}).json()
    assert (ended["num_output_tokens"], ended["finish_reason"]) == (expected.index(expected[5]) + 1, "stop")


def test_the_client_installs_alone_and_talks_to_a_server(server, expected, tmp_path):
    venv.create(tmp_path / "venv")
    python, source = tmp_path / "venv/bin/python", Path(__file__).parents[2] / "client"
    isolated = {"cwd": tmp_path, "check": True, "timeout": 280, "text": True, "stdout": subprocess.PIPE}
    isolated["env"] = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source], **isolated)
    program = f"""
from importlib.util import find_spec
from triton_ssd_client import Client
assert not any(map(find_spec, ["torch", "transformers", "triton_ssd"]))
for url in {[server.url("grpc"), server.url("http")]}:
    with Client(url, timeout=60) as client:
        print(client.generate({PROMPT!a}, **{FIXED}).token_ids)
"""
    assert subprocess.run([python, "-c", program], **isolated).stdout.splitlines() == [str(expected)] * 2


def test_log_probs_have_the_stock_ensembles_shape(server, tiny, tokenizer, expected):
    (result,) = stock_grpc(
        server,
        {
            "text_input": ("BYTES", np.array([[PROMPT.encode()]], object)),
            "max_tokens": ("INT32", np.array([[3]], np.int32)),
            "return_log_probs": ("BOOL", np.array([[True]])),
        },
    )
    rows = log_softmax(oracle_logits(tiny(), tokenizer.encode(PROMPT) + expected[:2])[-3:], axis=1)
    assert result.as_numpy("output_log_probs") == pytest.approx(rows.max(axis=1).reshape(1, 1, 3), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "datatype", "array", "message"),
    [
        ("text_input", "BYTES", np.array([[b"a\xff"]], object), "text_input: not valid UTF-8 at byte 1"),
        ("min_p", "FP32", np.array([[np.nan]], np.float32), "min_p: expected a number from 0 to 1, not nan"),
        ("max_tokens", "FP32", np.array([[1]], np.float32), "max_tokens: expected the datatype INT32, not 'FP32'"),
        ("max_tokens", "INT32", np.array([[1, 2]], np.int32), r"max_tokens: expected the shape \[1, 1\], not \[1, 2\]"),
        ("max_token", "INT32", np.array([[1]], np.int32), "max_token: no such input; did you mean max_tokens"),
    ],
)
def test_plain_grpc_mistakes_are_named(server, name, datatype, array, message):
    error, *_ = stock_grpc(server, {"text_input": ("BYTES", np.array([[b"a"]], object)), name: (datatype, array)})
    assert re.search(message, str(error))


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("target", {"call": [0] * 40}, "only the orchestrator"),
        ("draft", {"call": [0]}, "only the orchestrator"),
        ("orchestrator", {"request": "{}"}, "prompt"),
        ("orchestrator", {"request": '{"prompt": [1], "max_tokens": 2, "lookahead": 1000}'}, "lookahead"),
        ("orchestrator", {"request": '{"prompt": [1], "max_tokens": 2, "sampling": {"seed": -1}}'}, "out of range"),
        ("orchestrator", {"request": '{"prompt": [999], "max_tokens": 2}'}, "outside the target"),
    ],
)
def test_a_direct_call_to_an_inner_model_is_refused(server, model, body, message):
    assert message in post(server, body, model).json()["error"]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_generate_uses_the_running_server(server, command, tiny, tokenizer, protocol):
    port = as_flags({f"{protocol}-port": getattr(server.settings, f"{protocol}_port")})
    done = command("generate", PROMPT, "--max-tokens=8", f"--target={tiny()}", *port).finish()
    assert done.stdout == tokenizer.decode(oracle_greedy(tiny(), tokenizer.encode_chat(CHAT), 8)) + "\n"
    assert f"Using the server at {server.url(protocol)}" in done.stderr
    assert all(name in done.stderr for name in ("tokens/s", "acceptance rate", "cache hit rate", "bubble ratio"))


def test_generate_reads_a_raw_prompt_as_windows_saves_it_and_passes_its_flags_on(server, command, tiny, tokenizer):
    flags = ("--raw", "--echo", "--max-tokens=8", "--repetition-penalty=2", "--logit-bias=64=4", "--logprobs=1")
    done = command("generate", "-", *flags, "--stop=never", "--url", server.url()).finish("\ufeffone\r\ntwo")
    tokens = oracle_generate(
        tiny(), tokenizer.encode("one\ntwo"), 8, repetition_penalty=2.0, sequence_bias={(64,): 4.0}
    )
    assert done.stdout == f"one\ntwo{tokenizer.decode(tokens)}\n"
    assert tuple(int(line.split()[0]) for line in done.stderr.splitlines()[-9:-1]) == tokens


def test_generate_does_not_pass_another_model_off_as_the_named_one(server, command, tiny):
    done = command("generate", "a", "--url", server.url(), "--target", tiny(seed=1)).finish()
    assert "has another --target" in done.error[0]


def test_chat_remembers_until_it_is_cleared(server, command, tiny, tokenizer):
    def reply(*contents):
        chat = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]
        return tokenizer.decode(oracle_greedy(tiny(), tokenizer.encode_chat(chat), 6))

    typed = f"\ufeffone\r\n\ntwo\n{'x' * CONTEXT}\n/clear\ntwo\n/exit\nthree\n"
    done = command("chat", "--max-tokens=6", "--url", server.url()).finish(typed)
    assert done.stdout == f"{reply('one')}\n{reply('one', reply('one'), 'two')}\n{reply('two')}\n"
    assert "error: " in done.stderr  # The long line did not end the chat.
