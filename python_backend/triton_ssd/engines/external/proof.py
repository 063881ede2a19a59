"""What an engine must show as it loads. One that ignores our proposals still writes the right text, only slowly."""

from collections.abc import Iterator
from contextlib import contextmanager

from triton_ssd.engines.interface import Engine, Prefilling, TargetEngine
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.messages import Outcome
from triton_ssd.speculation.paths import Tokens, leaves

WARM_UPS = (Sampling(), Sampling(1.0, top_k=2, top_p=0.5))  # Between them they compile all of the sampler's kernels.

_TOKEN = 1  # Any but 0 will do, with which the engines fill the places of drafted tokens.
_OTHER_TOKENS = 4  # Beside the proposal, the proof's sequence has a prompt and the bonus tokens of three rounds.
_MOST_WAITS = 100


def warm_up_and_prove(target: TargetEngine, plan: EnginePlan) -> None:
    for sampling in WARM_UPS:
        with trial_sequence(target, sampling, max_length=2):
            _outcome(target, ())
    if (depth := min(plan.capacity.lookahead, plan.max_context - _OTHER_TOKENS)) > 0:
        _prove(target, plan, (_TOKEN,) * depth)


@contextmanager
def trial_sequence(engine: Engine, sampling: Sampling, max_length: int) -> Iterator[None]:
    """Opens the sequence "". If anything fails, the engine is shut down, or its workers would keep the GPUs."""
    try:
        engine.open("", (0,), sampling, max_length)
        yield
        engine.close("")
    except BaseException:
        engine.shutdown()
        raise


def _prove(target: TargetEngine, plan: EnginePlan, proposal: Tokens) -> None:
    """Only one token is allowed, so the proposal is right on any model. A further round shows that it was kept."""
    sampling = Sampling(processors=ProcessorSettings(allowed_tokens=proposal[:1]))
    with trial_sequence(target, sampling, max_length=len(proposal) + _OTHER_TOKENS):
        _outcome(target, ())
        try:
            accepted = _outcome(target, proposal).accepted
            _outcome(target, ())
        except RuntimeError as error:
            raise _ignored(plan, str(error)) from error
        if accepted != len(proposal):
            raise _ignored(plan, f"it accepted {accepted} of {len(proposal)} right tokens")


def _outcome(target: TargetEngine, proposal: Tokens) -> Outcome:
    for _ in range(_MOST_WAITS):
        result = target.verify({"": leaves([proposal])})[""]
        if isinstance(result, Exception):
            raise result
        if not isinstance(result, Prefilling):
            return result
    raise RuntimeError(f"it has not picked a token in {_MOST_WAITS} rounds")


def _ignored(plan: EnginePlan, sign: str) -> StartupError:
    return StartupError(
        f"The {plan.engine} engine does not verify proposals for {plan.checkpoint.name}: {sign:.300}.",
        "Drop its engine options, install the release that the manual names, or use another engine.",
    )
