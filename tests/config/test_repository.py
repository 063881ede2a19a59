import re
from dataclasses import fields
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_ssd.backend import files
from triton_ssd.config import plans
from triton_ssd.config.repository import write_repository
from triton_ssd.config.settings import Settings, models_of
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.speculation.config import SpeculationConfig


def contents(folder):
    found = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(folder): file.read_text() for file in found}


def parameters(folder, model):
    config = text_format.Parse((folder / model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    return {key: value.string_value for key, value in config.parameters.items()}


def test_the_checked_in_repository_is_an_export_of_the_defaults(tmp_path):
    write_repository(Settings(), tmp_path)
    assert contents(Path(__file__).parents[2] / "model_repository") == contents(tmp_path)


def test_the_orchestrator_gets_every_setting_of_its_scheduler():
    names = {
        each.name for each in (*fields(SchedulerConfig), *fields(SpeculationConfig))
    } & Settings.model_fields.keys()
    assert "cache_capacity" in names
    assert all("orchestrator" in models_of(name) for name in names)


def test_both_models_with_a_tokenizer_get_every_setting_that_it_is_made_of():
    read = set(re.findall(r"\bsettings\.(\w+)", Path(files.__file__).read_text())) & Settings.model_fields.keys()
    assert "chat_template" in read
    assert all({"preprocessing", "orchestrator"} <= set(models_of(name)) for name in read)


def test_both_engines_get_every_setting_that_their_plans_read():
    source = Path(plans.__file__).read_text()
    read = set(re.findall(r"\bsettings\.(\w+)", source)) & Settings.model_fields.keys()
    assert "cache_capacity" in read
    assert all({"draft", "target"} <= set(models_of(name)) for name in read)


def test_any_model_can_choose_a_context_that_is_left_open(tmp_path):
    write_repository(Settings(max_context=None, dtype="int4"), tmp_path / "open")
    write_repository(Settings(max_context=300, dtype="int4"), tmp_path / "named")
    for model in ("preprocessing", "orchestrator", "draft"):
        assert parameters(tmp_path / "open", "target").items() <= parameters(tmp_path / "open", model).items()
    assert "dtype" not in parameters(tmp_path / "named", "preprocessing")
    assert parameters(tmp_path / "open", "postprocessing") == {}


def test_the_controls_reach_the_orchestrator(tmp_path):
    given = {"confidence": "0.25", "spread": "uniform", "fallback": "ngram", "long-match": "3", "cache-eviction": "lru"}
    write_repository(Settings.parse(given), tmp_path)
    assert given.items() <= parameters(tmp_path, "orchestrator").items()


def test_a_name_stays_text_in_the_config(tmp_path):
    name = 'a" } }\nbackend: "é\\'
    write_repository(Settings(target=name), tmp_path)
    assert parameters(tmp_path, "target")["target"] == name


def test_export_replaces_models_only_when_forced(command, tmp_path):
    assert command("export", "out", "--lookahead=3", "--draft-revision=v1").finish().process.returncode == 0
    assert parameters(tmp_path / "out", "orchestrator")["lookahead"] == "3"
    assert parameters(tmp_path / "out", "draft")["draft-revision"] == "v1"
    assert "--force" in command("export", "out").finish().error[1]
    command("export", "out", "--force", "--draft=ngram").finish()
    assert parameters(tmp_path / "out", "orchestrator")["draft"] == "ngram"
    assert not (tmp_path / "out" / "draft").exists()
