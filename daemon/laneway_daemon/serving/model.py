"""The served model: loading it, and what is known of it once it is loaded."""

import asyncio
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from laneway_abi.errors import Unavailable
from laneway_abi.versions import RELEASE
from laneway_daemon.packer import Packer
from laneway_daemon.settings import Settings
from laneway_daemon.text.messages import TextInfo
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.crew import Crew

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    fingerprint: str  # of all that decides a reply, but for the request
    vocabulary: int
    context: int
    text: TextInfo


async def load_model(settings: Settings, packer: Packer, text: TextService, crew: Crew) -> Model:
    text.spawn()
    for supervisor in crew.supervisors:
        supervisor.spawn()
    packed = await packer.result()
    context = settings.context or packed.context
    if context > packed.context:
        raise Unavailable(f"--context {context} is more than the model's {packed.context}")

    text_info, engines = await asyncio.gather(
        text.start(Path(packed.folder)), crew.start(packed, context)
    )
    pool_tokens = min(settings.kv_tokens or context, *(e.blocks * e.block_tokens for e in engines))
    if pool_tokens < context:
        log.warning(
            "the context is %d tokens, not %d: the KV pool holds no more", pool_tokens, context
        )
    if not text_info.confined:
        log.warning("the workers are not confined: this kernel does not offer Landlock and seccomp")
    identity = f"{RELEASE} {engines[0].fingerprint} {text_info.fingerprint}"
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
    return Model(fingerprint, packed.vocabulary, min(context, pool_tokens), text_info)
