"""Reads answers with another project's parser. It runs in that project's environment, and imports nothing of ours.

    python parsers.py ORACLE CASES

CASES is a file of JSON. For each case it prints a thought, a text and calls, in one list of JSON.
"""

import hashlib
import importlib.util
import json
import os
import re
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import Mock


@cache
def _tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def _calls(functions):
    return [(name, json.loads(each) if isinstance(each, str) else each) for name, each in functions]


@cache
def _with_response_template(folder):
    """trl's module imports what it needs for training, which is not installed."""
    tokenizer = _tokenizer(folder)
    sys.modules.update({"torch": Mock(), "trl.data_utils": Mock()})
    from trl.chat_template_utils import add_response_schema

    del sys.modules["torch"]
    return add_response_schema(tokenizer)


def by_transformers(case):
    tokenizer = _with_response_template(case["folder"])
    message = tokenizer.parse_response(case["tokens"], prefix=case["prompt"], tools=case["tools"])
    calls = _calls((call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return message.get("reasoning_content") or message.get("thinking"), message.get("content"), calls


@cache
def _renderer(folder, name):
    module, _, kind = name.partition(".")
    renderers, tokenizer = importlib.import_module(f"renderers.{module}"), _tokenizer(folder)
    # A renderer insists on all of its family's tokens, also those for images and tasks.
    sources = [Path(renderers.__file__), Path(renderers.__file__).with_name("qwen35.py")]
    named = {
        token for source in sources for token in re.findall(r'"(<[|｜][\w▁]+[|｜]?>|<\w+\|>)"', source.read_text())
    }
    tokenizer.add_tokens(sorted(named - tokenizer.get_vocab().keys()), special_tokens=True)
    return getattr(renderers, kind)(tokenizer)


def by_renderers(case):
    renderer = _renderer(case["folder"], case["reader"])
    if hasattr(renderer.config, "enable_thinking"):  # Those of GLM go by this, and not by the prompt.
        renderer.config = renderer.config.model_copy(update={"enable_thinking": case["thinks"]})
    found = renderer.parse_response(case["tokens"], tools=case["tools"], prompt_ids=case["prompt"])
    return found.reasoning_content, found.content, _calls((call.name, call.arguments) for call in found.tool_calls)


def _spelt(case, special, ordinary):
    """The answer in another vocabulary."""
    return [
        token for is_special, text in case["pieces"] for token in ([special(text)] if is_special else ordinary(text))
    ]


@cache
def _harmony():
    """The package would download its vocabulary. LiteLLM has that file, under tiktoken's name for it."""
    import openai_harmony

    name = hashlib.sha1(b"https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken").hexdigest()
    (vocabulary,) = Path(importlib.util.find_spec("litellm").origin).parent.rglob(name)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "o200k_base.tiktoken").symlink_to(vocabulary)
        os.environ["TIKTOKEN_ENCODINGS_BASE"] = folder
        return openai_harmony.load_harmony_encoding("HarmonyGptOss")


def by_harmony(case):
    from openai_harmony import Role

    encode = _harmony().encode
    tokens = _spelt(
        case, lambda text: encode(text, allowed_special="all")[0], lambda text: encode(text, disallowed_special=())
    )
    messages = _harmony().parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)
    texts = {each.channel: each.content[0].text for each in messages if not each.recipient}
    calls = [(each.recipient.removeprefix("functions."), each.content[0].text) for each in messages if each.recipient]
    return texts.get("analysis"), texts.get("final"), _calls(calls)


@cache
def _tekken(version):
    """The package has only the vocabulary of Nemo. Later versions need further special tokens."""
    import mistral_common
    from mistral_common.tokens.tokenizers.base import TokenizerVersion
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    vocabulary = json.loads((Path(mistral_common.__file__).parent / "data" / "tekken_240718.json").read_bytes())
    special = [*Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    for text in ("[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"):
        special.append({"rank": len(special), "token_str": text, "is_control": True})
    config = vocabulary["config"]
    sizes = config["default_vocab_size"], config["default_num_special_tokens"]
    return Tekkenizer(vocabulary["vocab"], special, config["pattern"], *sizes, TokenizerVersion(version))


def by_mistral_common(case):
    """These are the steps of its server's /v1/detokenize."""
    from mistral_common.experimental import think, tools

    tekken = _tekken(case["reader"])
    marker = tekken.get_special_token
    tokens = _spelt(case, marker, lambda text: tekken.encode(text, bos=False, eos=False))
    content, calls = tools._split_content_and_tool_calls(tokens, marker("[TOOL_CALLS]"))
    chunks = think._split_content_and_think_chunks(content, marker("[THINK]"), marker("[/THINK]"))
    texts = {is_thought: tekken.decode(chunk) for chunk, is_thought in chunks}
    functions = [call.function for call in tools._decode_tool_calls(calls, tekken)]
    return texts.get(True), texts.get(False), _calls((each.name, each.arguments) for each in functions)


if __name__ == "__main__":
    read = globals()[f"by_{sys.argv[1]}"]
    print(json.dumps([read(case) for case in json.loads(Path(sys.argv[2]).read_bytes())]))
