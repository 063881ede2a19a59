"""All that is checked and fetched before any model loads."""

import logging

from triton_ssd.config.context import choose_context
from triton_ssd.config.drafts import Report, check_pair, fetch, with_draft
from triton_ssd.config.memory import check_memory
from triton_ssd.config.plans import plan_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.preflight import check_loadable
from triton_ssd.text.chat_format import read_template


def prepare_models(settings: Settings, report: Report) -> tuple[Settings, list[EnginePlan]]:
    """The settings with their draft and their context, and the models' plans, with their weights on disk."""
    read_template(settings.chat_template)
    settings, context_line = choose_context(with_draft(settings, report))
    plans = fetch_models(settings, report)
    report(context_line, logging.INFO)
    return settings, plans


def fetch_models(settings: Settings, report: Report) -> list[EnginePlan]:
    """Downloads no weights unless both models can run."""
    plans = plan_models(settings)
    check_pair(settings)
    check_memory(settings, plans)
    for plan in plans:
        if plan.obstacle and plan.checkpoint.pending:  # The check imports torch, which only a download is worth.
            check_loadable(plan)
    for plan in plans:
        fetch(plan, report)
    return plans
