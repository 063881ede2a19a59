"""The draft that goes with a target, when the user names none."""

import re

NGRAM = "ngram"

# Each draft shares its family's tokenizer. \g<tuned> keeps an instruction-tuned target with a like draft.
_DRAFTS = {
    r"HuggingFaceTB/SmolLM2-(1\.7B|360M)(?P<tuned>-Instruct)?": r"HuggingFaceTB/SmolLM2-135M\g<tuned>",
    r"meta-llama/(Meta-)?Llama-3(\.\d)?-(3|8|70|405)B(?P<tuned>-Instruct)?": r"meta-llama/Llama-3.2-1B\g<tuned>",
    r"Qwen/Qwen2\.5-(3|7|14|32|72)B(?P<tuned>-Instruct)?": r"Qwen/Qwen2.5-0.5B\g<tuned>",
    r"Qwen/Qwen2\.5-Coder-(3|7|14|32)B(?P<tuned>-Instruct)?": r"Qwen/Qwen2.5-Coder-0.5B\g<tuned>",
    r"Qwen/Qwen3-(4|8|14|32)B": "Qwen/Qwen3-0.6B",
    r"Qwen/Qwen3-Next-80B-A3B-(Instruct|Thinking)": "Qwen/Qwen3-0.6B",
    r"Qwen/Qwen3\.[568]-(4B|9B|27B|35B-A3B|122B-A10B|397B-A17B)(?P<base>-Base)?": r"Qwen/Qwen3.5-0.8B\g<base>",
    r"(openai-community/)?gpt2(-medium|-large|-xl)?": "distilbert/distilgpt2",
}


def default_draft(target: str) -> str:
    for pattern, draft in _DRAFTS.items():
        if match := re.fullmatch(pattern, target, re.IGNORECASE):
            return match.expand(draft)
    return NGRAM
