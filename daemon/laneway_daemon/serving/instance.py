"""One model's processes, from the start of its loading to its unloading."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable

from laneway_abi.processes.packer import names_gguf
from laneway_abi.versions import RELEASE
from laneway_daemon.packer import Packer
from laneway_daemon.serving.model import Model
from laneway_daemon.settings import Settings
from laneway_daemon.text.service import TextService
from laneway_daemon.workers.pool import WorkerPool
from laneway_daemon.workers.shared import SharedResources
from laneway_daemon.workers.sizing import fixed_bytes, kv_budget_bytes

log = logging.getLogger(__name__)


class Instance:
    def __init__(self, settings: Settings, shared: SharedResources, index: int) -> None:
        self.text = TextService(settings.template_timeout)
        self.workers = WorkerPool(settings, shared, index)
        self.model: Model | None = None
        self.fixed_bytes = self.kv_bytes = 0  # the memory that it has been promised
        self._settings, self._name = settings, settings.model[index]

    async def load(self, packer: Packer, make_room: Callable[[int], Awaitable[int]]) -> Model:
        """`make_room` frees that many bytes or raises, and says how many more there are."""
        settings = self._settings
        if not names_gguf(self._name):  # a GGUF's processes must know its path as they start
            self.text.spawn()
            for supervisor in self.workers.supervisors:
                supervisor.spawn()
        packed = await packer.result()
        needed_bytes = fixed_bytes(settings, packed)
        budget_bytes = kv_budget_bytes(settings, await make_room(needed_bytes))
        self.fixed_bytes, self.kv_bytes = needed_bytes, budget_bytes * settings.workers

        # Both run to their end, so neither is left half started. The engine's reason comes first.
        engines, text = await asyncio.gather(
            self.workers.start(packed, budget_bytes),
            self.text.start(packed),
            return_exceptions=True,
        )
        if isinstance(engines, BaseException):
            raise engines
        if isinstance(text, BaseException):
            raise text
        self.kv_bytes, engine = sum(e.kv_bytes for e in engines), engines[0]
        context = min(
            engine.context,
            settings.kv_tokens or engine.context,
            *(e.pages * e.page_tokens for e in engines),
        )
        if context < engine.context:
            log.warning(
                "the context is %d tokens, not %d: the KV pool holds no more",
                context,
                engine.context,
            )
        if not text.confined:
            log.warning(
                "the workers are not confined: this kernel does not offer Landlock and seccomp"
            )
        identity = hashlib.sha256(f"{RELEASE} {engine.fingerprint} {text.fingerprint}".encode())
        self.model = Model(identity.hexdigest()[:32], context, engine, text)
        self.workers.spellings = self.model.spellings
        return self.model

    async def stop(self) -> None:
        await asyncio.gather(self.workers.stop(), self.text.stop())
