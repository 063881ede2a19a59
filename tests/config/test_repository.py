import re
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import triton_ssd
from triton_ssd.config.repository import _CALLEES, _STEPS, write_repository
from triton_ssd.config.settings import SERVE_ONLY, Settings


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {file.relative_to(folder): file.read_text() for file in files}


def parameters(folder, model):
    config = text_format.Parse((folder / model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    return {key: value.string_value for key, value in config.parameters.items()}


def test_the_checked_in_repository_is_an_export_of_the_defaults(tmp_path):
    write_repository(Settings(), tmp_path)
    assert contents(Path(__file__).parents[2] / "model_repository") == contents(tmp_path)


def test_every_setting_reaches_a_model_unless_it_is_for_serve_itself():
    passed_on = {name for model in (_STEPS | _CALLEES).values() for name in model.settings}
    assert passed_on == Settings.model_fields.keys() - set(SERVE_ONLY)


@pytest.mark.parametrize(("model", "reader"), [("orchestrator", "backend/orchestrator"), ("draft", "deploy/plans")])
def test_a_model_gets_every_setting_that_its_code_reads(model, reader):
    source = (Path(triton_ssd.__file__).parent / f"{reader}.py").read_text()
    read = set(re.findall(r"\bsettings\.(\w+)", source)) & Settings.model_fields.keys()
    assert "cache_capacity" in read
    assert read <= set((_STEPS | _CALLEES)[model].settings)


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
