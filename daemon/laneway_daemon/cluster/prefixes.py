"""Remembers which replica last saw each opening of a prompt. It knows nothing of Ray."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from laneway_abi.protocol.requests import Chat, Generate, Request

R = TypeVar("R", bound=Hashable)

_BLOCK_BYTES = 256  # sharing less is not worth an uneven load
_MOST_BLOCKS = 256
_REMEMBERED = 2**18


class Prefixes(NamedTuple):
    """Hashes of a prompt's openings, shortest first."""

    sought: Sequence[bytes] = ()  # at each block, and at the end of each message
    offered: Sequence[bytes] = ()  # at each block, and at the end of it all
    anchor: bytes = b""  # one that a conversation has from its first turn on


def prefixes_of(request: Request, owner: str) -> Prefixes:
    if isinstance(request, Chat):
        parts = [msgspec.json.encode(part) for part in (request.options.tools, *request.messages)]
        opening = next((i for i, m in enumerate(request.messages, 1) if m.role == "user"), 0)
    elif isinstance(request, Generate):
        parts, opening = [msgspec.json.encode(request.prompt)], 0
    else:
        return Prefixes()
    running = hashlib.blake2b(msgspec.json.encode([owner, request.options.model]), digest_size=8)
    sought: list[bytes] = []
    blocks: list[bytes] = []
    for index, part in enumerate(parts):
        whole = min(len(part) // _BLOCK_BYTES, _MOST_BLOCKS - len(blocks)) * _BLOCK_BYTES
        for start in range(0, whole, _BLOCK_BYTES):
            running.update(part[start : start + _BLOCK_BYTES])
            blocks.append(running.digest())
            sought.append(blocks[-1])
        running.update(part[whole:])
        sought.append(running.digest())
        if index == opening:
            anchor = (blocks or sought[-1:])[0]
    return Prefixes(sought, [*blocks, sought[-1]], anchor)


class Homes(Generic[R]):
    """One of several gateways has seen only some of the requests, so they all guess alike."""

    def __init__(self, room: int, *, alone: bool = True) -> None:
        self._room, self._alone = room, alone
        self._homes: OrderedDict[bytes, R] = OrderedDict()  # least recently used first
        self._turn = 0

    def choose(self, prefixes: Prefixes, loads: Mapping[R, int]) -> R:
        """Where its longest known opening is, while that has room; or else the least busy."""
        known = (self._homes.get(prefix) for prefix in reversed(prefixes.sought))
        home, least = next((r for r in known if r in loads), None), min(loads.values())
        if home is None and prefixes.anchor and not self._alone:
            home = max(
                loads, key=lambda r: hashlib.sha256(prefixes.anchor + str(r).encode()).digest()
            )
        if home is None or loads[home] >= max(self._room, least + 1):
            idlest = [replica for replica, load in loads.items() if load == least]
            home = idlest[self._turn % len(idlest)]
            self._turn += bool(prefixes.sought)
        for prefix in prefixes.offered:
            self._homes[prefix] = home
            self._homes.move_to_end(prefix)
        while len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        return home
