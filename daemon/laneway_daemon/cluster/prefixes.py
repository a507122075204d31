"""A request is routed to the replica that last saw its prompt's prefix. Ray plays no part here."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from laneway_abi.protocol.requests import Chat, Generate, Request

R = TypeVar("R", bound=Hashable)

_PIECE_BYTES = 256  # sharing less is not worth an uneven load
_MOST_PIECES = 256
_REMEMBERED_HASHES = 2**18


class PrefixHashes(NamedTuple):
    """These hashes of one prompt's prefixes route it to a replica that may have them cached.

    `prefixes_of` makes them, shortest first. `ReplicaChooser` looks up `sought`, remembers
    `offered`, and with several gateways picks by `anchor` when no prefix is known.
    """

    sought: Sequence[bytes] = ()  # to look up: after each piece, and after each message
    offered: Sequence[bytes] = ()  # to remember: after each piece, and after the whole prompt
    anchor: bytes = b""  # a hash that every turn of a conversation has in common


def prefixes_of(request: Request, owner: str) -> PrefixHashes:
    """Hash a request's prompt up to every `_PIECE_BYTES` of its JSON, and to each message's end.

    The hashes also depend on `owner` and the model. A request that is neither a `Chat` nor a
    `Generate` gets none.
    """
    if isinstance(request, Chat):
        parts = [msgspec.json.encode(part) for part in (request.options.tools, *request.messages)]
        opening = next((i for i, m in enumerate(request.messages, 1) if m.role == "user"), 0)
    elif isinstance(request, Generate):
        parts, opening = [msgspec.json.encode(request.prompt)], 0
    else:
        return PrefixHashes()
    running = hashlib.blake2b(msgspec.json.encode([owner, request.options.model]), digest_size=8)
    sought: list[bytes] = []
    at_pieces: list[bytes] = []
    for index, part in enumerate(parts):
        whole = min(len(part) // _PIECE_BYTES, _MOST_PIECES - len(at_pieces)) * _PIECE_BYTES
        for start in range(0, whole, _PIECE_BYTES):
            running.update(part[start : start + _PIECE_BYTES])
            at_pieces.append(running.digest())
            sought.append(at_pieces[-1])
        running.update(part[whole:])
        sought.append(running.digest())
        if index == opening:
            anchor = (at_pieces or sought[-1:])[0]
    return PrefixHashes(sought, [*at_pieces, sought[-1]], anchor)


class ReplicaChooser(Generic[R]):
    """This picks a cluster's replica for each request, favouring one that has seen its prefix.

    `room` is how many requests a replica runs at once. `alone` says that there is only one gateway.
    With several, each sees only some requests, so all route an unknown prefix by the same hash.
    """

    def __init__(self, room: int, *, alone: bool = True) -> None:
        self._room, self._alone = room, alone
        self._last_replica: OrderedDict[bytes, R] = OrderedDict()  # least recently used first
        self._turn = 0

    def choose(self, prefixes: PrefixHashes, loads: Mapping[R, int]) -> R:
        """Return the replica that was last sent the longest of these prefixes, and record it.

        `loads` counts each replica's open requests. With no prefix known, several gateways pick by
        `anchor`, and a lone one takes the least busy. The least busy is also taken if the favoured
        replica is full and busier than it.
        """
        known = (self._last_replica.get(prefix) for prefix in reversed(prefixes.sought))
        chosen, least = next((r for r in known if r in loads), None), min(loads.values())
        if chosen is None and prefixes.anchor and not self._alone:
            chosen = max(
                loads, key=lambda r: hashlib.sha256(prefixes.anchor + str(r).encode()).digest()
            )
        if chosen is None or loads[chosen] >= max(self._room, least + 1):
            idlest = [replica for replica, load in loads.items() if load == least]
            chosen = idlest[self._turn % len(idlest)]
            self._turn += bool(prefixes.sought)
        for prefix in prefixes.offered:
            self._last_replica[prefix] = chosen
            self._last_replica.move_to_end(prefix)
        while len(self._last_replica) > _REMEMBERED_HASHES:
            self._last_replica.popitem(last=False)
        return chosen
