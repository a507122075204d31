"""A daemon tells the others that share its cache folder which models it needs."""

import asyncio
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from laneway_abi.errors import Unavailable
from laneway_abi.model_spec import ModelSpec
from laneway_abi.processes.claims import Claim, store_claim
from laneway_abi.sources import absolute_source
from laneway_daemon.models import ServedModel
from laneway_daemon.packer import folders_of
from laneway_daemon.served import ServedModels


class Claims:
    """This stores a `Claim` for the library, for the config file, and for the daemon itself.

    The last has the models that are being pulled, and those of `--model`, while the daemon runs.
    """

    def __init__(self, served: ServedModels, models_file: Path | None) -> None:
        self.pulling: list[ModelSpec] = []
        self._served, self._models_file = served, models_file
        self._cache_dir = Path(folders_of(served.settings).cache_dir)
        self._own_anchor = f"/proc/{os.getpid()}"
        self._thread = ThreadPoolExecutor(1, "claims")  # which keeps their order

    def renew_soon(self) -> asyncio.Future[None]:
        """Start to store the claims as they now are, and return the future of that."""
        named = [model.spec for model in self._served.current() if model.origin == "settings"]
        return asyncio.wrap_future(self._thread.submit(self._store, named, list(self.pulling)))

    async def release(self) -> None:
        """Withdraw the daemon's own claim, as it stops."""
        await asyncio.wrap_future(self._thread.submit(self._claim, self._own_anchor, []))

    def _store(self, named: list[ModelSpec], pulling: list[ModelSpec]) -> None:
        """Store the three claims. The daemon's own comes last, as a pull moves out of it."""
        store, settings = self._served.store, self._served.settings
        with suppress(Unavailable):
            library = (ServedModel.configure(*it, settings).spec for it in store.read().items())
            self._claim(str(store.path.absolute()), library)
        if self._models_file:
            self._claim(str(self._models_file), named)
        self._claim(self._own_anchor, pulling + ([] if self._models_file else named))

    def _claim(self, anchor: str, models: Iterable[ModelSpec]) -> None:
        """Store one claim."""
        absolute = [replace(model, source=absolute_source(model.source)) for model in models]
        store_claim(self._cache_dir, Claim(anchor, absolute))
