"""The output items of recent responses, for clients that send back only their ids."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

import msgspec

from triton_ssd.serve.gateway.shapes import Json

MAX_BYTES = 2**25  # of all tenants together
_ENTRY_BYTES = 2**8  # about what an item costs beside its JSON


@dataclass
class _Shelf:
    items: OrderedDict[str, bytes] = field(default_factory=OrderedDict)  # the least recently used first
    size: int = 0


class ItemMemory:
    """A tenant finds only its own items. The one that holds the most gives way, so each keeps an equal share.

    Large bodies are read on a thread, and so there is a lock.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._shelves: dict[str, _Shelf] = {}
        self._max_bytes, self._size = max_bytes, 0
        self._lock = threading.Lock()

    def keep(self, tenant: str, item: Json) -> None:
        """The item's id must be new."""
        data = msgspec.json.encode(item)
        with self._lock:
            shelf = self._shelves.setdefault(tenant, _Shelf())
            shelf.items[item["id"]] = data
            shelf.size += len(data) + _ENTRY_BYTES
            self._size += len(data) + _ENTRY_BYTES
            while self._size > self._max_bytes:
                self._forget_one()

    def find(self, tenant: str, item_id: str) -> bytes | None:
        """The item's JSON."""
        with self._lock:
            shelf = self._shelves.get(tenant)
            if not shelf or item_id not in shelf.items:
                return None
            shelf.items.move_to_end(item_id)
            return shelf.items[item_id]

    def _forget_one(self) -> None:
        tenant, shelf = max(self._shelves.items(), key=lambda entry: entry[1].size)
        _, data = shelf.items.popitem(last=False)
        shelf.size -= len(data) + _ENTRY_BYTES
        self._size -= len(data) + _ENTRY_BYTES
        if not shelf.items:
            del self._shelves[tenant]
