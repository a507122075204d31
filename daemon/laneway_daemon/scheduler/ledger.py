"""The daemon's copy of an engine's sequences, from which it counts pages and finds prefixes."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from laneway_abi.processes.plans import Cut, Drop, EngineInfo, Fork
from laneway_daemon.scheduler.job import Tokens, common_prefix

# For an engine whose forks copy, as shares of the source's length:
_WORTH_COPYING = 1 / 50
_WORTH_TAKING_OVER = 3 / 4


@dataclass(eq=False, slots=True)
class Sequence:
    number: int
    domain: Hashable
    tokens: Tokens  # all computed
    pages: list[int] = field(default_factory=list)


class Ledger:
    """Each change to a sequence is also queued in `edits`, for the engine to repeat.

    A sequence with no lane is kept: the kept ones are the prefix cache.
    """

    def __init__(self, info: EngineInfo) -> None:
        self.capacity = info.pages
        self.page_tokens = info.page_tokens
        self.edits: list[Fork | Cut | Drop] = []
        self._info = info
        self._least_share = 1 if not info.can_cut else 0 if info.forks_share else _WORTH_COPYING
        self._seated: dict[int, Sequence] = {}
        self._kept: dict[int, Sequence] = {}  # least recently used first
        self._holders: Counter[int] = Counter()
        self._numbers = itertools.count(1)

    @property
    def used(self) -> int:
        return len(self._holders)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def longest_prefix(self, tokens: Tokens, domain: Hashable) -> tuple[Sequence | None, int]:
        best, longest = None, 0
        for sequence in itertools.chain(self._seated.values(), reversed(self._kept.values())):
            if (
                sequence.domain == domain
                and longest < min(len(sequence.tokens), len(tokens))
                and sequence.tokens[longest] == tokens[longest]
                and (shared := common_prefix(sequence.tokens, tokens)) > longest
                and shared >= self._least_share * len(sequence.tokens)
            ):
                best, longest = sequence, shared
        return best, longest

    def borrowed(self, source: Sequence | None, shared: int) -> list[int]:
        """The pages of `source` that a fork of that length would hold too."""
        if not (source and self._info.forks_share):
            return []
        return source.pages[: shared // self.page_tokens]

    def seat(
        self, tokens: Tokens, domain: Hashable, source: Sequence | None, shared: int
    ) -> Sequence:
        """A sequence for a lane, which starts with `shared` tokens of `source` if there is room."""
        borrowed = self.borrowed(source, shared)
        to_copy = self.pages_for(shared) - len(borrowed)
        if source and source.number in self._kept:
            self._kept[source.number] = self._kept.pop(source.number)
            if not self._info.forks_share and (
                shared >= _WORTH_TAKING_OVER * len(source.tokens)
                or not self.make_room(to_copy, spare=source)
            ):
                return self._take_over(source, tokens[:shared])
        if not self.make_room(to_copy, spare=source):
            shared = len(borrowed) * self.page_tokens
        if len(self._seated) + len(self._kept) >= self._info.max_sequences:
            self._drop(next(kept for kept in self._kept.values() if kept is not source))
        sequence = Sequence(next(self._numbers), domain, tokens[:0], borrowed)
        if source and shared:
            self._holders.update(borrowed)
            self.edits.append(Fork(source.number, sequence.number, shared))
            self.grow(sequence, tokens[:shared])
        self._seated[sequence.number] = sequence
        return sequence

    def _take_over(self, sequence: Sequence, tokens: Tokens) -> Sequence:
        self._seated[sequence.number] = self._kept.pop(sequence.number)
        if len(tokens) < len(sequence.tokens):
            self.edits.append(Cut(sequence.number, len(tokens)))
        while len(sequence.pages) > self.pages_for(len(tokens)):
            self._release([sequence.pages.pop()])
        sequence.tokens = tokens
        return sequence

    def grow(self, sequence: Sequence, tokens: Tokens) -> None:
        sequence.tokens = tokens
        while len(sequence.pages) < self.pages_for(len(tokens)):
            sequence.pages.append(next(self._numbers))
            self._holders[sequence.pages[-1]] = 1

    def keep(self, sequence: Sequence) -> None:
        """Moves a lane's sequence to the cache, in place of any that it can stand in for."""
        del self._seated[sequence.number]
        for kept in list(self._kept.values()):
            if (
                kept.domain == sequence.domain
                and len(kept.tokens) >= self._least_share * len(sequence.tokens)
                and len(kept.tokens) <= len(sequence.tokens)
                and kept.tokens[-1] == sequence.tokens[len(kept.tokens) - 1]
                and common_prefix(kept.tokens, sequence.tokens) == len(kept.tokens)
            ):
                self._drop(kept)
        self._kept[sequence.number] = sequence
        if not sequence.pages:
            self._drop(sequence)

    def make_room(self, pages: int, spare: Sequence | None = None) -> bool:
        """Evicts until that many pages are free; where forks share, from sequences' ends."""
        for sequence in list(self._kept.values()):
            if self.capacity - self.used >= pages:
                break
            if sequence is spare:
                continue
            while self._info.forks_share and sequence.pages and self.capacity - self.used < pages:
                self._release([sequence.pages.pop()])
            if self._info.forks_share and sequence.pages:
                sequence.tokens = sequence.tokens[: len(sequence.pages) * self.page_tokens]
                self.edits.append(Cut(sequence.number, len(sequence.tokens)))
            else:
                self._drop(sequence)
        return self.capacity - self.used >= pages

    def _drop(self, sequence: Sequence) -> None:
        del self._kept[sequence.number]
        self._release(sequence.pages)
        self.edits.append(Drop(sequence.number))

    def _release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
