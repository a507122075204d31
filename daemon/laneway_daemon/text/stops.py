"""Stop strings are found in an answer as it streams, and what may begin one is held back."""

import re
from collections.abc import Mapping, Sequence

from laneway_daemon.text.holding import possible_start

_STAND_INS = range(0xD800, 0xE000)  # lone surrogates, which no reply or stop string can hold
_STAND_IN = re.compile("[\ud800-\udfff]")


class StopFinder:
    """A stop finder passes on an answer's text up to the first stop string to be complete.

    Control tokens print nothing, yet a stop string may hold the whole marker of one. Such a token
    is fed as one character, its stand-in, which only those stop strings can see.
    """

    def __init__(self, stops: Sequence[str], markers: Mapping[int, str]) -> None:
        """`markers` spells the tokens that print nothing."""
        self.found = ""  # the stop string that ended the answer
        self.held = ""  # text that may be the start of a stop string
        self.stand_ins: dict[int, str] = {}  # by token
        self._stops = stops
        self._marked_stops: dict[str, str] = {}  # from each as spelt with stand-ins, to as given
        self._marked_held = ""  # the possible start of one of those
        every_stop = "\0".join(stops)
        if named := [marker for marker in markers.values() if marker in every_stop]:
            self._assign_stand_ins(named, markers)

    def feed(self, new: str) -> str:
        """Take more of the answer, and return the text that is certainly no part of a match."""
        if not self._stops:
            return new
        text = self.held + (_STAND_IN.sub("", new) if self._marked_stops else new)
        matches = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        safe = min(possible_start(text, stop) for stop in self._stops)
        if self._marked_stops:
            safe = min(safe, self._search_marked(new, len(text), matches))
        if matches:  # the first to be complete wins, so token boundaries make no difference
            _, start, self.found = min(matches)
            self.held = ""
            return text[:start]
        self.held = text[safe:]
        return text[:safe]

    def _assign_stand_ins(self, named: list[str], markers: Mapping[int, str]) -> None:
        """Give each marker that a stop string names a stand-in, and respell the stop strings."""
        longest_first = sorted(set(named), key=len, reverse=True)
        by_marker = dict(zip(longest_first, map(chr, _STAND_INS), strict=False))
        self.stand_ins = {token: by_marker[m] for token, m in markers.items() if m in by_marker}
        any_marker = re.compile("|".join(map(re.escape, by_marker)))
        for stop in self._stops:
            if (marked := any_marker.sub(lambda found: by_marker[found[0]], stop)) != stop:
                self._marked_stops[marked] = stop

    def _search_marked(self, new: str, length: int, matches: list[tuple[int, int, str]]) -> int:
        """Add the matches of stop strings with stand-ins, and return where the next might start.

        Positions count in the unsent text, which has `length` characters and no stand-ins.
        """
        marked = self._marked_held + new

        def position(index: int) -> int:
            """Return where a character of `marked` lies in the unsent text."""
            return length - len(_STAND_IN.sub("", marked[index:]))

        for spelling, stop in self._marked_stops.items():
            if (at := marked.find(spelling)) >= 0:
                matches.append((position(at + len(spelling)), position(at), stop))
        start = min(possible_start(marked, spelling) for spelling in self._marked_stops)
        self._marked_held = marked[start:]
        return position(start)
