"""All that is checked and fetched before any model loads."""

import json
import logging
import shutil
import tempfile

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config.context import choose_context
from triton_ssd.config.drafts import Report, check_pair, fetch, with_draft
from triton_ssd.config.engine import with_engine
from triton_ssd.config.memory import check_memory
from triton_ssd.config.plans import plan_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.planning.preflight import check_loadable
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.templates.files import read_template
from triton_ssd.text.chat.tokenizer import Tokenizer

_LEAST_TEMPORARY_BYTES = 2**24  # for the model repository, Triton's stub, and the kernels that each model unpacks


def prepare_models(settings: Settings, report: Report) -> tuple[Settings, list[EnginePlan]]:
    check_temporary_folder()
    read_template(settings.chat_template)
    settings, context_line = choose_context(with_draft(with_engine(settings, report), report))
    plans = fetch_models(settings, report)
    report(context_line, logging.INFO)
    return settings, plans


def check_temporary_folder() -> str:
    remedy = "Free some space there, or set TMPDIR to another folder."
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise StartupError(f"{error.strerror}.", "Set TMPDIR to a folder that can be written.") from error
    if (free := shutil.disk_usage(folder).free) < _LEAST_TEMPORARY_BYTES:
        needed = _LEAST_TEMPORARY_BYTES >> 20
        raise StartupError(f"The temporary folder {folder} has {free >> 10} KiB free, and needs {needed} MiB.", remedy)
    return f"{free >> 20} MiB free in {folder}"


def fetch_models(settings: Settings, report: Report) -> list[EnginePlan]:
    """Plans both models and downloads their weights, but only if both can run."""
    plans = plan_models(settings)
    check_pair(settings)
    check_memory(settings, plans)
    for plan in plans:
        if plan.obstacle and plan.checkpoint.pending:  # The check imports torch, so it pays only before a download.
            check_loadable(plan)
    for plan in plans:
        fetch(plan, report)
    return plans


def served_tokenizer(target: Checkpoint, settings: Settings) -> Tokenizer:
    """It makes the same tokens of a prompt as a server with these settings does."""
    variables = json.loads(settings.chat_template_kwargs or "{}")
    return Tokenizer(target, read_template(settings.chat_template), variables, settings.tool_format)
