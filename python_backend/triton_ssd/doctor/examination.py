"""The steps in their order. The cheap ones come first, and a step is skipped if what it builds on has failed."""

from collections.abc import Iterator
from dataclasses import replace

from triton_ssd.checkpoints.hub import download, is_folder_name
from triton_ssd.deploy.default_draft import with_draft
from triton_ssd.deploy.logs import LogLine
from triton_ssd.deploy.memory import check_memory, memory_needed
from triton_ssd.deploy.pair import check_pair
from triton_ssd.deploy.plans import plan_draft, plan_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.doctor.conformity import Patient
from triton_ssd.doctor.findings import Finding, Status, guarded
from triton_ssd.doctor.installation import machine, software
from triton_ssd.doctor.isolation import examine_engine, rehearse_trtllm
from triton_ssd.doctor.report import Report
from triton_ssd.doctor.serving import examine_server
from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.loading import load_draft, load_target
from triton_ssd.engines.preflight import check_loadable
from triton_ssd.text.chat_format import read_template


def examine(settings: Settings, report: Report, quick: bool, thorough: bool) -> None:
    report.section("Software", software(settings))
    report.section("Machine", machine(settings))
    patients: list[Patient] = []
    planned = report.section("Models", guarded("models", _plan(settings, thorough, patients)))
    if quick or not planned:
        reason = "--quick loads no weights" if planned else "the models cannot run as they are set"
        report.section("Engines and server", [Finding(Status.SKIPPED, "all checks", reason)])
        return
    for patient in patients:
        report.section(f"{patient.role.capitalize()}: {patient.plan}", guarded("loads", _engine(patient)))
    skipped = [Finding(Status.SKIPPED, "all checks", "mend the failures above first")]
    report.section("Server", skipped if report.failed else guarded("starts", examine_server(settings)))


def _plan(settings: Settings, thorough: bool, patients: list[Patient]) -> Iterator[Finding]:
    """Fills `patients`. It downloads no weights."""
    lines: list[LogLine] = []
    settings = with_draft(settings, lines.append, weights=False)
    yield from (Finding(Status.WARNING, "draft", line.text) for line in lines)
    patients.append(Patient("target", plan_target(settings), load_target, settings.target_timeout, thorough))
    if draft := plan_draft(settings):
        patients.append(Patient("draft", draft, load_draft, settings.draft_timeout, thorough))
    for patient in patients:
        yield from guarded(patient.role, _description(patient))
    yield from guarded("pair", _pair(settings))
    yield from guarded("chat template", _chat_template(settings))
    yield from guarded("memory", _memory(patients))
    for patient in patients:
        if patient.plan.engine == EngineName.TRTLLM:
            yield from rehearse_trtllm(patient)


def _description(patient: Patient) -> Iterator[Finding]:
    plan, checkpoint = patient.plan, patient.plan.checkpoint
    check_loadable(plan)
    commit = "" if is_folder_name(checkpoint.name) else f" at {checkpoint.folder.name:.12}"
    pending = sum(size for _, size in checkpoint.pending)
    parts = [
        f"{plan}{commit}",
        checkpoint.config["model_type"],
        f"{checkpoint.weight_bytes / 1e9:.2f} GB of weights",
        f"a context of {plan.max_context}",
        f"KV for {'at least ' if plan.placement.gpus else ''}{plan.capacity.kv_tokens} tokens",
    ]
    yield Finding(Status.OK, patient.role, ", ".join(parts + [f"{pending / 1e9:.2f} GB to download"] * bool(pending)))
    if plan.obstacle:
        yield Finding(Status.WARNING, patient.role, f"it runs on a slower engine, because {plan.obstacle}")


def _pair(settings: Settings) -> Iterator[Finding]:
    check_pair(settings)
    yield Finding(Status.OK, "pair", "no token id differs" if settings.draft_model else "ngram suits any target")


def _chat_template(settings: Settings) -> Iterator[Finding]:
    if read_template(settings.chat_template):
        yield Finding(Status.OK, "chat template", f"{settings.chat_template} can be read")


def _memory(patients: list[Patient]) -> Iterator[Finding]:
    plans = [patient.plan for patient in patients]
    check_memory(plans)
    apart = ", apart from that of the GPUs" if any(plan.placement.gpus for plan in plans) else ""
    yield Finding(Status.OK, "memory", f"the server needs about {memory_needed(plans) / 1e9:.1f} GB{apart}")


def _engine(patient: Patient) -> Iterator[Finding]:
    plan = replace(patient.plan, checkpoint=download(patient.plan.checkpoint))
    yield from examine_engine(replace(patient, plan=plan))
