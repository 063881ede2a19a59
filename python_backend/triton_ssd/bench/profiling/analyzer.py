"""Runs Model Analyzer on one study, and reads what it measured."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from triton_ssd.bench.profiling.program import Program, ProgramError, last_complaint
from triton_ssd.bench.profiling.studies import CONFIG
from triton_ssd.bench.profiling.tools import Tools
from triton_ssd.errors import StartupError
from triton_ssd.serve.health import State
from triton_ssd.serve.triton.supervisor import Supervisor

LOG = "model-analyzer.log"
_PERF_ANALYZER_LOG = "perf_analyzer_error.log"
_STEP = re.compile(rb"Profiling \S+_config_\S+: ")
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",  # The GPUs' memory is the server's.
    **dict.fromkeys(("no_proxy", "no_grpc_proxy"), "127.0.0.1"),
    "PYTHONUNBUFFERED": "1",
}


class Measurement(NamedTuple):
    name: str  # Model Analyzer's for the configuration, such as orchestrator_config_3
    clients: int
    mean_seconds: float  # from a request to its last token
    p99_seconds: float


@dataclass
class Analyzer:
    tools: Tools
    supervisor: Supervisor
    show: Callable[[str], None]
    _shown: str = ""

    def run(self, study: Path, steps: int) -> list[Measurement]:
        """Fails unless Model Analyzer makes `steps` measurements."""
        program, perf_analyzer = self.tools
        command: list[str | Path] = [program, "profile", "-f", CONFIG, "--perf-analyzer-path", perf_analyzer]
        try:
            Program(command, study / LOG, study, _VARIABLES).run(lambda: self._watch(study, steps))
        except ProgramError as error:
            raise _failure(study, str(error)) from error
        if len(measurements := _read(study)) != steps:  # It skips what fails, and still ends well.
            raise _failure(study, f"it made {len(measurements)} of {steps} measurements.")
        return measurements

    def _watch(self, study: Path, steps: int) -> None:
        if (health := self.supervisor.check()).state != State.READY:  # Requests would go on, without speculation.
            raise StartupError(f"Stopped profiling, because {health.reason}.", f"Model Analyzer's log: {study / LOG}")
        begun = len(_STEP.findall((study / LOG).read_bytes()))
        if (text := f"Model Analyzer, {study.name}: {max(begun, 1)} of {steps}") != self._shown:
            self.show(text)
            self._shown = text


def reports(study: Path) -> list[Path]:
    """The summary, then the details of the best. They are PDF where wkhtmltopdf is installed, and else HTML."""
    return [*study.glob("reports/summaries/*/*.*"), *sorted(study.glob("reports/detailed/*/*.*"))]


def _read(study: Path) -> list[Measurement]:
    with (study / "results" / "metrics-model-inference.csv").open(newline="") as file:
        return [
            Measurement(
                row["Model Config Path"],
                int(row["Concurrency"]),
                float(row["Avg Latency (ms)"]) / 1000,
                float(row["p99 Latency (ms)"]) / 1000,
            )
            for row in csv.DictReader(file)
        ]


def _failure(study: Path, cause: str) -> StartupError:
    if (log := study / _PERF_ANALYZER_LOG).exists():
        return StartupError(f"perf_analyzer failed: {last_complaint(log)}", f"Its log: {log}")
    return StartupError(f"Model Analyzer failed: {cause}", f"Its log: {study / LOG}")
