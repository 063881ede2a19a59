import pytest

from tests.support.vnni import SpeltOutVnni
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.engines.native.cpu.instructions import INSTRUCTION_SETS


@pytest.fixture(params=[*INSTRUCTION_SETS, "spelt-out-vnni"])
def instructions(request):
    if request.param in INSTRUCTION_SETS and request.param not in instruction_sets():
        pytest.skip(f"this CPU cannot run {request.param}")
    if request.param == "spelt-out-vnni" and "avx512-vnni" in instruction_sets():
        pytest.skip("this CPU runs the real instruction")
    return INSTRUCTION_SETS.get(request.param, SpeltOutVnni())


@pytest.fixture
def on_each_instruction_set(instructions, monkeypatch):
    """A model that is loaded now runs on it. So every CPU tries the rounding of both kinds of CPU."""
    monkeypatch.setitem(INSTRUCTION_SETS, instruction_sets()[0], instructions)
