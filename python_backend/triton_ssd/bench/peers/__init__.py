"""Other ways to run the same target, timed in the same run. One that `--modes` can name is a line in `PEERS`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton_ssd.bench.measure import Contender
    from triton_ssd.bench.server import BenchServer
    from triton_ssd.engines.choices import Dtype

# Each name's module in this package, imported only on request. It has a context manager
# `contenders(stage: BenchServer, wanted: Wanted) -> Iterator[Sequence[Contender]]`.
PEERS = {
    "gateway": "gateway",
    "transformers": "transformers",
    "transformers-assisted": "transformers",
    "trtllm": "trtllm",
}


@dataclass(frozen=True)
class Wanted:
    names: Sequence[str]
    dtypes: Sequence["Dtype"] = ()  # none: the server's, or the nearest


@contextmanager
def loaded_peers(stage: "BenchServer", wanted: Wanted) -> Iterator[list["Contender"]]:
    with ExitStack() as stack:
        peers: list[Contender] = []
        for module in dict.fromkeys(PEERS[name] for name in wanted.names):
            own = Wanted([name for name in wanted.names if PEERS[name] == module], wanted.dtypes)
            peers += stack.enter_context(import_module(f"{__name__}.{module}").contenders(stage, own))
        yield peers
