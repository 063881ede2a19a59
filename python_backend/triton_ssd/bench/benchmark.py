"""What `bench` measures, in its order: the workload, rounds after long prompts, a second turn, and the lone peers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton_ssd.bench.long_prompts import TURN_ROOM, measure_rounds, measure_second_turn
from triton_ssd.bench.measure import Contender, Label, Progress, measure, warm_up
from triton_ssd.bench.peers import PeerConfig, loaded_peers
from triton_ssd.bench.peers.openai import Endpoint, OpenAiContender
from triton_ssd.bench.report import Report
from triton_ssd.bench.server import BenchServer
from triton_ssd.bench.timeline import Timelines
from triton_ssd.bench.workload import Workload
from triton_ssd.engines.replay.recording import Costs
from triton_ssd.errors import StartupError
from triton_ssd_client import ClientError


@dataclass(frozen=True)
class Benchmark:
    workload: Workload
    reuse_prompts: bool
    contexts: Sequence[int]  # the long prompts' tokens
    second_turn: int | None  # the first turn's tokens
    simulated: Costs | None

    @property
    def allows_any_peer(self) -> bool:
        return not (self.reuse_prompts or self.simulated or self.workload.schema or self.workload.tools)

    def check(self, server: BenchServer) -> None:
        """Refuses a prompt or a length that does not fit the server's context."""
        context = server.plans[0].max_context
        self.workload.check(server.tokenizer, context)
        for flag, tokens, more in (
            ("--contexts", max(self.contexts, default=0), self.workload.max_tokens),
            ("--second-turn", self.second_turn, TURN_ROOM),
        ):
            if tokens and tokens + more > context:
                cause = f"{flag} {tokens} needs a context of {tokens + more} tokens, and the server has {context}."
                raise StartupError(cause, "Use fewer tokens, or raise --max-context if the target allows it.")

    def run(
        self, report: Report, server: BenchServer, config: PeerConfig, endpoints: Sequence[Endpoint], progress: Progress
    ) -> None:
        """Times the report's own contenders and the peers that run beside them, and fills it wave by wave."""
        workload, tokenizer = self.workload, server.tokenizer
        waves = workload.waves(tokenizer)
        served = server.contenders(report.served)
        remote = [OpenAiContender(endpoint, tokenizer) for endpoint in endpoints]
        progress("getting the contenders ready")
        for peer in remote:
            peer.negotiate(replace(waves[0][0], max_tokens=1))
        with loaded_peers(server, config.beside_server()) as peers:
            contenders: list[Contender] = [*served, *peers, *remote]
            if not contenders:
                return
            warm_up(contenders, waves, progress)
            started, paused = time.perf_counter(), server.clock.paused_seconds
            for wave in measure(contenders, waves, workload.repeats, progress, self.reuse_prompts):
                report.waves.append(wave)
                report.paused_share = (server.clock.paused_seconds - paused) / (time.perf_counter() - started)
            if self.contexts:
                report.contexts = measure_rounds(
                    served, tokenizer, self.contexts, workload.max_tokens, workload.repeats, progress
                )
            if length := self.second_turn:
                report.second_turn = [measure_second_turn(each, tokenizer, length, progress) for each in served]

    def run_alone(self, report: Report, server: BenchServer, config: PeerConfig, progress: Progress) -> bool:
        """Times one peer after the server has stopped, and says whether that worked. If not, the report says why."""
        name = Label(config.names[0], config.lookahead).name
        waves = self.workload.waves(server.tokenizer)
        progress(f"loading {name}")
        try:
            with loaded_peers(server, replace(config, clients=max(self.workload.clients))) as peers:
                warm_up(peers, waves, progress)
                report.add_alone(list(measure(peers, waves, self.workload.repeats, progress)))
        except (StartupError, ClientError) as error:
            report.failed_peers[name] = " ".join(str(error).split())
            return False
        return True

    def timelines(self, server: BenchServer, labels: Sequence[Label]) -> Timelines:
        """Asks the first prompt once more in each mode, so that no measured request pays for a timeline."""
        job = self.workload.waves(server.tokenizer)[0][0]
        timelines = {}
        note = f" (simulated: {server.simulated})" if server.simulated else ""
        for each in server.contenders(labels):
            stats = server.client.generate(job.prompt, **each.options(job) | {"return_timeline": True}).stats
            assert stats is not None  # A whole answer has them.
            timelines[each.label.name + note] = stats.timeline
        return timelines
