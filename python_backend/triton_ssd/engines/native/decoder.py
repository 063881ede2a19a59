"""What the decoders for a CPU and for a GPU share: the pool of KV slots, and the contexts that draw on it."""

from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.layers import Footprint
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.native.resuming import ResumingContext
from triton_ssd.engines.native.snapshots import SnapshotPool
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.speculation.messages import KvUsage
from triton_ssd.speculation.paths import Tokens


def new_pool(footprint: Footprint, sizes: StoreSizes) -> SlotPool:
    return SnapshotPool(sizes, footprint.lookback) if footprint.recent else SlotPool(sizes.slots)


class PagedDecoder:
    runs_trees = True

    def __init__(self, arch: Architecture, pool: SlotPool) -> None:
        self.vocab_size, self.max_context = arch.vocab_size, arch.max_context
        self.pool = pool
        self.pass_seconds = 0.0

    def open(self, tokens: Tokens, salt: str = "") -> PagedContext:
        if isinstance(self.pool, SnapshotPool):
            return ResumingContext(self.pool, tokens, self.max_context, salt)
        return PagedContext(self.pool, tokens, self.max_context, salt)

    def usage(self) -> KvUsage:
        return self.pool.usage()
