"""All that a benchmark found, and its form as JSON.

The JSON is one object, in which a figure without data is null. Within a `format_version`, keys are only ever added.
For `tune`, it describes the final run.

format_version      1
models, settings, prompts, max_tokens, repeats, json_schema, tools, openai, reused_prompts, machine, versions
                    the setup
simulated           null, or the simulated times in words. Every row has this key too, as true or false.
paused_share        null, or the share of the real time for which a simulation's clock stood still
complete, warnings  whether the run finished, and its warnings
ran_alone           the names of the peers that took no turns with the others
failed_peers        why each of those failed, if it did
results             a `Result` for each contender and temperature, with one client
tasks, concurrency  the same for each task, and for each number of clients
comparisons         a `Comparison` of the fastest `ssd`, and of `auto`, with the fastest of each other mode and peer
contexts            a `RoundTime` for each contender and length of --contexts
second_turn         a `SecondTurn` for each contender
runs                each request's times, and its `stats` from the server
verdict             only from `tune`: `ssd_pays` (null if too close to call), `chosen`, its `gpus`, and `summary`

A row has the fields of its class. In place of its `label` stand `name`, `mode` (a peer's name), `lookahead`,
`overrides`, `dtype` and `gpus`, and in place of its `condition` stand `temperature`, `clients` and `task`.
"""

import json
import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, Self

from triton_ssd.bench.long_prompts import RoundTime, SecondTurn
from triton_ssd.bench.measure import Label, Wave
from triton_ssd.bench.results import Result, Results, decoding, grouped
from triton_ssd.bench.server import BenchServer
from triton_ssd.bench.workload import Workload
from triton_ssd.config.settings import SERVE_ONLY
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.sampling.settings import Acceptance

FORMAT_VERSION = 1


@dataclass
class Report:
    """It fills as the measuring goes on, so that a run which is cut short still has something to show."""

    setup: dict[str, Any]
    served: Sequence[Label]  # the contenders that are not peers
    simulated: str = ""
    paused_share: float = 0.0  # of the run's real time, in which a simulation's clock stood still
    reused_prompts: bool = False
    seed_fixes_text: bool = True  # on the server, in every mode
    complete: bool = False
    waves: list[Wave] = field(default_factory=list)
    contexts: list[RoundTime] = field(default_factory=list)
    second_turn: list[SecondTurn] = field(default_factory=list)
    ran_alone: list[Label] = field(default_factory=list)  # the peers that took no turns with the others
    failed_peers: dict[str, str] = field(default_factory=dict)  # why, by name

    @classmethod
    def empty(cls, server: BenchServer, workload: Workload, labels: Sequence[Label]) -> Self:
        setup = {
            "models": list(map(str, server.plans)),
            "settings": server.settings.model_dump(mode="json", exclude_unset=True, exclude=set(SERVE_ONLY)),
            "prompts": min(workload.num_prompts, len(workload.questions)),
            "max_tokens": workload.max_tokens,
            "repeats": workload.repeats,
            "json_schema": json.loads(workload.schema or "null"),
            "tools": json.loads(workload.tools or "null"),
        }
        served = [contender.label for contender in server.contenders(labels)]
        seed_fixes_text = server.settings.acceptance == Acceptance.SHARED_NOISE
        return cls(setup, served, server.simulated, seed_fixes_text=seed_fixes_text)

    def add_alone(self, waves: Sequence[Wave]) -> None:
        """Adds a lone peer's runs. It has had the same waves as the others, in the same order."""
        pairs = zip(self.waves or waves, waves, strict=True)
        self.waves = [replace(wave, runs=wave.runs | own.runs) for wave, own in pairs]
        self.ran_alone += waves[0].runs

    @property
    def times_prefill(self) -> bool:
        return not (self.reused_prompts or self.simulated)

    def results(self) -> Results:
        return Results(self.waves, self.served if self.seed_fixes_text else ())

    def unequal(self) -> list[Result]:
        """The server's rows with an answer that is not the reference's."""
        ours = (row for row in self.results().overall() if row.label in self.served)
        return [row for row in ours if row.equal_outputs not in (None, row.requests)]

    def warnings(self) -> Iterator[str]:
        if not self.complete:
            yield "The run was cut short. These figures are from the waves that every contender had finished."
        for name, cause in self.failed_peers.items():
            yield f"{name} is left out. {cause}"
        for label, rows in grouped(self.results().overall(), lambda row: row.label).items():
            if (cached := sum(row.cached_tokens for row in rows)) and not self.reused_prompts:
                yield f"{label.name} had {cached} prompt tokens in its cache, so its first tokens are not cold."
        for label, rows in grouped(self.unequal(), lambda row: row.label).items():
            count = sum(row.requests - (row.equal_outputs or 0) for row in rows)
            cause = "On the CPU kernels that is a bug." if label.is_exact else "Floating point does that at near-ties."
            yield f"{label.name} gave {count} answers that differ from the first of {self.served[0].name}. {cause}"


def as_json(report: Report) -> dict[str, Any]:
    results = report.results()
    overall = results.overall()
    lists: dict[str, Sequence[Any]] = {
        "results": [row for row in overall if row.condition.clients == 1],
        "tasks": results.by_task(),
        "concurrency": overall if any(row.condition.clients > 1 for row in overall) else [],
        "comparisons": list(results.comparisons()),
        "contexts": report.contexts,
        "second_turn": report.second_turn,
    }
    rows = {name: list(map(_flat, own)) for name, own in lists.items()} | {"runs": list(_runs(report.waves))}
    for row in chain.from_iterable(rows.values()):
        row["simulated"] = bool(report.simulated)  # Rows get copied out on their own.
    if not report.times_prefill:
        for row in chain.from_iterable(own for name, own in rows.items() if name != "second_turn"):
            row.update({name: None for name in row if name.startswith("first_token")})
    return {
        "format_version": FORMAT_VERSION,
        "simulated": report.simulated or None,
        "paused_share": report.paused_share if report.simulated else None,
        "complete": report.complete,
        "reused_prompts": report.reused_prompts,
        "ran_alone": [label.name for label in report.ran_alone],
        "failed_peers": report.failed_peers,
        **report.setup,
        "machine": {"cpu": cpu_name(), "cores": len(os.sched_getaffinity(0)), "instruction_sets": instruction_sets()},
        "versions": {package: version(package) for package in ("triton-ssd", "torch", "transformers", "numba")},
        "warnings": list(report.warnings()),
        **rows,
    }


def cpu_name() -> str:
    names = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    return next(names, platform.machine()).rpartition(": ")[2]


def _flat(row: Any) -> dict[str, Any]:
    fields = asdict(row)
    label = {"name": row.label.name, **fields.pop("label"), "overrides": dict(row.label.overrides)}
    del label["is_exact"]
    return label | dict(fields.pop("condition", {})) | fields


def _runs(waves: Sequence[Wave]) -> Iterator[dict[str, Any]]:
    for wave in waves:
        for label, runs in wave.runs.items():
            for job, run in zip(wave.jobs, runs, strict=True):
                tokens, seconds = decoding([run])
                yield {
                    "name": label.name,
                    "temperature": job.temperature,
                    "clients": len(wave.jobs),
                    "repeat": wave.repeat,
                    "prompt": job.seed,
                    "task": job.task,
                    "first_token_seconds": run.first_token_seconds,
                    "decode_tokens": tokens,
                    "decode_seconds": seconds,
                    "stats": asdict(run.stats) if run.stats else None,
                }
