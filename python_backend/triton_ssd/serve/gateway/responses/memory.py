"""The output items of recent responses, for clients that send back only their ids."""

import threading
from collections import Counter, OrderedDict, defaultdict

import msgspec

from triton_ssd.serve.gateway.shapes import Json

MAX_BYTES = 2**25  # of all tenants together
_ENTRY_BYTES = 2**8  # about what an item costs beside its JSON


class ItemMemory:
    """A tenant finds only its own items. The one that holds the most gives way, so each keeps an equal share.

    Large bodies are read on a thread, and so there is a lock.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._items: dict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)  # the least recently used first
        self._sizes: Counter[str] = Counter()  # by tenant, as the items are
        self._max_bytes = max_bytes
        self._lock = threading.Lock()

    def keep(self, tenant: str, item: Json) -> None:
        """The item's id must be new."""
        data = msgspec.json.encode(item)
        with self._lock:
            self._items[tenant][item["id"]] = data
            self._sizes[tenant] += len(data) + _ENTRY_BYTES
            while self._sizes.total() > self._max_bytes:
                [(largest, _)] = self._sizes.most_common(1)
                _, forgotten = self._items[largest].popitem(last=False)
                self._sizes[largest] -= len(forgotten) + _ENTRY_BYTES
                if not self._items[largest]:
                    del self._items[largest], self._sizes[largest]

    def find(self, tenant: str, item_id: str) -> bytes | None:
        with self._lock:
            if data := self._items.get(tenant, OrderedDict()).get(item_id):
                self._items[tenant].move_to_end(item_id)
            return data
