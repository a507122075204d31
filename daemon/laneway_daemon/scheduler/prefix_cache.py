"""The prefix cache finds the sequence that shares most with a prompt, and picks which to evict.

It indexes every sequence under the hashes of its pages.
"""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile

from laneway_abi.processes.plans import EngineInfo
from laneway_abi.protocol.options import Priority
from laneway_daemon.scheduler.job import Job, Tokens, common_prefix
from laneway_daemon.scheduler.page_accounts import KVSequence
from laneway_daemon.scheduler.page_hashes import first_hash, hash_pages

# How much it matters that a request of each priority does not compute its prefix again.
PRIORITY_WEIGHTS: dict[Priority, int] = {"interactive": 64, "normal": 8, "background": 1}
_WORTH_COPYING = 1 / 50  # of a sequence, on an engine whose forks copy all of it before they cut


@dataclass(eq=False, slots=True)
class _Entry:
    """This is `PrefixCache`'s record of one sequence: its page hashes and its eviction weight."""

    sequence: KVSequence
    hashes: list[bytes]  # hashes[n] names its first n pages
    shared_pages: int = 0  # how many of those pages some other sequence has too
    weight: int = 0  # of the highest priority that it has served
    released_at: int = 0  # on the cache's clock
    # Where sequences have states, this is the checkpoint from which it could be computed again.
    base: "_Entry | None" = None
    chance: float = 1.0  # that a prompt will want it, which scales its worth


class PrefixCache:
    """This index finds which of a worker's sequences shares the longest prefix with a prompt.

    `LaneTable` keeps it up to date, and does the evicting. Only an idle sequence, one in no lane,
    is offered for eviction. Its worth is the work of recomputing what it alone holds, times a
    weight for its priority, divided by its age, which is counted in calls of `release`.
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

    @property
    def idle(self) -> Collection[KVSequence]:
        """Return the sequences that are in no lane."""
        return self._idle.keys()

    def hashes(self, sequence: KVSequence) -> list[bytes]:
        """Return a sequence's hashes, of which the one at index n names its first n pages."""
        return self._entries[sequence].hashes

    def longest_prefix(self, tokens: Tokens, domain: str) -> tuple[KVSequence | None, int]:
        """Return the sequence from which the most of `tokens` can be reused, and how many.

        Only sequences that were added under the same `domain` are searched. Return `(None, 0)` if
        none is worth reusing.
        """
        for matches in self._matches(self._known_hashes(tokens, domain), tokens):
            best, longest = None, 0
            for entry, shared in matches:
                if shared > longest and shared >= self._least_share * len(entry.sequence.tokens):
                    best, longest = entry.sequence, shared
            if best:
                return best, longest
        return None, 0

    def parting(self, tokens: Tokens, domain: str) -> int:
        """Return the most of `tokens` that any sequence starts with, reusable or not."""
        matches = next(self._matches(self._known_hashes(tokens, domain), tokens), ())
        return max((shared for _, shared in matches), default=0)

    def record_fork(self, source: KVSequence, sequence: KVSequence) -> None:
        """Record that a new `sequence` goes on from `source`, which counts as a use of that."""
        base = self._entries[source]
        self._entries[sequence].base = base if source in self._idle else base.base
        base.released_at, base.chance = self._clock, 1.0

    def with_bases(self, sequence: KVSequence) -> Iterator[KVSequence]:
        """Yield a sequence, and all the checkpoints from which it goes on."""
        entry: _Entry | None = self._entries[sequence]
        while entry:
            yield entry.sequence
            entry = entry.base

    def worth_less_than_checkpoint(
        self, sequence: KVSequence, of: KVSequence, job: Job, chance: float, *, per_page: bool
    ) -> bool:
        """Return whether an idle sequence is worth less than what `add_checkpoint` would add."""
        weight, base = PRIORITY_WEIGHTS[job.priority], self._entries[of].base
        checkpoint = _Entry(of, [], len(of.pages), weight, self._clock, base, chance)
        return self._worth(self._entries[sequence], per_page) < self._worth(checkpoint, per_page)

    def add_checkpoint(
        self, checkpoint: KVSequence, of: KVSequence, job: Job, chance: float
    ) -> list[KVSequence]:
        """Index an idle copy of the sequence `of`, which is in `job`'s lane, and goes on from it.

        `chance` scales its worth until it is used. Return the sequences that it makes redundant, as
        `release` does.
        """
        self.add(checkpoint, job.cache_domain)
        entry, running = self._entries[checkpoint], self._entries[of]
        entry.base, running.base = running.base, entry
        entry.chance = chance
        return self._make_idle(checkpoint, job.priority)

    def add(self, sequence: KVSequence, domain: str) -> None:
        """Index a new sequence under `domain`. It cannot be evicted until it is released."""
        entry = self._entries[sequence] = _Entry(sequence, [])
        self._push_hash(entry, first_hash(self._info, domain))
        self.update(sequence)

    def update(self, sequence: KVSequence) -> None:
        """Bring the index up to date after a sequence has grown or has been cut."""
        entry, size = self._entries[sequence], self._page_tokens
        indexed, full = len(entry.hashes) - 1, len(sequence.tokens) // size
        for _ in range(full, indexed):
            self._pop_hash(entry)
        if indexed < full:
            for digest in hash_pages(entry.hashes[-1], sequence.tokens[indexed * size :], size):
                self._push_hash(entry, digest)

    def claim(self, sequence: KVSequence) -> None:
        """Mark an idle sequence as being in a lane again, so that it cannot be evicted."""
        entry = self._idle.pop(sequence)
        self._replace_base(entry, entry.base)

    def release(self, sequence: KVSequence, priority: Priority) -> list[KVSequence]:
        """Mark a sequence that has left its lane as idle, so that it may be evicted.

        Return the other idle sequences that it makes redundant, because they are prefixes of it.
        The caller drops those.
        """
        self._clock += 1
        return self._make_idle(sequence, priority)

    def _make_idle(self, sequence: KVSequence, priority: Priority) -> list[KVSequence]:
        """Do as `release` says, without ageing the other sequences."""
        entry, length = self._entries[sequence], len(sequence.tokens)
        redundant = [
            other.sequence
            for matches in self._matches(entry.hashes, sequence.tokens)
            for other, shared in matches
            if shared == len(other.sequence.tokens)
            and shared >= self._least_share * length
            and other.sequence in self._idle
        ]
        for other in redundant:
            entry.chance = max(entry.chance, self._entries[other].chance)
            self._replace_base(self._entries[other], entry)
        entry.weight = max(entry.weight, PRIORITY_WEIGHTS[priority])
        entry.released_at = self._clock
        self._idle[sequence] = entry
        return redundant

    def remove(self, sequence: KVSequence) -> None:
        """Take an idle sequence out of the index.

        The shortest sequence that has all its shared pages inherits its priority weight, if those
        pages are at least half of that sequence.
        """
        entry = self._entries.pop(sequence)
        del self._idle[sequence]
        if pages := entry.shared_pages:
            relatives = (e for e in self._holders[entry.hashes[pages]] if e is not entry)
            heir = min(relatives, key=lambda relative: len(relative.hashes))
            if 2 * pages >= len(heir.hashes) - 1:
                heir.weight = max(heir.weight, entry.weight)
        while entry.hashes:
            self._pop_hash(entry)
        self._replace_base(entry, entry.base)

    def eviction_order(
        self, awaited: Collection[KVSequence], *, per_page: bool
    ) -> Iterator[KVSequence]:
        """Yield the idle sequences, least worth first. The caller may evict each as it comes.

        Those in `awaited` will soon be needed again, so they come last. With `per_page`, worth is
        divided by the number of pages that an eviction would free.
        """
        heap = [
            (sequence in awaited, self._worth(entry, per_page), turn, entry)
            for turn, (sequence, entry) in enumerate(self._idle.items())
        ]
        heapq.heapify(heap)
        while heap:
            is_awaited, worth, turn, entry = heapq.heappop(heap)
            # An eviction may have left this one as the last holder of a prefix.
            if (now := self._worth(entry, per_page)) > worth:
                heapq.heappush(heap, (is_awaited, now, turn, entry))
            else:
                yield entry.sequence

    def audit(self) -> None:
        """Raise AssertionError if the index differs from one rebuilt from the tokens."""
        holders: dict[bytes, set[_Entry]] = {}
        for sequence, entry in self._entries.items():
            first, *hashes = entry.hashes
            if hashes != list(hash_pages(first, sequence.tokens, self._page_tokens)):
                raise AssertionError(f"sequence {sequence.number} is indexed under other tokens")
            for digest in entry.hashes:
                holders.setdefault(digest, set()).add(entry)
        if holders != {digest: set(entries) for digest, entries in self._holders.items()}:
            raise AssertionError("the prefix cache lists the wrong holders for a prefix")
        for sequence, entry in self._entries.items():
            if entry.shared_pages != sum(len(holders[h]) > 1 for h in entry.hashes[1:]):
                raise AssertionError(f"sequence {sequence.number} miscounts its shared pages")
            if (base := entry.base and entry.base.sequence) and (
                base not in self._idle
                or common_prefix(base.tokens, sequence.tokens) < len(base.tokens)
            ):
                raise AssertionError(f"sequence {sequence.number} does not go on from its base")

    def _replace_base(self, old: _Entry, new: _Entry | None) -> None:
        """Give every entry that goes on from the checkpoint `old` another in its place."""
        for entry in self._entries.values() if self._info.state else ():
            if entry.base is old:
                entry.base = old.base if entry is new else new

    def _worth(self, entry: _Entry, per_page: bool) -> float:
        """Return an idle sequence's score for eviction, where the lowest goes first.

        It is the cost of recomputing the sequence's unshared tokens, times its priority weight,
        divided by its age. With `per_page`, it is also divided by the pages that evicting it would
        free.
        """
        info, sequence = self._info, entry.sequence
        start = entry.shared_pages * self._page_tokens
        if not info.can_cut:  # only a checkpoint can stand in for a part of this sequence
            start = len(entry.base.sequence.tokens) if entry.base else 0
        end = len(sequence.tokens)
        worth = (end - start) * (1 + (start + end) / 2 / info.attention_parity) * entry.weight
        if per_page:
            own = len(sequence.pages) - entry.shared_pages * info.forks_share
            worth /= max(1, own + info.state.at_rest(len(sequence.pages)))
        return worth * entry.chance / (self._clock - entry.released_at + 1)

    def _known_hashes(self, tokens: Tokens, domain: str) -> list[bytes]:
        """Return the chain of hashes of `tokens`, as far as some sequence has the same pages."""
        first = first_hash(self._info, domain)
        hashes = hash_pages(first, tokens, self._page_tokens)
        return [first, *takewhile(self._holders.__contains__, hashes)]

    def _matches(self, hashes: list[bytes], tokens: Tokens) -> Iterator[list[tuple[_Entry, int]]]:
        """Yield lists of cache entries, each entry with how many of `tokens` it starts with.

        `hashes` are the prefix hashes of `tokens`. The entries of one list match the same number of
        whole pages, and the list with the most comes first.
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
