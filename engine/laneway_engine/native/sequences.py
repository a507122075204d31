"""The native engine's sequences hold KV pages, and on a hybrid model a recurrent state."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from laneway_abi.processes.copies import Piece
from laneway_engine.contract import Span
from laneway_engine.kernels.binding import PAGE_TOKENS, CSpan
from laneway_engine.native.kv import KVStore
from laneway_engine.native.pages import PagePool
from laneway_engine.native.slots import Slots


@dataclass
class _Stepped:
    """This is a sequence's part in the latest step, whose tokens from `settled` on may be cut."""

    span: CSpan
    state: int | None  # the slot of its new state

    @property
    def settled(self) -> int:
        """Return the sequence's length in its new state."""
        return int(self.span.position + self.span.settled)


class Sequences:
    """This keeps each sequence's page tables and state, and makes the spans that C runs.

    A step writes each state to a new slot, so a fork shares its source's slot and a dropped step
    changes nothing. The tokens that might be cut off stay out of that state until the next change
    to any sequence. `replay` then gets the spans that add those that remain.

    The copier's thread may call `holds` and `cells` at any time. While it writes to a reserved
    sequence it holds `filling`, which keeps that sequence's pages from being given to another.
    """

    def __init__(self, kv: KVStore, replay: Callable[[list[CSpan]], None]) -> None:
        self._kv, self._replay, self._cost = kv, replay, kv.shape.cost
        self._pools = [PagePool(arena.slots, PAGE_TOKENS, arena.copy) for arena in kv.tables]
        self._state_slots = Slots(kv.states.slots)
        slots = [*(pool.slots for pool in self._pools), self._state_slots]
        self._arenas = list(zip(slots, [*kv.tables, kv.states], strict=True))
        self._states: dict[int, int] = {}  # each sequence's slot
        self._latest: dict[int, _Stepped] = {}
        self.length = self._pools[0].length
        self.filling = threading.Condition()
        self.last_reserved = 0  # the highest sequence so far
        self._reserved: set[int] = set()
        self._forking: int | None = None  # a sequence that has its length, but not all else yet

    @property
    def pages_used(self) -> int:
        """Return the whole layers' pages in use, plus the cost of each sequence's state."""
        whole = self._pools[0]
        return whole.used + (sum(map(self._cost.at_rest, whole.page_counts())) if self._cost else 0)

    def fork(self, source: int, target: int, length: int) -> None:
        """Do as `Engine.fork` says. Raise ValueError for a part of a sequence that has a state."""
        if self._cost and length != self.length(source):
            raise ValueError(f"sequence {source} has no state at {length} tokens to fork")
        self._settle()
        self._forking = target
        for pool in self._pools:
            pool.fork(source, target, length)
        if source in self._states:
            self._states[target] = self._states[source]
            self._state_slots.share(self._states[source])
        self._forking = None

    def cut(self, sequence: int, length: int) -> None:
        """Do as `Engine.cut` says. Raise ValueError if the sequence's state is past that length."""
        latest = self._latest.get(sequence)
        if self._cost and length < (latest.settled if latest else self.length(sequence)):
            raise ValueError(f"sequence {sequence} has no state at {length} tokens to cut back to")
        with self._guard(sequence):
            for pool in self._pools:
                pool.cut(sequence, length)

    def drop(self, sequence: int) -> None:
        """Delete a sequence, if it exists, and release its pages and state."""
        self._settle()
        with self._guard(sequence):
            for pool in self._pools:
                pool.drop(sequence)
        self._reserved.discard(sequence)
        if sequence in self._states:
            self._state_slots.release(self._states.pop(sequence))

    def reserve(self, sequence: int, length: int) -> None:
        """Do as `Engine.reserve` says."""
        self._settle()
        self._pools[0].reserve(sequence, length)
        for pool in self._pools[1:]:
            pool.reserve(sequence, length, pool.first_in_window(length, self._kv.shape.window))
        if self._cost.recurrent:
            self._states[sequence] = self._state_slots.allocate()
        self._reserved.add(sequence)
        with self.filling:
            self.last_reserved = max(self.last_reserved, sequence)
            self.filling.notify()

    def holds(self, sequence: int, piece: Piece) -> bool:
        """Return whether a sequence has a piece, as it will stay.

        Once a sequence has lost a piece, the daemon never has it compute that piece again. So what
        was copied between two answers of True is the piece.
        """
        length = self.length(sequence)  # first, since the rest may change after it
        if sequence == self._forking:
            return False
        if not piece.is_state:
            return length >= piece.length
        latest = self._latest.get(sequence)
        awaits_replay = latest and latest.state is not None and latest.settled < piece.length
        return length == piece.length and not awaits_replay

    def cells(self, sequence: int, piece: Piece) -> list[NDArray[np.uint8]]:
        """Return views of a piece's memory, which mean nothing unless the sequence `holds` it."""
        firsts = [(piece.length - 1) // PAGE_TOKENS]
        if piece.is_state:
            window = self._pools[0].first_in_window(piece.length, self._kv.shape.window)
            firsts = [piece.length // PAGE_TOKENS, window]
        cells = []
        for pool, arena, first in zip(self._pools, self._kv.tables, firsts, strict=False):
            for page in pool.pages_of(sequence, first, piece.length):
                cells += arena.cells(page)
        if piece.is_state and (state := self._states.get(sequence)) is not None:
            cells += self._kv.states.cells(state)
        return cells

    def begin_step(self, spans: Sequence[Span]) -> list[CSpan]:
        """Lengthen the spans' sequences, and return C's spans. `end_step` must follow."""
        self._settle()
        c_spans, kept_rows = [], 0
        for span in spans:
            count, position = len(span.tokens), self.length(span.sequence)
            unsettled = max(span.logit_rows - 1, 0)
            c_span = CSpan(position=position, count=count, wanted=span.logit_rows)
            c_span.settled, c_span.first_kept = count - unsettled, kept_rows
            kept_rows += unsettled
            if marks := span.marks:
                c_span.second_text = marks.second_text
                c_span.first_pooled = min(marks.first_pooled, count - 1)
            for index, pool in enumerate(self._pools):
                c_span.pages[index] = pool.extend(span.sequence, count).pages.buffer_info()[0]
            state = None
            if self._cost.recurrent:
                c_span.state_after = self._kv.states.address(
                    0, state := self._state_slots.allocate()
                )
                if position:
                    c_span.state_before = self._kv.states.address(0, self._states[span.sequence])
            self._latest[span.sequence] = _Stepped(c_span, state)
            c_spans.append(c_span)
        return c_spans

    def end_step(self, *, finished: bool) -> None:
        """Make the step's new states current, or else put every sequence back as it was."""
        if finished:
            for sequence, latest in self._latest.items():
                if sequence in self._states:
                    self._state_slots.release(self._states[sequence])
                if latest.state is not None:
                    self._states[sequence] = latest.state
            return
        for sequence, latest in self._latest.items():
            for pool in self._pools:
                pool.cut(sequence, latest.span.position)
            if latest.state is not None:
                self._state_slots.release(latest.state)
        self._latest.clear()

    def return_spare_memory(self) -> None:
        """Give free slots' memory back to Linux, if the three pools together are over budget."""
        if sum(slots.resident * arena.slot_bytes for slots, arena in self._arenas) > self._kv.size:
            self.release_memory()

    def release_memory(self) -> None:
        """Give free slots' memory back to Linux."""
        for slots, arena in self._arenas:
            arena.discard(slots.discard_free())

    def audit(self) -> None:
        """Raise AssertionError if the records of pages or states are inconsistent."""
        for pool in self._pools:
            pool.audit()
        self._state_slots.audit(self._states.values())

    def _settle(self) -> None:
        """Make the latest step final: bring its states up to date, and move its windows on."""
        replays = []
        for sequence, latest in self._latest.items():
            if latest.state is not None and (kept := latest.span.count - latest.span.settled):
                state, accepted = latest.span.state_after, self.length(sequence) - latest.settled
                span = CSpan(state_before=state, state_after=state, position=latest.settled)
                span.count, span.settled = kept, accepted
                replays.append(span)
            for pool in self._pools[1:]:
                pool.keep_window(sequence, self._kv.shape.window)
        if any(span.settled for span in replays):
            self._replay(replays)
        self._latest.clear()  # only now, since `holds` relies on it

    def _guard(self, sequence: int) -> AbstractContextManager[object]:
        """Return what must be held while a sequence gives up pages."""
        return self.filling if sequence in self._reserved else nullcontext()
