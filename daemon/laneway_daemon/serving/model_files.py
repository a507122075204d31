"""Packers tell the daemon what its models' files hold, and fetch the files that are missing."""

import asyncio
import logging
import time
from collections.abc import Sequence

from msgspec.structs import asdict

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import Describe, Fetch, ModelFacts, change_time
from laneway_daemon.packer import Packer, folders_of, prepare_task
from laneway_daemon.settings import Settings

log = logging.getLogger("laneway")

_READ_AGAIN_S = 5.0  # after files could not be read
_MOST_REMEMBERED = 1024


class FactsCache:
    """This remembers each model's `ModelFacts` until one of its files changes."""

    def __init__(self, settings: Settings) -> None:
        self._folders = folders_of(settings)
        self._known: dict[ModelSpec, tuple[ModelFacts, float]] = {}
        self._reading = asyncio.Lock()

    async def read(self, models: Sequence[ModelSpec]) -> list[ModelFacts]:
        """Return the facts of some models, having one packer read all that are not known."""
        async with self._reading:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            outdated = await asyncio.to_thread(lambda: [m for m in models if self._is_outdated(m)])
            if outdated:
                try:
                    found = await Packer(Describe(self._folders, outdated)).result(list[ModelFacts])
                except (Unavailable, OSError) as error:
                    found = [ModelFacts(str(error))] * len(outdated)
                for model, facts in zip(outdated, found, strict=True):
                    self._known[model] = facts, time.monotonic()
            return [self._known[model][0] for model in models]

    def forget_problems(self) -> None:
        """Have the models that could not be read tried again, since files may have come."""
        self._known = {m: (facts, 0.0) for m, (facts, _) in self._known.items()}

    def _is_outdated(self, model: ModelSpec) -> bool:
        """Return whether a model's facts are unknown, or may no longer hold."""
        if model not in self._known:
            return True
        facts, read_s = self._known[model]
        if facts.problem:
            return time.monotonic() > read_s + _READ_AGAIN_S
        return any(change_time(path) != then for path, then in facts.depends_on.items())


async def fetch_missing(settings: Settings, models: Sequence[ModelSpec], facts: FactsCache) -> None:
    """Download, one at a time, those of some models on the hub that are not on this machine."""
    for model, known in zip(models, await facts.read(models), strict=True):
        if known.problem:
            task = Fetch(**asdict(prepare_task(settings, model, yields_cpu=True)))
            try:
                await Packer(task).result(None)
            except (Unavailable, OSError) as error:
                log.error("cannot download %s: %s", model.name, error)
            facts.forget_problems()
