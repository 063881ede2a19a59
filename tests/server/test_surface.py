"""Each input through the real server, against Transformers, wherever in a proposal its event falls.

The twin's proposals are all accepted, and the stranger's hardly ever. Every request is sent four ways: over both
protocols, streamed and not. `scripts/test -m default_pair tests/server/test_surface.py` does the same with real models.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tests.support.models import oracle_generate, oracle_greedy, oracle_logits, write_model
from tests.support.pipeline import CLASSICAL
from tests.support.reciter import CAPITAL, CHANT, CODE, COUNT, PARROT, STORY, write_reciter, write_twin
from triton_ssd.config.settings import Settings
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client, Completion, InvalidRequestError

LOOKAHEAD = 4
SWEEP = range(1, 2 * LOOKAHEAD + 3)  # puts an event at every place in a proposal
TOKENS, ROWS, DRAFT_CONTEXT = 400, 448, 64  # The target has more rows than the stranger, and fewer than the twin.
SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
REAL = [pytest.mark.default_pair, pytest.mark.timeout(1800)]


@dataclass
class Pair:
    name: str
    folder: Path  # the target's
    tokenizer: PreTrainedTokenizerBase
    clients: list[Client]

    def encode(self, text):
        return tuple(self.tokenizer.encode(text))

    def text(self, prompt, tokens):
        """What those tokens add to the prompt."""
        whole = self.tokenizer.decode(
            [*self.encode(prompt), *tokens], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return whole.removeprefix(prompt)

    def until(self, prompt, tokens, stop):
        """Those up to the one that completes a stop string."""
        return next(tokens[:end] for end in range(len(tokens)) if stop in self.text(prompt, tokens[:end]))

    def greedy(self, prompt, count):
        return oracle_greedy(self.folder, self.encode(prompt), count)

    def oracle(self, prompt, count, **options):
        return oracle_generate(self.folder, self.encode(prompt), count, **options)

    def ask(self, prompt, **options):
        """The one answer that all four ways give."""
        with ThreadPoolExecutor(4) as pool:
            whole = [pool.submit(client.generate, prompt, **options) for client in self.clients]
            streams = [pool.submit(list, client.stream(prompt, **options)) for client in self.clients]
            answers = [each.result() for each in whole] + [Completion.join(each.result()) for each in streams]
        for piece in streams[0].result() + streams[1].result():
            assert [entry.id for entry in piece.logprobs] in ([], list(piece.token_ids))
        first, *others = (replace(answer, stats=None, logprobs=()) for answer in answers)
        assert others == [first] * 3
        for answer in answers:
            assert logprobs(answer) == pytest.approx(logprobs(answers[0]), abs=1e-4)
        return answers[0]


def logprobs(answer):
    return [each.logprob for entry in answer.logprobs for each in (entry, *entry.top_logprobs)]


def together(function, values):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, values))


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), ROWS)


@pytest.fixture(
    scope="module",
    params=["twin", "stranger", pytest.param("real twin", marks=REAL), pytest.param("real pair", marks=REAL)],
)
def pair(request, real, tmp_path_factory):
    if request.param.startswith("real"):
        target, draft = real(SMALL if request.param == "real twin" else LARGER).folder, real(SMALL).folder
    else:
        target, draft = request.getfixturevalue("reciter"), tmp_path_factory.mktemp("draft")
        if request.param == "twin":
            write_twin(target, draft, ROWS + 64, DRAFT_CONTEXT)
        else:
            write_model(draft, seed=1, vocab_size=TOKENS, max_position_embeddings=DRAFT_CONTEXT)
            for file in draft.glob("tokenizer*"):
                file.unlink()
    limits = {"lookahead": LOOKAHEAD, "branches": 4, "max_context": 2048, "max_sequences": 32}
    settings = Settings(target=str(target), draft=str(draft), dtype="float32", mode="ssd", **limits)
    with (
        running_server(on_private_ports(settings)) as server,
        Client(server.url("grpc")) as grpc,
        Client(server.url("http")) as http,
    ):
        yield Pair(request.param, target, AutoTokenizer.from_pretrained(target), [grpc, http])


def test_the_twin_is_always_right_and_the_stranger_is_not(pair):
    stats = pair.ask(STORY, max_tokens=16, ignore_eos=True, speculation=CLASSICAL).stats
    assert (stats.accepted == stats.drafted > 0) == pair.name.endswith("twin")
    assert stats.acceptance_rate < 0.2 or pair.name != "stranger"


def test_a_grammar_holds_also_where_the_target_has_only_a_sentencepiece_file(pair):
    assert pair.ask(CAPITAL, max_tokens=24, guided_regex=" (Quito|Cusco) 猫").text in (" Quito 猫", " Cusco 猫")


def test_a_cut_alone_samples_at_temperature_1(pair):
    """At a prompt that leaves the target in doubt."""
    prompt, client = "sea was", pair.clients[0]
    cuts = [{"top_k": 50}, {"top_p": 0.95}, {"min_p": 0.01}]

    def sample(seed):
        options = {"max_tokens": 6, "seed": seed, **cuts[seed % 3]}
        plain = client.generate(prompt, mode="ar", temperature=1, **options).token_ids
        assert client.generate(prompt, **options).token_ids == plain
        return plain

    samples = together(sample, range(12))
    assert all(len(set(samples[cut::3])) > 1 for cut in range(3))
    off = pair.ask(prompt, max_tokens=6, ignore_eos=True, top_k=-1, top_p=1, min_p=0, seed=1)
    assert off.token_ids == pair.greedy(prompt, 6)


def test_min_p_1_leaves_only_the_likeliest_token(pair):
    answer = pair.ask(STORY, max_tokens=8, ignore_eos=True, temperature=5, min_p=1)
    assert answer.token_ids == pair.greedy(STORY, 8)


def test_a_seed_gives_one_text_alone_and_in_company(pair):
    options = {"temperature": 1.5, "seed": 42, "max_tokens": 20, "ignore_eos": True}
    alone = pair.clients[0].generate(STORY, mode="ar", **options).token_ids
    answers = together(lambda mode: pair.ask(STORY, mode=mode, **options).token_ids, ["sd", "ssd"])
    assert answers == [alone] * 2
    assert alone != pair.clients[0].generate(STORY, **options | {"seed": 43}).token_ids


def subtracting(prompt_length, presence_penalty=0, frequency_penalty=0):
    """Transformers lacks these two, so this is OpenAI's formula as a processor for it."""

    def process(tokens, scores):
        counts = torch.bincount(tokens[0, prompt_length:], minlength=scores.shape[1])
        return scores - frequency_penalty * counts - presence_penalty * (counts > 0)

    return process


@pytest.mark.parametrize(
    ("prompt", "penalty"),
    [
        ("1,", {"repetition_penalty": 10.0}),
        (CHANT, {"frequency_penalty": 2}),
        (CHANT, {"presence_penalty": 2, "frequency_penalty": 1.5}),
    ],
)
def test_a_penalty_counts_the_tokens_of_its_own_proposal(pair, prompt, penalty):
    stock = "repetition_penalty" in penalty
    prompt += "" if stock or not pair.name.startswith("real") else " go" * 20  # until a real model joins in
    options = penalty if stock else {"logits_processor": [subtracting(len(pair.encode(prompt)), **penalty)]}
    expected = pair.oracle(prompt, 14, **options)
    assert pair.ask(prompt, max_tokens=14, ignore_eos=True, **penalty).token_ids == expected != pair.greedy(prompt, 14)


def test_biases_by_id_and_by_word_add_up(pair):
    likeliest, go = pair.greedy(COUNT, 2)[1], pair.encode(CHANT)[-1]
    expected = pair.oracle(COUNT, 12, sequence_bias={(likeliest,): -100.0, (go,): 9.0})
    words = {"embedding_bias_words": [" go"], "embedding_bias_weights": [5]}
    answer = pair.ask(COUNT, max_tokens=12, ignore_eos=True, logit_bias={likeliest: -100, go: 4}, **words)
    assert answer.token_ids == expected != pair.greedy(COUNT, 12)
    assert set(pair.ask(COUNT, max_tokens=3, **words | {"embedding_bias_weights": [100]}).token_ids) == {go}


def test_a_bad_word_is_banned_at_its_last_token(pair):
    plain, line = pair.greedy(STORY, 8), len(pair.encode("\n"))
    words = [pair.text(STORY, plain[max(0, end - 2) : end]).strip() for end in range(1, LOOKAHEAD + 3)]
    answers = together(lambda word: pair.ask(STORY, max_tokens=8, ignore_eos=True, bad_words=["", word]), words)
    for word, answer in zip(words, answers, strict=True):
        forms = [list(pair.encode(f"\n{space}{word}")[line:]) for space in ("", " ")]
        assert answer.token_ids == pair.oracle(STORY, 8, bad_words_ids=forms) != plain


def test_logprobs_are_the_targets_own_whatever_the_sampling(pair):
    for options in ({}, {"temperature": 2, "top_k": 5, "seed": 1, "repetition_penalty": 1.5}):
        answer = pair.ask(CAPITAL, max_tokens=12, ignore_eos=True, top_logprobs=3, **options)
        rows = log_softmax(oracle_logits(pair.folder, pair.encode(CAPITAL) + answer.token_ids)[-13:-1], axis=1)
        assert [entry.id for entry in answer.logprobs] == list(answer.token_ids)
        for entry, row in zip(answer.logprobs, rows, strict=True):
            reported = [entry, *entry.top_logprobs]
            assert [each.logprob for each in reported] == pytest.approx([row[each.id] for each in reported], abs=1e-4)
            assert [each.logprob for each in entry.top_logprobs] == pytest.approx(-np.sort(-row)[:3], abs=1e-4)


def test_the_bytes_in_logprobs_join_to_the_text(pair):
    answer = pair.ask(PARROT, max_tokens=12, return_log_probs=True)
    assert answer.text.startswith(b"".join(entry.bytes for entry in answer.logprobs).decode(errors="ignore"))
    assert any("\u4e00" <= character <= "\u9fff" for character in answer.text)
    assert any(entry.token == "\N{REPLACEMENT CHARACTER}" for entry in answer.logprobs)
    assert not any(entry.top_logprobs for entry in answer.logprobs)


def test_a_stop_token_ends_the_answer_at_its_first_occurrence(pair):
    plain = pair.greedy(STORY, max(SWEEP))
    answers = together(lambda token: pair.ask(STORY, stop_token_ids=[token], ignore_eos=True), plain)
    for token, answer in zip(plain, answers, strict=True):
        assert (answer.token_ids, answer.finish_reason) == (plain[: plain.index(token) + 1], "stop")
        assert answer.text == pair.text(STORY, answer.token_ids[:-1])


def test_max_tokens_is_met_exactly(pair):
    plain = pair.greedy(STORY, max(SWEEP))
    answers = together(lambda count: pair.ask(STORY, max_tokens=count, ignore_eos=True), SWEEP)
    assert [(answer.token_ids, answer.finish_reason) for answer in answers] == [(plain[:n], "length") for n in SWEEP]


def test_the_targets_end_token_waits_for_min_tokens(pair):
    end = pair.tokenizer.eos_token_id
    answers = together(lambda least: pair.ask(CAPITAL, min_tokens=least, logit_bias={end: 100}), range(LOOKAHEAD + 3))
    for least, answer in enumerate(answers):
        expected = pair.oracle(CAPITAL, 12, min_new_tokens=least, eos_token_id=end, sequence_bias={(end,): 100.0})
        assert (answer.token_ids, len(answer.token_ids), answer.finish_reason) == (expected, least + 1, "stop")


def test_a_stop_string_cuts_text_ids_and_logprobs_alike(pair):
    plain = pair.greedy(COUNT, 20)
    text = pair.text(COUNT, plain)
    options = {"stop_words": ["never", "8, 9"], "top_logprobs": 2}
    for answer in together(lambda lookahead: pair.ask(COUNT, num_draft_tokens=lookahead, **options), range(1, 9)):
        assert (answer.text, answer.finish_reason) == (text[: text.index("8, 9")], "stop")
        assert answer.token_ids == tuple(entry.id for entry in answer.logprobs) == pair.until(COUNT, plain, "8, 9")


def test_a_stop_string_may_start_and_end_inside_tokens(pair):
    plain = pair.greedy(STORY, 8)
    text = pair.text(STORY, plain)
    stop = text[3 : len(pair.text(STORY, plain[:4])) - 2]
    answer = pair.ask(STORY, stop_words=stop)
    assert (answer.text, answer.token_ids) == (text[:3], pair.until(STORY, plain, stop))
    # Text that is held back for a match comes after all, when the match fails and when the answer ends first.
    assert pair.ask(STORY, max_tokens=8, stop_words=[f"{stop}~", f"{text[-5:]}~"]).text == text


@pytest.mark.parametrize("prompt", [STORY, CODE])
def test_spaces_survive_streaming(pair, prompt):
    answer = pair.ask(prompt, max_tokens=22, ignore_eos=True, exclude_input_in_output=False)
    assert answer.token_ids == pair.greedy(prompt, 22)
    assert answer.text == prompt + pair.text(prompt, answer.token_ids)


def test_a_character_that_spans_tokens_is_never_split(pair):
    for answer in together(lambda count: pair.ask(PARROT, max_tokens=count, return_log_probs=True), range(1, 13)):
        written = b"".join(entry.bytes for entry in answer.logprobs)
        whole = written.decode(errors="ignore")
        assert answer.text.rstrip("\N{REPLACEMENT CHARACTER}") == whole
        assert (answer.text == whole) == (whole.encode() == written)


def test_a_row_that_only_pads_the_target_may_be_picked(pair):
    if pair.name.startswith("real"):
        pytest.skip("SmolLM2 has no padding")
    options = {"max_tokens": 12, "ignore_eos": True, "logit_bias": {ROWS - 1: 100}}
    assert pair.ask(STORY, **options).token_ids == (ROWS - 1,) * 12
    hot = {"max_tokens": 24, "ignore_eos": True, "temperature": 100, "seed": 3}
    tokens = pair.ask(STORY, **hot).token_ids
    assert tokens == pair.clients[0].generate(STORY, mode="ar", **hot).token_ids
    assert TOKENS <= max(tokens) < ROWS
    with pytest.raises(InvalidRequestError, match=f"logit_bias: .* 0 to {ROWS - 1}"):
        pair.ask(STORY, logit_bias={ROWS: 1})


def test_a_sequence_may_outgrow_the_drafts_context(pair):
    prompts = [" ".join(["go"] * length) for length in (DRAFT_CONTEXT - 4, 100)]
    answers = together(lambda prompt: pair.ask(prompt, max_tokens=20, ignore_eos=True), prompts)
    assert [answer.token_ids for answer in answers] == [pair.greedy(prompt, 20) for prompt in prompts]


def test_an_empty_prompt_is_refused_and_harms_no_other(pair):
    running = pair.clients[0].stream(STORY, max_tokens=22, ignore_eos=True)
    first = next(running)
    for client in pair.clients:
        with pytest.raises(InvalidRequestError, match="text_input: the prompt has 0 tokens"):
            client.generate("")
    assert Completion.join([first, *running]).token_ids == pair.greedy(STORY, 22)
    answer = pair.ask("go", max_tokens=4, ignore_eos=True)
    assert (answer.prompt_tokens, answer.token_ids) == (1, pair.greedy("go", 4))


def test_a_second_turn_reuses_the_first_unless_it_is_salted(pair):
    client, chat = pair.clients[0], [{"role": "user", "content": f"{STORY} <|end|> <|im_end|> {COUNT} {COUNT}"}]
    first = client.generate(chat, max_tokens=4)
    chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "go"}]
    second, salted = (client.generate(chat, max_tokens=4, cache_salt=salt) for salt in (None, "another tenant"))
    assert second.stats.cached_tokens > first.prompt_tokens // 2
    assert (salted.stats.cached_tokens, salted.token_ids) == (0, second.token_ids)
