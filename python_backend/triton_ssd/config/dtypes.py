"""Chooses the dtype where `auto` depends on the free memory: that of a model which `transformers` runs on a CPU.

Most CPUs emulate 16-bit floats, so float32 is faster wherever it fits.
"""

from triton_ssd.config import memory
from triton_ssd.config.plans import plan_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.planning.plan import EnginePlan

LEAST_CONTEXT = 2048  # A machine without room for this many tokens is too small for the model.
_SETTINGS = ("dtype", "draft_dtype")  # in the order of the plans


def open_dtypes(settings: Settings) -> dict[str, EnginePlan]:
    """The settings that are still to be chosen, each with its model's plan."""
    plans = zip(_SETTINGS, _plans(settings, context=2), strict=False)
    return {name: plan for name, plan in plans if getattr(settings, name) == Dtype.AUTO and plan.fallback_dtype}


def choose_dtypes(settings: Settings) -> tuple[Settings, list[str]]:
    """The settings with those dtypes, and a sentence for each model that does without float32."""
    models = open_dtypes(settings)
    settings = settings.replace(**{name: plan.dtype for name, plan in models.items()})
    available = memory.available_memory()
    sentences = []
    context = 2 if settings.kv_memory else LEAST_CONTEXT  # The context shrinks before a dtype does.
    for name, plan in reversed(models.items()):  # The draft gives way first, since it cannot change the text.
        if (needed := memory.memory_needed(_plans(settings, context))) > available:
            settings = settings.replace(**{name: plan.fallback_dtype})
            sentences.append(
                f"{plan.checkpoint.name} runs in its own {plan.fallback_dtype}: with float32, which most CPUs compute "
                f"faster, the server would need {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB is available."
            )
    return settings, sentences


def _plans(settings: Settings, context: int) -> list[EnginePlan]:
    """The plans for that context, unless the user has named another."""
    return plan_models(settings.replace(max_context=settings.max_context or context))
