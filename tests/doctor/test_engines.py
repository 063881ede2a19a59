"""What `doctor` makes of engines that round, err, crash or hang."""

from dataclasses import replace

import psutil
import pytest

from tests.support import faulty
from tests.support.pipeline import plan
from triton_ssd.doctor.conformity import ModelUnderTest, run_checks
from triton_ssd.doctor.findings import Status
from triton_ssd.doctor.isolation import examine_engine
from triton_ssd.doctor.serving import compare
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.loading import load_decoder, load_draft
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd_client import Completion, Logprob, Stats


@pytest.fixture
def examine(tiny):
    """The findings, as they come, for a target made of the tiny model's decoder, as if it ran in that dtype."""

    def findings(make, dtype=Dtype.BFLOAT16, **capacity):
        exact = plan(tiny(num_hidden_layers=1))
        pretended = replace(exact.with_capacity(**capacity), engine=EngineName.TRANSFORMERS, dtype=dtype)
        model = ModelUnderTest("target", pretended, None, 1)
        return run_checks(model, model.trial(make(load_decoder(exact))), lambda name: None)

    return findings


def jittery(error):
    return lambda decoder: LocalTarget(faulty.Jittery(decoder, error))


def first_failure(findings):
    return next((finding for finding in findings if finding.status == Status.FAILED), None)


def test_rounding_is_counted_and_forgiven_only_where_the_dtype_has_it(examine):
    findings = list(examine(jittery(0.12)))
    assert first_failure(findings) is None
    assert int(findings[-1].detail.split()[0]) > 0
    assert "rejects at every place" in first_failure(examine(jittery(0.12), Dtype.FLOAT32)).subject


@pytest.mark.parametrize(
    ("make", "subject"),
    [
        (jittery(1.0), "rejects at every place"),
        (lambda decoder: LocalTarget(faulty.Mumbling(decoder, 0.1)), "near-ties"),
        (lambda decoder: LocalTarget(faulty.Myopic(decoder)), "rejects at every place"),
        (faulty.Credulous, "rejects at every place"),
        (faulty.Unsalted, "under the same salt"),
        (faulty.ShortSighted, "bans a bad word"),
    ],
    ids=["jittery", "mumbling", "myopic", "credulous", "unsalted", "short-sighted"],
)
def test_the_widest_tolerance_hides_no_fault(examine, make, subject):
    finding = first_failure(examine(make))
    assert subject in finding.subject
    assert "Meanwhile" in finding.remedy


def test_a_draft_gets_its_own_checks(tiny):
    model = ModelUnderTest("draft", plan(tiny(num_hidden_layers=1)), load_draft, 1)
    findings = list(run_checks(model, model.trial(model.load(model.plan)), lambda name: None))
    assert first_failure(findings) is None
    assert (Status.OK, "follows whichever tokens are committed") in [(f.status, f.subject) for f in findings]


def test_what_the_settings_leave_no_room_for_is_skipped(examine):
    findings = list(examine(LocalTarget, sequences=1, lookahead=1))
    assert first_failure(findings) is None
    assert (Status.SKIPPED, "it takes 2 sequences, and the engine has 1") in [(f.status, f.detail) for f in findings]


@pytest.mark.parametrize(
    ("load", "subject", "words", "remedy"),
    [
        (faulty.load_too_much, "loads", ["CUDA out of memory", "in load_too_much"], "--kv-memory"),
        (faulty.load_and_die, "loads", ["Killed", "the last words"], "--kv-memory"),
        (faulty.Raising, "copies a repeated pattern", ["an illegal access"], "--target-engine transformers"),
        (faulty.Hanging, "copies a repeated pattern", ["over 1 s"], "--target-timeout"),
    ],
    ids=["load", "death", "error", "hang"],
)
def test_a_broken_engine_is_reported_and_its_process_ends(tiny, load, subject, words, remedy):
    children = psutil.Process().children()
    model = ModelUnderTest("target", plan(tiny()), load, timeout=1 if load is faulty.Hanging else 100)
    (finding,) = (each for each in examine_engine(model) if each.status == Status.FAILED)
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
    plain = Completion("a", (1, 1), 1, "length", None, logprobs=(replace(top[0], top_logprobs=top),) * 2)
    answer = Completion("b", (1, second), 1, "length", Stats(1, drafted, accepted, 0, 0, 0.0, 0.0, 0.0))
    assert compare("sd", answer, plain, rounding, must_draft=True).status == status
