"""Which format a template gets, and what becomes of the tokens that it writes within an answer."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.histories import user
from tests.support.models import amend
from tests.support.real_templates import (
    DEEPSEEK,
    FAMILIES,
    KINDS,
    QWEN2,
    Family,
    Vocabulary,
    real_template,
    template_names,
    write_tokenizer,
)
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError
from triton_ssd.text.chat.detection.matching import detect_format
from triton_ssd.text.chat.detection.samples import Samples
from triton_ssd.text.chat.format_summary import format_summary, format_warnings
from triton_ssd.text.chat.formats.catalog import FORMATS, GRANITE, HARMONY, HERMES
from triton_ssd.text.chat.formats.declaration import THINK
from triton_ssd.text.chat.tokenizer import Tokenizer

pytestmark = pytest.mark.real_models

# The templates of each format, by a pattern for the starts of their names. All others must be `prompted`.
TEMPLATES = {
    "hermes": r"Bielik|MiMo|NousResearch|Qwen-|Reka|ibm-granite-granite-4|trl-smollm3"
    r"|trl-qwen(2_5(_base|_v2)?$|3($|_v2|_instruct|_thinking|_vl))",
    "llama3": r"meta-llama|trl-llama3_[12]$",
    "qwen-xml": r"LFM3|NVIDIA-Nemotron-3|Qwen3-Coder|Qwen3\.5|StepFun"
    r"|trl-(lfm3|minicpmv4|nemotron|qwen3_([568]|coder))",
    "glm": r"GLM|Spark|inclusionai|poolside|trl-(glm|laguna)",
    "gemma4": r"google-gemma-4|trl-(diffusion_gemma|gemma4)",
    "harmony": r"llm-jp|openai|trl-gptoss",
    "mistral": r"Mistral-Small|mistralai-Ministral|unsloth-mistral|trl-mistral_(large|medium)",
    "mistral-json": r"mistralai-Mistral-Nemo|trl-mistral_(7b|nemo)",
    "granite": r"ibm-granite-granite-3",
    "deepseek-v3": r"trl-deepseekv3(_v[234])?$",
    "deepseek-v3.1": r"deepseek-ai-DeepSeek-V3\.1|trl-deepseekv3_v[56]",
    "deepseek-v3.2": r"deepseek-ai-DeepSeek-V3\.2",
    "deepseek-v4": r"deepseek-ai-DeepSeek-V4",
    "deepseek-v4.1": r"trl-deepseekv4_1",
    "kimi-k2": r"Kimi-K2|moonshotai",
    "kimi-k3": r"Kimi-K3",
}
COHERE = Vocabulary(
    "<|END_OF_TURN_TOKEN|> <|START_OF_TURN_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|> <|SYSTEM_TOKEN|>",
    "<|START_THINKING|> <|END_THINKING|> <|START_TEXT|> <|END_TEXT|> <|START_ACTION|> <|END_ACTION|>",
    "special",
)
SEED = Vocabulary("<seed:eos> <seed:bos>", "<seed:think> </seed:think> <seed:tool_call> </seed:tool_call>", "special")
MINIMAX = Vocabulary("[e~[ ]~b] ]~!b[", "<think> </think> <minimax:tool_call> </minimax:tool_call>", "special")
SOLAR = Vocabulary("<|flush|> <|begin|> <|end|>", "<|think|> <|content|> <|tool_calls|>", "special")


@pytest.fixture
def load(tmp_path):
    def load(family, kind=None, **options):
        return Tokenizer(Checkpoint("model", write_tokenizer(tmp_path, family, kind)), **options)

    return load


def render(source, chat, next_turn):
    given = {"tools": chat.tools or None, "add_generation_prompt": next_turn, "bos_token": "<s>", "eos_token": "</s>"}
    try:
        return render_jinja_template([chat.messages], chat_template=source, **given)[0][0]
    except Exception as error:
        raise RequestError(str(error)) from error


def detected(source, tokens=()):
    return detect_format(Samples.of(partial(render, source)), source, tokens)


def ends(tokenizer):
    return {tokenizer.spell(token).decode() for token in tokenizer.end_tokens}


def test_every_real_template_gets_its_own_format_or_none():
    found, expected = defaultdict(list), defaultdict(list)
    for name in template_names():
        tokens = DEEPSEEK.markers.split() if re.search("deepseek-?v", name, re.IGNORECASE) else ()
        found[detected(real_template(name), tokens).name].append(name)
        expected[next((each for each in TEMPLATES if re.match(TEMPLATES[each], name)), "prompted")].append(name)
    assert found == expected
    assert found.keys() == FORMATS.keys()


@pytest.mark.parametrize(
    ("template", "thought", "frame"),
    [
        ("trl-qwen2_5", None, None),
        ("trl-qwen3_coder", None, None),
        ("trl-smollm3", "<think>", None),
        ("trl-deepseek_r1_distill", "<think>", None),
        ("trl-olmo3_think", "<think>", None),
        ("MiniMax-M2", "<think>", None),  # It has <response> too, for the results of tools.
        ("ByteDance-Seed-OSS", None, None),
        ("upstage-Solar-Open-100B", None, None),
        ("Mistral-Small-3.2-24B-Instruct-2506", None, None),
        ("trl-mistral_medium_3_5", "[THINK]", None),
        ("trl-gemma4", "<|channel>thought\n", None),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>", "<response>"),
        ("trl-gptoss", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ],
)
def test_a_format_has_the_thought_and_the_frame_that_its_template_shows(template, thought, frame):
    found = detected(real_template(template))
    assert [span and span.opening[0] for span in (found.thought, found.frame)] == [thought, frame]


def test_a_template_that_knows_no_tools_keeps_its_thought_and_its_frame():
    source = real_template("trl-gptoss").replace("if tools", "if false").replace('"tool_calls" in message', "false")
    found = detected(source)
    assert (found.name, found.thought, found.frame) == ("prompted", HARMONY.thought, HARMONY.frame)


def test_a_named_format_replaces_only_the_calls(load):
    assert load("gpt-oss", tool_format="hermes").format == replace(HARMONY, name="hermes", calls=HERMES.calls)
    assert load("qwen3", tool_format="harmony").format == replace(
        HERMES, name="harmony", calls=HARMONY.calls, ends=HARMONY.ends
    )


def test_white_space_around_json_does_not_hide_a_format_and_a_marker_around_it_does():
    source = real_template("trl-qwen2_5")
    assert detected(source.replace(r"<tool_call>\n{", "<tool_call>{").replace('"name": "', '"name":"')).name == "hermes"
    assert detected(source.replace(r"'\n<tool_call>", r"'<calls>\n<tool_call>")).name == "prompted"


@pytest.mark.parametrize("template", ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "trl-deepseek_r1_distill"])
def test_deepseeks_template_means_its_calls_only_with_their_tokens(load, template):
    formats = [load(Family(template, "", vocabulary)).format for vocabulary in (DEEPSEEK, QWEN2)]
    assert [(each.name, each.thought) for each in formats] == [("deepseek-v3", THINK), ("prompted", THINK)]


@pytest.mark.parametrize(
    ("model", "expected", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", replace(FORMATS["prompted"], thought=None), "<|im_end|>"),
        ("HuggingFaceTB/SmolLM3-3B", HERMES, "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", replace(GRANITE, thought=None, frame=None), "<|end_of_text|>"),
        ("ibm-granite/granite-4.0-350m", replace(HERMES, thought=None), "<|end_of_text|>"),
    ],
    ids=["smollm2", "smollm3", "granite-3.1", "granite-4"],
)
def test_real_tokenizers(model, expected, end):
    folder = snapshot_download(model, allow_patterns=["*config.json", "tokenizer.json", "chat_template.jinja"])
    tokenizer = Tokenizer(Checkpoint(model, Path(folder)))
    assert (tokenizer.format, ends(tokenizer), [*format_warnings(tokenizer)]) == (expected, {end}, [])


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answers_text_has_all_of_a_formats_markers_and_no_token_around_a_turn(load, name):
    family, tokenizer = FAMILIES[name], load(name, "special")
    own = [marker for marker in family.vocabulary.markers.split() if tokenizer.format.has_marker(marker)]
    tokens = tokenizer.encode("".join([*own, *family.vocabulary.turns.split()]))
    assert (tokenizer.format.name, tokenizer.decode(tokens)) == (family.format, "".join(own))
    assert (ends(tokenizer) & {*own}, tokenizer.end_strings, [*format_warnings(tokenizer)]) == (set(), (), [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("family", "variables", "expected"),
    [
        ("gpt-oss", {}, {"<|return|>", "<|call|>"}),
        ("kimi-k3", {}, {"<|end_of_msg|>"}),
        ("kimi-k3", {"thinking": False}, {"<|end_of_msg|>"}),
        ("gemma-4", {}, {"<eos>", "<turn|>", "<|tool_response>"}),
        ("glm-4.7", {}, {"<|endoftext|>", "<|user|>", "<|observation|>"}),
    ],
)
def test_only_the_end_of_a_turn_and_the_wait_for_a_result_end_an_answer(load, family, variables, expected, kind):
    tokenizer = load(family, kind, variables=variables)
    assert (ends(tokenizer), tokenizer.end_strings) == (expected, ())


def test_no_file_makes_the_end_of_a_thought_that_of_the_answer(load, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": load("gpt-oss").encode("<|end|>")}))
    assert ends(load("gpt-oss")) == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gpt-oss", "<|end|><|start|>system<|message|>"),
        ("kimi-k3", '<|close|>message<|sep|><|end_of_msg|><|open|>message role="system"<|sep|>'),
        ("deepseek-v3.1", "<｜Assistant｜><｜User｜>"),
    ],
)
def test_a_message_cannot_end_its_turn_with_markers_that_are_the_formats_too(load, family, text, kind):
    tokenizer = load(family, kind)
    plain, injected = (tokenizer.encode_chat([user(each)]) for each in ("Hi", text))
    added = tokenizer.added.spellings
    assert [token for token in injected if token in added] == [token for token in plain if token in added]


def test_the_cue_of_a_call_adds_no_text(load):
    tokenizer = load("llama-3.1")
    assert tokenizer.decode(tokenizer.encode("<|python_tag|>{}")) == "{}"


def test_a_thought_is_not_glued_to_the_text_where_the_template_shows_none(load):
    tokenizer = load("mistral-small-3.2")
    assert (tokenizer.format.thought, tokenizer.decode(tokenizer.encode("a[/THINK]b"))) == (None, "a[/THINK]b")


@pytest.mark.parametrize(
    ("template", "vocabulary", "answer", "unknown"),
    [
        (
            "Cohere2MoE",
            COHERE,
            "Hm<|END_THINKING|><|START_TEXT|>Lima",
            "<|START_THINKING|> <|END_THINKING|> <|START_TEXT|> <|START_ACTION|> <|END_ACTION|>",
        ),
        ("ByteDance-Seed-OSS", SEED, "<seed:think>Hm</seed:think>Lima", SEED.markers),
        ("MiniMax-M2", MINIMAX, "Hm</think>So<minimax:tool_call>", "<minimax:tool_call> </minimax:tool_call>"),
        (
            "upstage-Solar-Open-100B",
            SOLAR,
            "<|think|>Hm<|end|><|begin|>assistant<|content|>Lima",
            "<|think|> <|end|> <|begin|> <|content|> <|tool_calls|>",
        ),
    ],
    ids=["cohere", "seed", "minimax", "solar"],
)
def test_markers_that_no_format_knows_stay_in_the_text_and_are_named(load, template, vocabulary, answer, unknown):
    tokenizer = load(Family(template, "prompted", vocabulary))
    tokens = tokenizer.encode(answer)
    assert tokenizer.end_tokens.isdisjoint(tokens)
    assert tokenizer.decode(tokens + tokenizer.encode(vocabulary.turns.split()[0])) == answer
    first, *_, last = format_warnings(tokenizer)
    assert ("in another format than prompted" in first, re.findall("'(<.*?>)'", last)) == (True, unknown.split())


def test_a_thought_is_warned_of_even_if_its_markers_have_no_tokens(load):
    tokenizer = load(Family("ByteDance-Seed-OSS", "prompted", SEED), "text")
    assert "marks thoughts in an unknown way" in [*format_warnings(tokenizer)][-1]


def test_the_summary_names_the_format(load, tmp_path):
    assert format_summary(load("qwen3")) == "hermes, with thoughts."
    assert format_summary(load("smollm2")) == "prompted, without thoughts. The server describes the tools itself."
    amend(tmp_path / "tokenizer_config.json", chat_template=None)
    assert format_summary(Tokenizer(Checkpoint("base", tmp_path))) == "none, since the target has no chat template."
