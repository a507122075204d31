"""Stop strings are found in an answer as it streams, and what may begin one is held back."""

import re
from collections.abc import Mapping, Sequence

from laneway_daemon.text.holding import possible_start

_STAND_INS = range(0xD800, 0xE000)  # lone surrogates, which no reply or stop string can hold
_STAND_IN = re.compile("[\ud800-\udfff]")


class StopFinder:
    """This cuts a streaming answer at its first stop string, holding back text that may start one.

    `ReplyText` feeds it. A control token prints nothing, yet a stop string may contain its text,
    such as <|im_end|>. Such a token is fed as a placeholder character from `stand_ins`.
    """

    def __init__(self, stops: Sequence[str], markers: Mapping[int, str]) -> None:
        """Prepare to find `stops`. `markers` maps each token that prints nothing to its text."""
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
        """Take more of the answer, and return the text that cannot be part of a stop string.

        When a stop string is complete, set `found` to it and return only the text before it.
        """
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
        """Give a placeholder character to each control token whose text is in a stop string.

        Those stop strings are also recorded with the placeholders in place of that text.
        """
        longest_first = sorted(set(named), key=len, reverse=True)
        by_marker = dict(zip(longest_first, map(chr, _STAND_INS), strict=False))
        self.stand_ins = {token: by_marker[m] for token, m in markers.items() if m in by_marker}
        any_marker = re.compile("|".join(map(re.escape, by_marker)))
        for stop in self._stops:
            if (marked := any_marker.sub(lambda found: by_marker[found[0]], stop)) != stop:
                self._marked_stops[marked] = stop

    def _search_marked(self, new: str, length: int, matches: list[tuple[int, int, str]]) -> int:
        """Search for the stop strings that contain control tokens, and add any found to `matches`.

        Return the index at which an incomplete one may start. Indices count in the unsent text,
        which has `length` characters and no placeholders for control tokens.
        """
        marked = self._marked_held + new

        def position(index: int) -> int:
            """Convert an index in `marked` to one in the unsent text, which has no placeholders."""
            return length - len(_STAND_IN.sub("", marked[index:]))

        for spelling, stop in self._marked_stops.items():
            if (at := marked.find(spelling)) >= 0:
                matches.append((position(at + len(spelling)), position(at), stop))
        start = min(possible_start(marked, spelling) for spelling in self._marked_stops)
        self._marked_held = marked[start:]
        return position(start)
