"""The prefix cache finds the sequence that shares most with a prompt, and picks which to evict.

Every full page of a sequence has a hash, which covers its tokens and the hash of the page before.
So one hash names a whole prefix. The chain starts from the engine's fingerprint and the cache
domain, which is why two owners never find each other's prefixes.
"""

import hashlib
import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from laneway_abi.processes.plans import EngineInfo
from laneway_abi.protocol.options import Priority
from laneway_daemon.scheduler.job import Tokens, common_prefix
from laneway_daemon.scheduler.page_accounts import KVSequence

# How much it matters that a request of each priority does not compute its prefix again.
_PRIORITY_WEIGHTS: dict[Priority, int] = {"interactive": 64, "normal": 8, "background": 1}
_WORTH_COPYING = 1 / 50  # of a sequence, on an engine whose forks copy all of it before they cut


@dataclass(eq=False, slots=True)
class _Entry:
    """An entry holds what the cache knows about one sequence."""

    sequence: KVSequence
    hashes: list[bytes]  # hashes[n] names its first n pages
    shared_pages: int = 0  # how many of those pages some other sequence has too
    weight: int = 0  # of the highest priority that it has served
    released_at: int = 0  # on the cache's clock


class PrefixCache:
    """A prefix cache indexes one worker's sequences by their prefixes.

    It has no I/O, and changes no sequence. A sequence that is in a lane can be found but not
    evicted. Once released, it is idle, and is worth the work of computing again what it alone
    holds, times the weight of its priority, divided by its age. The clock for that age advances
    once for each release.
    """

    def __init__(self, info: EngineInfo) -> None:
        self._info, self._page_tokens = info, info.page_tokens
        self._least_share = 1 if not info.can_cut else 0 if info.forks_share else _WORTH_COPYING
        self._entries: dict[KVSequence, _Entry] = {}
        self._idle: dict[KVSequence, _Entry] = {}
        self._holders: dict[bytes, dict[_Entry, None]] = {}  # the entries that have each prefix
        self._clock = 0

    def __len__(self) -> int:
        return len(self._entries)

    def is_idle(self, sequence: KVSequence) -> bool:
        """Return whether a sequence is in no lane, and so may be evicted or taken over."""
        return sequence in self._idle

    def longest_prefix(self, tokens: Tokens, domain: str) -> tuple[KVSequence | None, int]:
        """Return the sequence from which the most of `tokens` can be reused, and how many."""
        hashes = [self._first_hash(domain)]
        for digest in self._hash_pages(hashes[0], tokens):
            if digest not in self._holders:
                break
            hashes.append(digest)
        for matches in self._matches(hashes, tokens):
            best, longest = None, 0
            for entry, shared in matches:
                if shared > longest and shared >= self._least_share * len(entry.sequence.tokens):
                    best, longest = entry.sequence, shared
            if best:
                return best, longest
        return None, 0

    def add(self, sequence: KVSequence, domain: str) -> None:
        """Index a new sequence, which is in a lane."""
        entry = self._entries[sequence] = _Entry(sequence, [])
        self._push_hash(entry, self._first_hash(domain))
        self.update(sequence)

    def update(self, sequence: KVSequence) -> None:
        """Bring the index up to date after a sequence has grown or has been cut."""
        entry, size = self._entries[sequence], self._page_tokens
        indexed, full = len(entry.hashes) - 1, len(sequence.tokens) // size
        for _ in range(full, indexed):
            self._pop_hash(entry)
        if indexed < full:
            for digest in self._hash_pages(entry.hashes[-1], sequence.tokens[indexed * size :]):
                self._push_hash(entry, digest)

    def claim(self, sequence: KVSequence) -> None:
        """Record that a lane has taken over an idle sequence."""
        del self._idle[sequence]

    def release(self, sequence: KVSequence, priority: Priority) -> list[KVSequence]:
        """Record that a sequence has left its lane. Return the idle ones that it replaces."""
        entry, length = self._entries[sequence], len(sequence.tokens)
        redundant = [
            other.sequence
            for matches in self._matches(entry.hashes, sequence.tokens)
            for other, shared in matches
            if shared == len(other.sequence.tokens)
            and shared >= self._least_share * length
            and other.sequence in self._idle
        ]
        self._clock += 1
        entry.weight = max(entry.weight, _PRIORITY_WEIGHTS[priority])
        entry.released_at = self._clock
        self._idle[sequence] = entry
        return redundant

    def remove(self, sequence: KVSequence) -> None:
        """Forget an idle sequence. Another that is mostly the same inherits its priority."""
        entry = self._entries.pop(sequence)
        del self._idle[sequence]
        if pages := entry.shared_pages:
            relatives = (e for e in self._holders[entry.hashes[pages]] if e is not entry)
            heir = min(relatives, key=lambda relative: len(relative.hashes))
            if 2 * pages >= len(heir.hashes) - 1:
                heir.weight = max(heir.weight, entry.weight)
        while entry.hashes:
            self._pop_hash(entry)

    def eviction_order(
        self, awaited: Collection[KVSequence], *, per_page: bool
    ) -> Iterator[KVSequence]:
        """Yield the idle sequences, least worth first. The caller may evict each as it comes.

        Those in `awaited` will soon be needed again, so they come last. With `per_page`, worth is
        divided by the number of pages that an eviction would free.
        """
        heap = [
            (sequence in awaited, self._worth(entry, per_page), entry.released_at, entry)
            for sequence, entry in self._idle.items()
        ]
        heapq.heapify(heap)
        while heap:
            is_awaited, worth, released_at, entry = heapq.heappop(heap)
            # An eviction may have left this one as the last holder of a prefix.
            if (now := self._worth(entry, per_page)) > worth:
                heapq.heappush(heap, (is_awaited, now, released_at, entry))
            else:
                yield entry.sequence

    def audit(self) -> None:
        """Raise if the index differs from the one that its sequences' tokens would give."""
        holders: dict[bytes, set[_Entry]] = {}
        for sequence, entry in self._entries.items():
            if entry.hashes[1:] != list(self._hash_pages(entry.hashes[0], sequence.tokens)):
                raise AssertionError(f"sequence {sequence.number} is indexed under other tokens")
            for digest in entry.hashes:
                holders.setdefault(digest, set()).add(entry)
        if holders != {digest: set(entries) for digest, entries in self._holders.items()}:
            raise AssertionError("the prefix cache lists the wrong holders for a prefix")
        for sequence, entry in self._entries.items():
            if entry.shared_pages != sum(len(holders[h]) > 1 for h in entry.hashes[1:]):
                raise AssertionError(f"sequence {sequence.number} miscounts its shared pages")

    def _worth(self, entry: _Entry, per_page: bool) -> float:
        """Return what it is worth to keep an idle sequence, in all or for each page."""
        info, sequence = self._info, entry.sequence
        # On an engine that cannot cut, no other sequence can stand in for a part of this one.
        start = entry.shared_pages * self._page_tokens if info.can_cut else 0
        end = len(sequence.tokens)
        worth = (end - start) * (1 + (start + end) / 2 / info.attention_parity) * entry.weight
        if per_page:
            worth /= max(1, len(sequence.pages) - entry.shared_pages * info.forks_share)
        return worth / (self._clock - entry.released_at + 1)

    def _matches(self, hashes: list[bytes], tokens: Tokens) -> Iterator[list[tuple[_Entry, int]]]:
        """Yield a domain's entries, each with the number of `tokens` that it shares.

        They come in groups that leave `hashes` at the same page, the deepest group first.
        """
        deeper: dict[_Entry, None] = {}
        for pages in reversed(range(len(hashes))):
            holders = self._holders.get(hashes[pages], {})
            if len(holders) > len(deeper):
                page = slice(pages * self._page_tokens, (pages + 1) * self._page_tokens)
                wanted = tokens[page]
                yield [
                    (entry, page.start + common_prefix(entry.sequence.tokens[page], wanted))
                    for entry in holders
                    if entry not in deeper
                ]
            deeper = holders

    def _first_hash(self, domain: str) -> bytes:
        """Return the hash of the empty prefix in a cache domain."""
        return hashlib.sha256(f"{self._info.fingerprint} {domain}".encode()).digest()

    def _hash_pages(self, digest: bytes, tokens: Tokens) -> Iterator[bytes]:
        """Yield the hash of each full page of `tokens`, chained on from `digest`."""
        size = self._page_tokens
        for start in range(0, len(tokens) - size + 1, size):
            digest = hashlib.sha256(digest + tokens[start : start + size].tobytes()).digest()
            yield digest

    def _push_hash(self, entry: _Entry, digest: bytes) -> None:
        """Index an entry under the hash of its next page."""
        others = self._holders.setdefault(digest, {})
        _count_shared_page(entry, others, +1)
        others[entry] = None
        entry.hashes.append(digest)

    def _pop_hash(self, entry: _Entry) -> None:
        """Take an entry's last page out of the index."""
        digest = entry.hashes.pop()
        others = self._holders[digest]
        del others[entry]
        _count_shared_page(entry, others, -1)
        if not others:
            del self._holders[digest]


def _count_shared_page(entry: _Entry, others: dict[_Entry, None], change: int) -> None:
    """Update `shared_pages` as an entry joins or leaves the `others` that hold its next page."""
    if others and entry.hashes:  # the first hash stands for no page
        entry.shared_pages += change
        if len(others) == 1:
            next(iter(others)).shared_pages += change
