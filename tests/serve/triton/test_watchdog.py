"""What counts as dead or hung, on a clock that the test moves."""

import threading
from types import SimpleNamespace

import pytest

from tests.support.commands import wait_until
from triton_ssd.backend.base import Heartbeat
from triton_ssd.config.settings import Settings
from triton_ssd.processes.shared_status import STATUS_VARIABLE, SharedStatus
from triton_ssd.serve.health import Health, State
from triton_ssd.serve.triton.watchdog import Watchdog

ESSENTIAL = ("target", "orchestrator", "preprocessing", "postprocessing")
READY = Health(State.READY)


class World:
    def __init__(self, draft="some/draft"):
        models = (*ESSENTIAL, "draft") if draft != "ngram" else ESSENTIAL
        self.stubs = {model: SimpleNamespace(alive=True, has_paused_worker=False) for model in models}
        self.shared_status, self.now, self.answers = SharedStatus(), 0, 0
        settings = Settings(draft=draft, draft_timeout=5, target_timeout=20)
        self.watchdog = Watchdog(settings, self.stubs, self.shared_status, lambda: self.answers, lambda: self.now)
        self.watchdog.check()

    def after(self, seconds, silent=()):
        for _ in range(seconds):
            self.now += 1
            self.answers += "Triton" not in silent
            for model in self.stubs.keys() - silent:
                self.shared_status.beat(model)
            health = self.watchdog.check()
        return health


def test_a_server_that_stops_before_the_first_check_has_not_lost_its_draft():
    world = World()
    assert not Watchdog(Settings(), world.stubs, world.shared_status, lambda: 0).draft_lost


@pytest.mark.parametrize("model", ESSENTIAL)
def test_a_death_is_a_failure_at_once(model):
    world = World()
    world.stubs[model].alive = False
    assert world.after(1) == Health(State.FAILED, f"the process of the {model} model died")


@pytest.mark.parametrize("name", [*ESSENTIAL, "Triton"])
def test_silence_is_a_failure_only_past_the_timeout_and_without_a_break(name):
    world = World()
    assert [world.after(20, [name]), world.after(1), world.after(20, [name])] == [READY] * 3
    health = world.after(1, [name])
    assert (health.state, name in health.reason, "hung for 20 s" in health.reason) == (State.FAILED, True, True)


def test_one_that_waits_for_a_hung_one_is_not_blamed():
    world = World()
    world.after(1, ["postprocessing"])
    assert "orchestrator" in world.after(20, ["postprocessing", "orchestrator"]).reason


def test_a_pause_of_the_whole_container_is_no_hang():
    world = World()
    world.now += 3600
    assert world.watchdog.check() == READY


def test_a_target_that_the_orchestrator_finds_down_is_a_failure():
    world = World()
    world.shared_status.target_down.set("CUDA error")
    assert world.after(1) == Health(State.FAILED, "the target model is down: CUDA error")


def test_a_failed_engine_is_a_failure_at_once_and_says_more_than_the_orchestrator():
    world = World()
    world.shared_status.target_down.set("a call failed")
    world.shared_status.target_failure.set("its worker died.\nIt was ended by SIGKILL.")
    assert world.after(1) == Health(State.FAILED, "the target model is down: its worker died")


def test_a_paused_worker_is_a_hang_although_its_idle_stub_beats():
    world = World()
    world.stubs["target"].has_paused_worker = True
    assert world.after(20) == READY
    assert world.after(1) == Health(State.FAILED, "the target model hung for 20 s (--target-timeout)")


def test_a_draft_is_lost_when_it_dies_hangs_or_keeps_failing():
    dead, hung, failing = World(), World(), World()
    dead.stubs["draft"].alive = False
    assert (dead.after(1).state, dead.watchdog.draft_lost) == (State.DEGRADED, True)
    assert (hung.after(5, ["draft"]), hung.watchdog.draft_lost) == (READY, False)
    assert (hung.after(1, ["draft"]).state, hung.watchdog.draft_lost) == (State.DEGRADED, True)
    assert (hung.after(1), hung.watchdog.draft_lost) == (READY, False)
    failing.shared_status.draft_down.set("out of memory")
    assert (failing.after(5).state, failing.watchdog.draft_lost) == (State.DEGRADED, False)
    assert (failing.after(1).state, failing.watchdog.draft_lost) == (State.DEGRADED, True)


def test_the_ngram_draft_has_no_process_to_miss():
    assert World(draft="ngram").after(100) == READY


def test_the_status_is_shared_and_holds_any_text(tmp_path, monkeypatch):
    ours = SharedStatus.create(tmp_path / "shared_status")
    monkeypatch.setenv(STATUS_VARIABLE, str(tmp_path / "shared_status"))
    SharedStatus.inherit().draft_down.set("\ud800\0" + "é" * 1000)
    assert ours.draft_down.get() == "?"
    SharedStatus.inherit().draft_down.set("a" + "é" * 1000)
    assert ours.draft_down.get().startswith("aé")


def test_a_model_stuck_in_a_call_stops_beating_and_a_busy_one_does_not():
    shared_status, ticks = SharedStatus(), threading.Semaphore(0)
    heartbeat = Heartbeat(shared_status, "target", before_beat=ticks.release)

    def wait_for_ticks(count):
        while ticks.acquire(blocking=False):
            pass
        assert all(ticks.acquire(timeout=60) for _ in range(count))

    wait_until(lambda: shared_status.beats("target"))
    with heartbeat.working():
        wait_for_ticks(3)
        stuck = shared_status.beats("target")
        wait_for_ticks(2)
        assert shared_status.beats("target") == stuck
    with heartbeat.working():  # the next call of a long queue
        wait_until(lambda: shared_status.beats("target") > stuck)
    heartbeat.stop()
