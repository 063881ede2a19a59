"""The steps in their order. The cheap ones come first, and a step is skipped if what it builds on has failed."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download, is_folder_name
from triton_ssd.config.context import choose_context
from triton_ssd.config.drafts import check_pair, with_draft
from triton_ssd.config.engine import with_engine
from triton_ssd.config.key_file import keys_at_start
from triton_ssd.config.memory import check_memory, memory_needed
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.preparation import served_tokenizer
from triton_ssd.config.settings import Settings
from triton_ssd.doctor.conformity import ModelUnderTest
from triton_ssd.doctor.findings import Finding, Status, guarded
from triton_ssd.doctor.installation import machine, software
from triton_ssd.doctor.isolation import examine_engine, rehearse_engine
from triton_ssd.doctor.report import Report
from triton_ssd.doctor.serving import examine_server
from triton_ssd.engines.loading import drawbacks, load_draft, load_target
from triton_ssd.engines.planning.preflight import check_loadable
from triton_ssd.text.chat.format_summary import format_summary, format_warnings
from triton_ssd.text.chat.templates.files import read_template


def examine(settings: Settings, report: Report, quick: bool, thorough: bool) -> None:
    report.section("Software", software(settings))
    report.section("Machine", machine(settings))
    models: list[ModelUnderTest] = []
    planned = report.section("Models", guarded("models", _plan(settings, thorough, models)))
    if quick or not planned:
        reason = "--quick loads no weights" if planned else "the models cannot run as they are set"
        report.section("Engines and server", [Finding(Status.SKIPPED, "all checks", reason)])
        return
    for model in models:
        report.section(f"{model.role.capitalize()}: {model.plan}", guarded("loads", _engine(model)))
    skipped = [Finding(Status.SKIPPED, "all checks", "mend the failures above first")]
    report.section("Server", skipped if report.failed else guarded("starts", examine_server(settings)))


def _plan(settings: Settings, thorough: bool, models: list[ModelUnderTest]) -> Iterator[Finding]:
    """Fills `models`. It downloads no weights."""
    about_engine: list[tuple[str, int]] = []
    settings = with_engine(settings, lambda text, level: about_engine.append((text, level)))
    for line, level in about_engine:
        yield Finding(Status.WARNING if level >= logging.WARNING else Status.OK, "engine", line)
    lines: list[str] = []
    settings = with_draft(settings, lambda text, _: lines.append(text), weights=False)
    yield from (Finding(Status.WARNING, "draft", line) for line in lines)
    settings, context_line = choose_context(settings)
    models.append(ModelUnderTest("target", plan_target(settings), load_target, settings.target_timeout, thorough))
    if draft := plan_draft(settings):
        models.append(ModelUnderTest("draft", draft, load_draft, settings.draft_timeout, thorough))
    for model in models:
        yield from guarded(model.role, _description(model))
    yield from guarded("pair", _pair(settings))
    yield from guarded("chat template", _chat_template(settings, models[0].plan.checkpoint))
    yield from guarded("keys", _keys(settings))
    yield Finding(Status.OK, "context", context_line.removeprefix("Context: "))
    yield from guarded("memory", _memory(settings, models))
    for model in models:
        yield from rehearse_engine(model)


def _description(model: ModelUnderTest) -> Iterator[Finding]:
    plan, checkpoint = model.plan, model.plan.checkpoint
    check_loadable(plan)
    commit = "" if is_folder_name(checkpoint.name) else f" at {checkpoint.folder.name:.12}"
    pending = sum(size for _, size in checkpoint.pending)
    parts = [
        f"{plan}{commit}",
        checkpoint.config["model_type"],
        f"{checkpoint.weight_bytes / 1e9:.2f} GB of weights",
        f"a context of {plan.max_context}",
        f"KV for {'at least ' if plan.placement.gpus else ''}{plan.capacity.kv_tokens} tokens",
    ]
    if pending:
        parts.append(f"{pending / 1e9:.2f} GB to download")
    yield Finding(Status.OK, model.role, ", ".join(parts))
    yield from (Finding(Status.WARNING, model.role, warning) for warning in checkpoint.cache_warnings)
    if plan.obstacle:
        detail = f"it runs on a slower engine, because {plan.obstacle}. {drawbacks(plan)}"
        yield Finding(Status.WARNING, model.role, detail)


def _pair(settings: Settings) -> Iterator[Finding]:
    check_pair(settings)
    yield Finding(Status.OK, "pair", "no token id differs" if settings.draft_model else "ngram suits any target")


def _chat_template(settings: Settings, target: Checkpoint) -> Iterator[Finding]:
    if read_template(settings.chat_template):
        yield Finding(Status.OK, "chat template", f"{settings.chat_template} can be read")
    tokenizer = served_tokenizer(download(target, weights=False), settings)
    yield Finding(Status.OK, "chat format", format_summary(tokenizer).removesuffix("."))
    yield from (Finding(Status.WARNING, "chat format", warning) for warning in format_warnings(tokenizer))


def _keys(settings: Settings) -> Iterator[Finding]:
    if settings.api_key_file:
        keys_at_start(settings.api_key_file, settings.api_key)
        yield Finding(Status.OK, "keys", f"{settings.api_key_file} can be read")


def _memory(settings: Settings, models: list[ModelUnderTest]) -> Iterator[Finding]:
    plans = [model.plan for model in models]
    check_memory(settings, plans)
    apart = ", apart from that of the GPUs" if any(plan.placement.gpus for plan in plans) else ""
    yield Finding(Status.OK, "memory", f"the server needs about {memory_needed(plans) / 1e9:.1f} GB{apart}")


def _engine(model: ModelUnderTest) -> Iterator[Finding]:
    plan = replace(model.plan, checkpoint=download(model.plan.checkpoint))
    yield from examine_engine(replace(model, plan=plan))
