"""The pipeline on a modelled clock: any pair of engines, at the times that `bench --simulate` gives their rows."""

from dataclasses import replace

from tests.support.markov import counting
from tests.support.simulation import Simulation
from triton_ssd.engines.replay.clock import PausingClock
from triton_ssd.engines.replay.engines import ReplayDraft, ReplayTarget
from triton_ssd.engines.workers import DraftWorker, TargetWorker
from triton_ssd.pipeline.request import Request
from triton_ssd.speculation.paths import count_nodes

CALL_SECONDS = 0.001


class _InstantClock(PausingClock):
    def wait_until(self, moment):
        pass


def replayed(simulation, answers=None, kv_tokens=2**16):
    """`answers` is a `DraftAnswers`. Without it there is no draft."""
    arguments = simulation, kv_tokens, _InstantClock()
    return ReplayTarget(*arguments), answers and ReplayDraft(*arguments, answers)


class Clocked(Simulation):
    """`costs` has `verifying(rows)` and `drafting(rows)`. Each model is `crowding` times slower beside the other."""

    step_seconds = None

    def __init__(self, target, draft, costs, crowding=1.0, call_seconds=CALL_SECONDS, **config):
        config = {"mode": "auto", "lookahead": None, "max_sequences": 16, "max_context": 4096} | config
        super().__init__(counting(), draft and counting(), **config)
        self.costs, self.crowding, self._call_seconds = costs, crowding, call_seconds
        self.target, self._worker = TargetWorker(target), draft and DraftWorker(draft, self.stop_flag)
        self.draft, self.seconds = lambda call: self._reply, self._seconds

    def _seconds(self, role, call):
        if role == "target":
            rows = sum(count_nodes(proposal) + 1 for proposal in call.proposals)
            return self._call_seconds + self.costs.verifying(rows) * (1 if call.draft_idle else self.crowding)
        reply = self._worker(call)  # early, since the time depends on what it does
        steps, rows = reply.result.steps, sum(map(len, reply.result.expansions.values()))
        seconds = steps and steps * self.costs.drafting(rows / steps) * (1 if call.target_idle else self.crowding)
        self._reply = replace(reply, pass_seconds=seconds)
        return self._call_seconds + seconds

    def play(self, recordings, clients=1, **options):
        """The stats of each recording's answer. They run in waves."""
        requests = [Request(each.prompt, len(each.text), each.sampling, **options) for each in recordings]
        answers = [
            answer
            for start in range(0, len(requests), clients)
            for answer in self.run(*map(self.answer, requests[start : start + clients]))
        ]
        assert [getattr(answer, "tokens", answer) for answer in answers] == [each.text for each in recordings]
        return [answer.stats for answer in answers]
