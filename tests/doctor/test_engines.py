"""What `doctor` makes of engines that round, err, crash or hang."""

from dataclasses import replace

import psutil
import pytest

from tests.support import faulty
from tests.support.pipeline import decoder, plan
from triton_ssd.doctor.conformity import Patient, run_checks
from triton_ssd.doctor.findings import Status
from triton_ssd.doctor.isolation import examine_engine
from triton_ssd.doctor.serving import compare
from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.loading import load_target
from triton_ssd.engines.local import LocalTarget
from triton_ssd.speculation.messages import Mode
from triton_ssd_client import Completion, Logprob, Stats


@pytest.fixture
def examined(tiny):
    """The findings for a target made of the tiny model's decoder, by subject, as if it ran in that dtype."""

    def examine(make, dtype=Dtype.BFLOAT16, **capacity):
        exact = plan(tiny())
        patient = Patient("target", replace(exact, dtype=dtype, capacity=replace(exact.capacity, **capacity)), None, 1)
        findings = run_checks(patient, patient.trial(make(decoder(tiny()))), lambda name: None)
        return {finding.subject: finding for finding in findings}

    return examine


def failed(findings):
    assert all(finding.remedy for finding in findings.values() if finding.status == Status.FAILED)
    return " | ".join(subject for subject, finding in findings.items() if finding.status == Status.FAILED)


def test_rounding_is_counted_and_forgiven_only_where_the_dtype_has_it(examined):
    def rounding(inner):
        return LocalTarget(faulty.Jittery(inner, 0.12))

    findings = examined(rounding)
    assert not failed(findings)
    assert int(findings["near-ties"].detail.split()[0]) > 0
    assert "rejects at every place" in failed(examined(rounding, Dtype.FLOAT32))


@pytest.mark.parametrize(
    ("make", "subject"),
    [
        (lambda inner: LocalTarget(faulty.Jittery(inner, 1.0)), "rejects at every place"),
        (lambda inner: LocalTarget(faulty.Myopic(inner)), "rejects at every place"),
        (faulty.Credulous, "rejects at every place"),
        (faulty.Unsalted, "under the same salt"),
        (faulty.ShortSighted, "bans a bad word"),
    ],
    ids=["jittery", "myopic", "credulous", "unsalted", "short-sighted"],
)
def test_the_widest_tolerance_hides_no_fault(examined, make, subject):
    assert subject in failed(examined(make))


def test_what_the_settings_leave_no_room_for_is_skipped(examined):
    findings = examined(LocalTarget, sequences=1, lookahead=1)
    assert not failed(findings)
    skipped = findings["keeps sequences apart as they join and leave a batch"]
    assert (skipped.status, skipped.detail) == (Status.SKIPPED, "it takes 2 sequences, and the engine has 1")


def test_too_many_near_ties_are_a_failure(tiny):
    patient = Patient("target", replace(plan(tiny()), dtype=Dtype.BFLOAT16), load_target, 1)
    trial = patient.trial(LocalTarget(faulty.Jittery(decoder(tiny()), 0.0)))
    trial.compared = trial.near_ties = 100
    *_, last = run_checks(patient, trial, lambda name: None)
    assert (last.subject, last.status) == ("near-ties", Status.FAILED)


@pytest.mark.parametrize(
    ("load", "subject", "words", "remedy"),
    [
        (faulty.load_too_much, "loads", ["CUDA out of memory", "in load_too_much"], "--kv-memory"),
        (faulty.load_and_die, "loads", ["Killed", "the last words"], "--kv-memory"),
        (faulty.Raising, "copies a repeated pattern", ["an illegal access"], "--target-engine transformers"),
        (faulty.Hanging, "copies a repeated pattern", ["over 2 s"], "--target-timeout"),
    ],
    ids=["load", "death", "error", "hang"],
)
def test_a_broken_engine_is_reported_and_its_process_ends(tiny, load, subject, words, remedy):
    children = psutil.Process().children()
    patient = Patient("target", plan(tiny()), load, timeout=2 if load is faulty.Hanging else 100)
    (finding,) = (each for each in examine_engine(patient) if each.status == Status.FAILED)
    assert finding.subject == subject
    assert all(word in finding.detail for word in words)
    assert remedy in finding.remedy
    assert set(psutil.Process().children()) <= set(children)


@pytest.mark.parametrize(
    ("second", "rounding", "drafted", "accepted", "status"),
    [
        (1, 0.0, 4, 2, Status.OK),
        (2, 0.5, 4, 2, Status.OK),
        (2, 0.0, 4, 2, Status.FAILED),
        (3, 0.5, 4, 2, Status.FAILED),
        (9, 0.5, 4, 2, Status.FAILED),
        (1, 0.0, 4, 0, Status.WARNING),
        (1, 0.0, 0, 0, Status.FAILED),
    ],
)
def test_a_mode_must_give_the_text_of_ar_with_the_drafts_help(second, rounding, drafted, accepted, status):
    top = tuple(Logprob(token, "", b"", value) for token, value in {1: -1.0, 2: -1.1, 3: -3.0}.items())
    plain = Completion("a", (1, 1), 1, logprobs=(replace(top[0], top_logprobs=top),) * 2)
    answer = Completion("b", (1, second), 1, stats=Stats(1, drafted, accepted, 0, 0, 0.0, 0.0, 0.0))
    assert compare(Mode.SD, answer, plain, rounding, has_draft=True).status == status
