"""All that is checked and fetched before any model loads."""

from triton_ssd.config.drafts import Report, check_pair, fetch, with_draft
from triton_ssd.config.memory import check_memory
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.preflight import check_loadable
from triton_ssd.text.chat_format import read_template


def prepare_models(settings: Settings, report: Report) -> tuple[Settings, list[EnginePlan]]:
    """The settings with their draft, and the plans of the target and of any draft model, with their weights on disk."""
    read_template(settings.chat_template)
    settings = with_draft(settings, report)
    plans = [plan for plan in (plan_target(settings), plan_draft(settings)) if plan]
    check_pair(settings)
    check_memory(plans)
    for plan in plans:
        if plan.obstacle and plan.checkpoint.pending:  # The check imports torch, which only a download is worth.
            check_loadable(plan)
    for plan in plans:
        fetch(plan, report)
    return settings, plans
