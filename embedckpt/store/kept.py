"""What was fetched from a bucket and will be wanted again, by this thread or by another."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from embedckpt.common.sizes import KIB, MIB


class Fetched:
    """Bytes that the first thread to want them fetches, while the others wait."""

    def __init__(self, size: int, fill: Callable[[NDArray[np.uint8]], None]) -> None:
        self.size = size
        self.data: NDArray[np.uint8] | None = None
        self._fill = fill
        self._turn = threading.Lock()

    def get(self) -> NDArray[np.uint8]:
        with self._turn:
            if self.data is None:
                self._fill(data := np.empty(self.size, np.uint8))
                self.data = data
            return self.data


class _Cache:
    ROOM = 12 * MIB

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._in_use: WeakValueDictionary[Hashable, Fetched] = WeakValueDictionary()
        self._recent: OrderedDict[Hashable, Fetched] = OrderedDict()
        self._size = 0
        self._thread = threading.local()

    def shared(self, key: Hashable, new: Fetched) -> Fetched:
        """What someone still refers to under this key, or else `new`."""
        with self._turn:
            return self._in_use.setdefault(key, new)

    def hold(self, large: Fetched) -> None:
        """Refer to it until this thread holds another; and if the thread ends first, until any other does."""
        self._thread.held = self._latest = large

    def kept(self, key: Hashable, new: Fetched) -> Fetched:
        """Likewise, and it stays until more recent ones need the room."""
        found = self.shared(key, new)
        with self._turn:
            if self._recent.pop(key, None) is None:
                self._size += found.size + KIB
            self._recent[key] = found
            while self._size > self.ROOM:
                self._size -= self._recent.popitem(last=False)[1].size + KIB
        return found


cache = _Cache()
