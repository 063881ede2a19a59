"""The server as a sweep needs it: Model Analyzer reloads the orchestrator, while draft and target stay loaded."""

from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from triton_ssd.deploy.ports import on_private_ports
from triton_ssd.deploy.settings import Settings
from triton_ssd.profiling.plan import Plan, Variant
from triton_ssd.speculation.config import Mode

TRITON_FLAGS = ("--model-control-mode=explicit", "--load-model=*")


def server_settings(settings: Settings, plan: Plan) -> Settings:
    """Draft and target size their memory by the lookahead, so they get the longest."""
    return on_private_ports(settings).model_copy(update={"lookahead": plan.longest_lookahead})


def set_variant(variant: Variant, repository: Path) -> None:
    file = repository / "orchestrator" / "config.pbtxt"
    config = _read(file)
    for name, value in variant.parameters.items():
        config.parameters[name].string_value = value
    file.write_text(text_format.MessageToString(config), encoding="utf-8")


def read_variant(file: Path) -> Variant:
    """Of a config.pbtxt that came from `set_variant`."""
    mode, lookahead, branches = (_read(file).parameters[name].string_value for name in Variant._fields)
    return Variant(Mode(mode), int(lookahead), int(branches) if mode == Mode.SSD else None)


def _read(file: Path) -> model_config_pb2.ModelConfig:
    # Model Analyzer's tritonclient may be later than ours.
    return text_format.Parse(file.read_bytes(), model_config_pb2.ModelConfig(), allow_unknown_field=True)
