"""What `bench` measures, in its order: the workload, then rounds after long prompts, then a chat's second turn."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton_ssd.bench.long_prompts import TURN_ROOM, measure_rounds, measure_second_turn
from triton_ssd.bench.measure import Contender, Label, Progress, measure, warm_up
from triton_ssd.bench.peers import Wanted, loaded_peers
from triton_ssd.bench.peers.openai import Endpoint, OpenAiContender
from triton_ssd.bench.report import Report
from triton_ssd.bench.server import BenchServer
from triton_ssd.bench.timeline import Timelines
from triton_ssd.bench.workload import Workload
from triton_ssd.engines.replay.recording import Costs
from triton_ssd.errors import StartupError


@dataclass(frozen=True)
class Benchmark:
    workload: Workload
    reuse_prompts: bool
    contexts: Sequence[int]  # the long prompts' tokens
    second_turn: int | None  # the first turn's tokens
    simulated: Costs | None

    def check(self, stage: BenchServer) -> None:
        """That all of it fits the server's context."""
        self.workload.check(stage.tokenizer, stage.context)
        for flag, tokens, more in (
            ("--contexts", max(self.contexts, default=0), self.workload.max_tokens),
            ("--second-turn", self.second_turn, TURN_ROOM),
        ):
            if tokens and (needed := tokens + more) > stage.context:
                cause = f"{flag} {tokens} needs a context of {needed} tokens, and the server has {stage.context}."
                raise StartupError(cause, "Use fewer tokens, or raise --max-context if the target allows it.")

    def run(
        self, report: Report, stage: BenchServer, wanted: Wanted, endpoints: Sequence[Endpoint], progress: Progress
    ) -> None:
        """Times the report's own contenders and the peers, and fills it wave by wave."""
        workload, tokenizer, served = self.workload, stage.tokenizer, stage.contenders(report.served)
        waves, remote = list(workload.waves(tokenizer)), [OpenAiContender(each, tokenizer) for each in endpoints]
        progress("getting the contenders ready")
        for peer in remote:
            peer.negotiate(replace(waves[0][0], max_tokens=1))
        with loaded_peers(stage, wanted) as peers:
            contenders: list[Contender] = [*served, *peers, *remote]
            warm_up(contenders, waves, progress)
            started, paused = time.perf_counter(), stage.clock.paused_seconds
            for wave in measure(contenders, waves, workload.repeats, progress, self.reuse_prompts):
                report.waves.append(wave)
                report.paused_share = (stage.clock.paused_seconds - paused) / (time.perf_counter() - started)
            if lengths := self.contexts:
                sizes = (lengths, workload.max_tokens, workload.repeats)
                report.contexts = measure_rounds(served, tokenizer, *sizes, progress)
            if length := self.second_turn:
                report.second_turn = [measure_second_turn(each, tokenizer, length, progress) for each in served]
        report.complete = True

    def timelines(self, stage: BenchServer, labels: Sequence[Label]) -> Timelines:
        """Of the first prompt, asked once more in each mode, so that no measured request pays for a timeline."""
        job, timelines = next(self.workload.waves(stage.tokenizer))[0], {}
        note = f" (simulated: {stage.simulated})" if stage.simulated else ""
        for each in stage.contenders(labels):
            stats = stage.client.generate(job.prompt, **each.options(job) | {"return_timeline": True}).stats
            assert stats is not None  # A whole answer has them.
            timelines[each.label.name + note] = stats.timeline
        return timelines
