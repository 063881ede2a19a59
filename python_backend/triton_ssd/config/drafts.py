"""Whether a draft suits the target, and which one it gets where the user names none."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from triton_ssd.checkpoints.config import has_recurrent_layers
from triton_ssd.checkpoints.drafts import NGRAM, default_draft
from triton_ssd.checkpoints.folder import USUAL_CONTEXT, Checkpoint
from triton_ssd.checkpoints.hub import download
from triton_ssd.config.context import choose_context, choose_dtypes
from triton_ssd.config.division import TooLittleKvMemoryError
from triton_ssd.config.memory import check_memory
from triton_ssd.config.plans import find_draft, find_target, plan_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.native.architecture import count_weights
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError
from triton_ssd.text.tokens.vocabulary import StoredVocabulary

Report = Callable[[str, int], None]  # a line for the user, and its level as in `logging`

_LEAST_RATIO = 2.5  # A token must read this many times more weights in the target than in its default draft.
_VOCABULARY_SLACK = 512  # Fine-tuning adds tokens, and cuts or adds padding.


def check_pair(settings: Settings) -> None:
    if draft := find_draft(settings):
        check_tokenizers(download(find_target(settings), weights=False), download(draft, weights=False))


def check_tokenizers(target: Checkpoint, draft: Checkpoint) -> None:
    """A draft without tokenizer files is taken on trust: a wrong one costs speed, and never changes the output."""
    if not (drafts := StoredVocabulary.read(draft)) or not (targets := StoredVocabulary.read(target)):
        return
    if conflicts := targets.conflicts(drafts):
        token = conflicts[0]
        in_target, in_draft = (
            f"{each.pieces[token]!r:.40}" if token in each.pieces else "missing" for each in (targets, drafts)
        )
        raise StartupError(
            f"{draft.name} cannot draft for {target.name}: their tokenizers differ in {len(conflicts)} token ids. "
            f"For example, {token} is {in_target} in the target and {in_draft} in the draft.",
            "Choose a draft from the target's family, or --draft ngram, which suits any target.",
        )


class _Lineage(NamedTuple):
    model_types: tuple[str, ...]
    vocab_size: int
    draft: str
    tuned: str  # the ending of the draft's name, for a target that has a chat template
    draft_weights: float
    is_recurrent: bool = False  # whether the target has such layers
    untuned: str = ""  # that ending for any other target

    def includes(self, config: dict[str, Any]) -> bool:
        return (
            config.get("model_type") in self.model_types
            and has_recurrent_layers(config) == self.is_recurrent
            and abs(config["vocab_size"] - self.vocab_size) <= _VOCABULARY_SLACK
        )


_LINEAGES = (
    _Lineage(("llama",), 49152, "HuggingFaceTB/SmolLM2-135M", "-Instruct", 135e6),
    _Lineage(("llama",), 128256, "meta-llama/Llama-3.2-1B", "-Instruct", 1236e6),
    _Lineage(("qwen2",), 151936, "Qwen/Qwen2.5-0.5B", "-Instruct", 494e6),
    _Lineage(("qwen3", "qwen3_moe"), 151936, "Qwen/Qwen3-0.6B", "", 596e6),
    _Lineage(("qwen3_next",), 151936, "Qwen/Qwen3-0.6B", "", 596e6, is_recurrent=True),
    # Qwen3.5-2B has 2.5 times the weights of this draft, and stays just below the least ratio.
    _Lineage(("qwen3_5_text", "qwen3_5_moe_text"), 248320, "Qwen/Qwen3.5-0.8B", "", 753e6, is_recurrent=True),
    _Lineage(("granitemoehybrid", "granite"), 100352, "ibm-granite/granite-4.0-350m", "", 352e6, untuned="-base"),
    _Lineage(("gemma3_text",), 262144, "google/gemma-3-270m", "-it", 268e6),
)


def family_draft(target: Checkpoint) -> str:
    for source in target.sources:  # An adapter's base may be known by its name.
        if (draft := default_draft(source.name)) != NGRAM:
            return draft
    config = target.text_config
    lineage = next((each for each in _LINEAGES if target.is_known_to_transformers and each.includes(config)), None)
    if lineage is None or count_weights(config).active < _LEAST_RATIO * lineage.draft_weights:
        return NGRAM
    chats = target.has("chat_template.jinja") or target.read_json("tokenizer_config.json").get("chat_template")
    return lineage.draft + (lineage.tuned if chats else lineage.untuned)


def with_draft(settings: Settings, report: Report, *, weights: bool = True) -> Settings:
    """The settings, with a draft that can start. Without `weights`, the draft's are not downloaded to make sure."""
    if settings.draft:
        return settings
    name = settings.draft_model or family_draft(find_target(settings))
    if name == NGRAM:
        return settings
    paired = settings if settings.draft_model else settings.replace(draft=name)
    if settings.draft_revision or not (obstacle := _obstacle(paired, report, weights)):
        return paired
    alone = settings.replace(draft=NGRAM)
    chosen, _ = choose_context(alone)
    check_memory(chosen, plan_models(chosen))  # If the target does not fit alone either, that is the error to show.
    report(f"Using ngram in the place of the draft {name}. {obstacle.cause} {obstacle.remedy}", logging.WARNING)
    return alone


def with_draft_elsewhere(settings: Settings) -> Settings:
    """Like `with_draft`, for a server on another machine. That may have a target which is out of reach here."""
    if settings.draft or settings.draft_model:
        return settings
    with suppress(StartupError):
        if (name := family_draft(find_target(settings))) != NGRAM:
            paired = settings.replace(draft=name)
            check_pair(paired)
            return paired
    return settings


def fetch(plan: EnginePlan, report: Report) -> None:
    if pending := plan.checkpoint.pending:
        size = sum(size for _, size in pending)  # 0 from a mirror that lists no sizes
        report(f"Downloading {plan.checkpoint.name}" + (f" ({size / 1e9:.2f} GB)" if size else ""), logging.INFO)
        download(plan.checkpoint)


def _obstacle(paired: Settings, report: Report, weights: bool) -> StartupError | None:
    """Why the default draft cannot start, if it cannot. A setting that does not suit it raises instead."""
    try:
        check_pair(paired)
    except StartupError as error:
        return error
    try:
        paired = _with_usual_context(paired)
        plans = plan_models(paired)
    except TooLittleKvMemoryError as error:
        return error
    try:
        check_memory(paired, plans)
        if weights:
            fetch(plans[-1], report)
    except StartupError as error:
        return error
    return None


def _with_usual_context(paired: Settings) -> Settings:
    """The settings with the context that a default draft must leave room for, if need be with fewer sequences."""
    alone, _ = choose_dtypes(paired.replace(draft=NGRAM))  # The target keeps the dtype that it would have alone.
    paired, _ = choose_dtypes(paired.replace(dtype=alone.dtype))
    return choose_context(paired.replace(max_context=paired.max_context or USUAL_CONTEXT))[0]
