"""Packers tell the daemon what its models' files hold, and fetch the files that are missing."""

import asyncio
import logging
import time
from collections.abc import Sequence

from msgspec.structs import asdict

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.packer import Describe, Fetch, ModelFacts, change_time
from laneway_abi.sources import hub_name
from laneway_daemon.models import ModelSet
from laneway_daemon.packer import Packer, folders_of, prepare_task
from laneway_daemon.settings import Settings

log = logging.getLogger("laneway")

_READ_AGAIN_S = 5.0  # after files could not be read
_MOST_REMEMBERED = 1024
_DOWNLOADS_AT_ONCE = 4
_FIRST_RETRY_S, _LAST_RETRY_S = 5.0, 1800.0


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


class Downloads:
    """This downloads the models that the settings name, so that no request has to start that.

    A download that fails is tried again, at growing intervals.
    """

    def __init__(self, settings: Settings, facts: FactsCache) -> None:
        self._settings, self._facts = settings, facts
        self._attempts: dict[ModelSpec, asyncio.Task[str]] = {}  # each gives why it failed
        self._retries: dict[ModelSpec, asyncio.TimerHandle] = {}
        self._places = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self.preloaded: ModelSpec | None = None  # whose load does its own download

    def start(self, models: ModelSet) -> None:
        """Start on those of these models that are missing, and give up on any others."""
        named = [it.spec for it in models if it.origin == "settings" and it.spec != self.preloaded]
        named += dict.fromkeys(filter(None, (it.spec.draft for it in models)))
        wanted = [] if self._settings.on_demand else [it for it in named if hub_name(it.source)]
        self._forget_ended()
        for model in self._attempts.keys() - set(wanted):
            self._attempts.pop(model).cancel()
        for model in wanted:
            if model not in self._attempts:
                self._attempt(model, wanted, _FIRST_RETRY_S)

    def _forget_ended(self) -> None:
        """Forget the downloads that have ended, and try none of them again."""
        self._attempts = {it: task for it, task in self._attempts.items() if not task.done()}
        while self._retries:
            self._retries.popitem()[1].cancel()

    async def wait(self, model: ModelSpec | None = None) -> str:
        """Wait for one model's download or for all, and return why that one failed, if it did."""
        attempts = [task for spec, task in self._attempts.items() if model in (None, spec)]
        if pending := [task for task in attempts if not task.done()]:
            await asyncio.wait(pending)
        return attempts[0].result() if model and attempts and not attempts[0].cancelled() else ""

    def _attempt(self, model: ModelSpec, together: list[ModelSpec], retry_s: float) -> None:
        """Start one attempt. The models `together` are looked for by one packer."""
        self._attempts[model] = asyncio.create_task(self._fetch(model, together, retry_s))

    async def _fetch(self, model: ModelSpec, together: list[ModelSpec], retry_s: float) -> str:
        """Download a model unless it is here, and return why that failed, or ""."""
        if not (await self._facts.read(together))[together.index(model)].problem:
            return ""
        task = Fetch(**asdict(prepare_task(self._settings, model, yields_cpu=True)))
        try:
            async with self._places:
                await Packer(task).result(None)
        except (Unavailable, OSError) as error:
            log.error(
                "cannot download %s, and will try again in %g s: %s", model.name, retry_s, error
            )
            self._retries[model] = asyncio.get_running_loop().call_later(
                retry_s, self._attempt, model, [model], min(2 * retry_s, _LAST_RETRY_S)
            )
            return str(error)
        self._facts.forget_problems()
        return ""
