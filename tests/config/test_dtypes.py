"""`auto` on the transformers engine: float32 where it fits, and else the checkpoint's own 16 bits."""

import json
import shutil

import pytest

from tests.support.models import amend
from triton_ssd.backend.base import TritonModel
from triton_ssd.config import memory
from triton_ssd.config.context import choose_context
from triton_ssd.config.drafts import with_draft
from triton_ssd.config.plans import plan_models
from triton_ssd.config.repository import parameters
from triton_ssd.config.settings import Settings
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError

GB = 10**9
WEIGHTS = 3 * GB  # 12 GB in float32, beside the server's own 1.5


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    """The folder of a model that only `transformers` runs, and that counts as large."""
    monkeypatch.setattr(EnginePlan, "weight_bytes", property(lambda plan: int(WEIGHTS * plan.bytes_per_weight)))

    def folder(stored="bfloat16", family="gpt2"):
        copy = shutil.copytree(tiny(family), tmp_path / f"{family}-{stored}", dirs_exist_ok=True)
        return str(amend(copy / "config.json", dtype=stored))

    return folder


@pytest.fixture
def free(monkeypatch):
    return lambda gigabytes: monkeypatch.setattr(memory, "available_memory", lambda: int(gigabytes * GB))


def dtypes(settings):
    return [plan.dtype for plan in plan_models(settings)]


@pytest.mark.parametrize(
    ("stored", "gigabytes", "values", "expected"),
    [
        ("bfloat16", 14, {}, "float32"),
        ("bfloat16", 13, {}, "bfloat16"),
        ("float16", 13, {"max_context": 100}, "float16"),
        ("bfloat16", 14, {"kv_memory": "1GB"}, "bfloat16"),
        ("bfloat16", 13, {"dtype": "float32"}, "float32"),
        ("float32", 13, {}, "float32"),
    ],
)
def test_the_choice_holds_in_every_process_as_memory_shrinks(model, free, stored, gigabytes, values, expected):
    free(gigabytes)
    chosen, line = choose_context(Settings.parse({"target": model(stored), "draft": "ngram"} | values))
    assert ("runs in its own" in line) == (expected != "float32")
    free(1)
    assert dtypes(choose_context(Settings.parse(parameters(chosen)))[0]) == dtypes(chosen) == [expected]


@pytest.mark.parametrize(
    ("gigabytes", "expected"), [(26, ["float32"] * 2), (20, ["float32", "bfloat16"]), (14, ["bfloat16"] * 2)]
)
def test_the_draft_gives_way_first(model, free, gigabytes, expected):
    free(gigabytes)
    assert dtypes(choose_context(Settings.parse({"target": model(), "draft": model()}))[0]) == expected


@pytest.mark.parametrize(
    ("gigabytes", "expected"), [(20, ["float32", "int8"]), (14, ["float32"]), (13, ["bfloat16", "int8"])]
)
def test_a_default_draft_leaves_the_targets_dtype_as_it_is(model, free, monkeypatch, gigabytes, expected):
    monkeypatch.setattr("triton_ssd.config.drafts.family_draft", lambda _: model(family="llama"))
    free(gigabytes)
    assert dtypes(choose_context(with_draft(Settings.parse({"target": model()}), print))[0]) == expected


def test_a_refusal_names_what_the_smaller_dtype_needs(model, free):
    free(5)
    chosen, _ = choose_context(Settings.parse({"target": model(), "draft": "ngram"}))
    with pytest.raises(StartupError, match=r"bfloat16.* needs about 7\.5 GB"):
        memory.check_memory(chosen, plan_models(chosen))


@pytest.mark.parametrize("context", [{}, {"max-context": "100"}])
def test_the_models_of_an_exported_repository_keep_to_the_first_ones_choice(
    model, free, monkeypatch, tmp_path, context
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("triton_ssd.backend.base._log_to_triton", lambda _: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    values, loaded = {"target": model(), "draft": model()} | context, []
    config = json.dumps({"parameters": {key: {"string_value": value} for key, value in values.items()}})
    monkeypatch.setattr(TritonModel, "load", lambda _, settings: loaded.append(dtypes(settings)))
    models = [TritonModel(), TritonModel()]
    for each, name, gigabytes in zip(models, ("draft", "target"), (20, 14), strict=True):
        free(gigabytes)
        each.initialize({"model_name": name, "model_config": config})
    for each in models:
        each.finalize()
    assert loaded == [["float32", "bfloat16"]] * 2
