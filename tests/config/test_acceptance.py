import pytest

from triton_ssd.config.plans import plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"acceptance": "rejection", "target-engine": "trtllm"}, "trtllm engine lacks .* --acceptance rejection"),
        ({"acceptance": "Rejection", "draft-engine": "trtllm"}, "trtllm engine lacks .* --acceptance rejection"),
        ({"saguaro-c": "0.5"}, "Add --acceptance rejection"),
        ({"acceptance": "classic"}, r"Use shared-noise\|rejection"),
        *(({"acceptance": "rejection", "saguaro-c": c}, r"Use 0\.01\.\.1") for c in (0, "1.5", "nan", "0,5", True)),
    ],
)
def test_a_rule_that_cannot_work_is_refused_by_name(tiny, values, message):
    with pytest.raises(StartupError, match=message):
        plan_target(Settings.parse({"target": str(tiny()), "draft": str(tiny())} | values))
