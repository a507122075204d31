"""The index knows the disk cache's entries, finds a prompt among them, and picks which to evict."""

import heapq
from collections.abc import Iterable

from laneway_abi.processes.plans import EngineInfo
from laneway_daemon.disk_cache.entries import NAME_BYTES, NO_PARENT, Entry, state_name
from laneway_daemon.scheduler.job import Tokens
from laneway_daemon.scheduler.page_hashes import hash_pages

_SLACK = 1 / 64  # of the limit is freed beyond the need, since each eviction looks at every leaf


class DiskIndex:
    """This holds the entries as trees of prefixes, so that a shared prefix is there once.

    It does no I/O. Only a leaf is evicted, so a prompt loses its end first.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.size_bytes = limit_bytes, 0
        self.entries: dict[bytes, Entry] = {}
        self._leaves: dict[Entry, None] = {}

    def __contains__(self, entry: Entry) -> bool:
        return self.entries.get(entry.piece.name) is entry

    def load(self, found: Iterable[Entry]) -> list[Entry]:
        """Add the entries that were found on disk, and return those that lack their parents."""
        in_order = sorted(found, key=lambda entry: (entry.piece.length, entry.piece.is_state))
        orphans = []
        for entry in in_order:
            if entry.parent in self.entries or entry.parent == NO_PARENT:
                self.add(entry)
            else:
                orphans.append(entry)
        for entry in reversed(in_order):  # only the last file of a prompt is touched by a use
            if parent := self.entries.get(entry.parent):
                parent.used_s = max(parent.used_s, entry.used_s)
        return orphans

    def add(self, entry: Entry) -> None:
        """Add an entry, and count its size."""
        self.entries[entry.piece.name] = entry
        self.size_bytes += entry.size_bytes
        self._leaves[entry] = None
        if parent := self.entries.get(entry.parent):
            parent.children[entry] = None
            self._leaves.pop(parent, None)

    def resize(self, entry: Entry, size_bytes: int) -> None:
        """Correct an entry's size."""
        self.size_bytes += size_bytes - entry.size_bytes
        entry.size_bytes = size_bytes

    def remove(self, entry: Entry) -> list[Entry]:
        """Remove an entry if it is still here, with all that follow from it, and return them."""
        if entry not in self:
            return []
        if (parent := self.entries.get(entry.parent)) and entry in parent.children:
            del parent.children[entry]
            if not parent.children:
                self._leaves[parent] = None
        removed = [entry]
        for each in removed:
            removed += each.children
            del self.entries[each.piece.name]
            self._leaves.pop(each, None)
            self.size_bytes -= each.size_bytes
        return removed

    def evict(self, now_s: float, newcomer: Entry | None = None) -> list[Entry]:
        """If the entries are over the limit, remove the least valuable, and return them.

        None goes that is worth as much as a `newcomer`, so the rest may still be too large.
        """
        if self.size_bytes <= self.limit_bytes:
            return []
        heap = [(leaf.worth(now_s), turn, leaf) for turn, leaf in enumerate(self._leaves)]
        heapq.heapify(heap)
        evicted: list[Entry] = []
        while heap and self.size_bytes > self.limit_bytes * (1 - _SLACK):
            worth, turn, leaf = heapq.heappop(heap)
            if newcomer and worth >= newcomer.worth(now_s):
                break
            if leaf.is_written:
                evicted += self.remove(leaf)
                if (parent := self.entries.get(leaf.parent)) and not parent.children:
                    heapq.heappush(heap, (parent.worth(now_s), turn, parent))
        return evicted

    def find(self, info: EngineInfo, first_hash: bytes, tokens: Tokens) -> list[Entry]:
        """Return the entries that give the longest usable prefix of `tokens`, in order.

        If the engine's sequences have states, the last one is a state.
        """
        size = info.page_tokens
        pages: list[Entry] = []
        hashes = []
        for digest in hash_pages(first_hash, tokens, size):
            if not (page := self.entries.get(digest[:NAME_BYTES])) or not page.is_written:
                break
            pages.append(page)
            hashes.append(digest)
        if not info.state:
            return pages
        for count in range(len(pages), 0, -1):
            states = [
                state
                for state in pages[count - 1].children
                if state.piece.is_state and state.is_written and state.piece.length <= len(tokens)
            ]
            for state in sorted(states, key=lambda state: -state.piece.length):
                rest = tokens[count * size : state.piece.length]
                if state.piece.name == state_name(hashes[count - 1], rest):
                    return [*pages[:count], state]
        return []
