"""The daemon keeps its own count of a worker's KV pages, and of the sequences that hold them."""

import itertools
from collections import Counter
from dataclasses import dataclass

from laneway_abi.processes.plans import Cut, Drop, EngineInfo, Fork, Reserve, SequenceEdit
from laneway_daemon.scheduler.job import Tokens


@dataclass(eq=False, slots=True)
class KVSequence:
    """This is the daemon's copy of one sequence in a worker: its number, tokens and pages.

    `PageAccounts` creates and changes it. It holds no KV itself.
    """

    number: int
    tokens: Tokens
    pages: list[int]  # the daemon's own numbers for them, which only show what is shared
    used_s: float = 0.0  # when a lane last left it or forked it


class PageAccounts:
    """This is the daemon's reference count of each page in one worker's KV pool.

    A sequence's state, if the engine has those, counts as some more pages of its own.

    `LaneTable` creates, grows, cuts and drops sequences through it, so that no plan needs more
    pages than there are. Each change but a step's is queued in `edits` for the worker to repeat.
    """

    def __init__(self, info: EngineInfo) -> None:
        self.capacity, self.page_tokens = info.pages, info.page_tokens
        self.edits: list[SequenceEdit] = []
        self.state = info.state
        self._state_pages = 0  # of all the sequences
        self._forks_share = info.forks_share
        self._holders: Counter[int] = Counter()
        self._sequence_numbers, self._page_numbers = itertools.count(1), itertools.count()

    @property
    def used(self) -> int:
        """Return the number of pages that some sequence holds."""
        return len(self._holders) + self._state_pages

    @property
    def free(self) -> int:
        """Return the number of pages that no sequence holds."""
        return self.capacity - self.used

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages that hold this many tokens."""
        return -(-tokens // self.page_tokens)

    def need(self, tokens: int) -> int:
        """Return the pages that a lane of this many tokens needs in a step, with its state."""
        pages = self.pages_for(tokens)
        return pages + self.state.running(pages)

    def held(self, tokens: int) -> int:
        """Return the pages that a sequence of this many tokens holds at rest, with its state."""
        pages = self.pages_for(tokens)
        return pages + self.state.at_rest(pages)

    def shared_by_fork(self, source: KVSequence | None, length: int) -> list[int]:
        """Return the full pages of `source` that a fork of `length` tokens would share with it.

        The list is empty if there is no source, or if the engine's forks copy their pages.
        """
        return source.pages[: length // self.page_tokens] if source and self._forks_share else []

    def fork_cost(self, source: KVSequence | None, length: int) -> int:
        """Return the pages that a fork of `length` tokens would not share, with its state."""
        return self.held(length) - len(self.shared_by_fork(source, length))

    def create(self, tokens: Tokens, source: KVSequence | None) -> KVSequence:
        """Return a new sequence of `tokens`, which must be empty or a prefix of `source`.

        For a prefix, a `Fork` is queued for the worker.
        """
        shared = self.shared_by_fork(source, len(tokens))
        sequence = KVSequence(next(self._sequence_numbers), tokens, shared)
        if source and len(tokens):
            self._holders.update(shared)
            self._state_pages += self.state.at_rest(len(shared))
            self.edits.append(Fork(source.number, sequence.number, len(tokens)))
            self.grow(sequence, tokens)
        return sequence

    def grow(self, sequence: KVSequence, tokens: Tokens) -> None:
        """Extend a sequence to `tokens`, and count the new pages that it takes as used."""
        sequence.tokens = tokens
        self._take_pages(sequence, len(tokens))

    def reserve(self, sequence: KVSequence, length: int) -> None:
        """Give a sequence the pages for `length` tokens that are yet to be read from disk."""
        self._take_pages(sequence, length)
        self.edits.append(Reserve(sequence.number, length))

    def cut(self, sequence: KVSequence, length: int) -> None:
        """Shorten a sequence that has more than `length` tokens or their pages, with a `Cut`."""
        if length < len(sequence.tokens) or self.pages_for(length) < len(sequence.pages):
            self._release(sequence, self.pages_for(length))
            sequence.tokens = sequence.tokens[:length]
            self.edits.append(Cut(sequence.number, length))

    def drop(self, sequence: KVSequence) -> None:
        """Release all of a sequence's pages, and queue a `Drop` for the worker."""
        self._release(sequence, 0)
        self.edits.append(Drop(sequence.number))

    def length_to_keep(self, sequence: KVSequence, free_pages: int) -> int:
        """Return how many tokens a sequence can keep if the pool is to have `free_pages` free.

        The result is 0 if all of the sequence must go, which may still not be enough.
        """
        kept, missing = len(sequence.pages), free_pages - self.free
        while kept and missing > 0:
            kept -= 1
            missing -= self._holders[sequence.pages[kept]] == 1
        return kept * self.page_tokens

    def _take_pages(self, sequence: KVSequence, length: int) -> None:
        """Add new pages to a sequence until it has room for `length` tokens."""
        before = len(sequence.pages)
        while len(sequence.pages) < self.pages_for(length):
            sequence.pages.append(next(self._page_numbers))
            self._holders[sequence.pages[-1]] = 1
        self._recount_state(sequence, before)

    def _release(self, sequence: KVSequence, keep: int) -> None:
        """Let go of all but the first `keep` pages of a sequence."""
        for page in sequence.pages[keep:]:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
        before = len(sequence.pages)
        del sequence.pages[keep:]
        self._recount_state(sequence, before)

    def _recount_state(self, sequence: KVSequence, pages_before: int) -> None:
        """Update the cost of a sequence's state, after its number of pages has changed."""
        cost = self.state.at_rest
        self._state_pages += cost(len(sequence.pages)) - cost(pages_before)
