"""Every full page has a hash, which covers its tokens and the hash of the page before.

So one hash names a whole prefix, in memory and on disk. The chain starts from the engine's
fingerprint and the cache domain, which is why two owners never find each other's prefixes.
"""

import hashlib
from collections.abc import Iterator

from laneway_abi.processes.plans import EngineInfo
from laneway_daemon.scheduler.job import Tokens


def first_hash(info: EngineInfo, domain: str) -> bytes:
    """Return the hash that starts every chain of page hashes in one cache domain."""
    state = info.state  # the context decides which layers have windows, and so what a page holds
    layout = f"{state.recurrent} {state.window_pages} {state.window_weight}"
    return hashlib.sha256(f"{info.fingerprint} {layout} {domain}".encode()).digest()


def hash_pages(digest: bytes, tokens: Tokens, page_tokens: int) -> Iterator[bytes]:
    """Yield the hash of each full page of `tokens`, chained on from `digest`."""
    for start in range(0, len(tokens) - page_tokens + 1, page_tokens):
        digest = hashlib.sha256(digest + tokens[start : start + page_tokens].tobytes()).digest()
        yield digest
