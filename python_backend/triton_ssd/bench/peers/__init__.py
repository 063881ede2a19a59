"""Other ways to run the same target, timed in the same run. One that `--modes` can name is a line in `PEERS`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, Self

from triton_ssd.engines.choices import Dtype, EngineName

if TYPE_CHECKING:
    from triton_ssd.bench.measure import Contender
    from triton_ssd.bench.server import BenchServer

FLOAT_DTYPES = (Dtype.BFLOAT16, Dtype.FLOAT16, Dtype.FLOAT32)  # No peer has our int8 and int4.


class Peer(NamedTuple):
    # In this package, and imported only on request. It has a context manager
    # `contenders(server: BenchServer, config: PeerConfig) -> Iterator[Sequence[Contender]]`.
    module: str
    alone: bool = False  # It needs the GPUs to itself, so it loads only once the server and the other peers are gone.
    baseline_of: EngineName | None = None  # an engine whose `ar` is no fair baseline
    takes_lookahead: bool = False  # whether it loads once for each lookahead


# Those that run alone do so in this order. `trtllm` is last, since it keeps its GPUs for the rest of our process.
PEERS = {
    "gateway": Peer("openai"),
    "transformers": Peer("transformers"),
    "transformers-assisted": Peer("transformers"),
    "vllm": Peer("vllm", alone=True, baseline_of=EngineName.VLLM),
    "vllm-draft": Peer("vllm", alone=True, baseline_of=EngineName.VLLM, takes_lookahead=True),
    "trtllm": Peer("trtllm", alone=True, baseline_of=EngineName.TRTLLM),
}


@dataclass(frozen=True)
class PeerConfig:
    """Which peers to load, and how."""

    names: Sequence[str]
    dtypes: Sequence[Dtype] = ()  # Without any, they take the server's, or the nearest to it.
    lookahead: int | None = None  # None leaves it to the peer.
    clients: int = 1  # the most at once

    def beside_server(self) -> Self:
        return replace(self, names=[name for name in self.names if not PEERS[name].alone])

    def alone(self, lookaheads: Sequence[int | None]) -> Iterator[Self]:
        """A config for each time that a lone peer loads."""
        for name, peer in PEERS.items():
            if peer.alone and name in self.names:
                for lookahead in lookaheads if peer.takes_lookahead else [None]:
                    yield replace(self, names=[name], lookahead=lookahead)


@contextmanager
def loaded_peers(server: "BenchServer", config: PeerConfig) -> Iterator[list["Contender"]]:
    with ExitStack() as stack:
        peers: list[Contender] = []
        for module in dict.fromkeys(PEERS[name].module for name in config.names):
            own = replace(config, names=[name for name in config.names if PEERS[name].module == module])
            peers += stack.enter_context(import_module(f"{__name__}.{module}").contenders(server, own))
        yield peers
