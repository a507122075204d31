"""The set of models that a daemon serves changes with its library, and with its settings."""

import logging
from collections.abc import Callable
from contextlib import suppress

from laneway_abi.defaults import DEFAULT_MODEL
from laneway_abi.errors import Error, Unavailable
from laneway_abi.sources import absolute_source
from laneway_daemon.models import ModelSet, ServedModel, resolve_models
from laneway_daemon.settings import ModelSettings, Settings, SettingsError
from laneway_daemon.store.library import LibraryStore

log = logging.getLogger("laneway")


class ServedModels:
    """This keeps a daemon's `ModelSet` current, and tells `on_change` of each new one.

    The constructor raises SettingsError if the settings or a library that is served are unusable.
    If nothing says what to serve, the default model counts as being in the library.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, LibraryStore(settings.state_path)
        self.on_change: Callable[[ModelSet], None] = lambda models: None
        self._unstored: dict[str, ModelSettings] = {}
        if settings.library is None and not (self.resolve(settings) or settings.default_model):
            self._unstored[DEFAULT_MODEL] = ModelSettings(absolute_source(DEFAULT_MODEL))
        self._stamp = self.store.stamp()
        try:
            self._models = self.resolve(settings)
        except SettingsError as error:
            if not settings.model:
                raise
            self._models = resolve_models(settings, {})
            log.warning("only --model is served: %s", error)

    def store_default(self) -> None:
        """Store the default model in the library, if it was served for want of any other."""
        with suppress(Error):  # it is served all the same
            if self._unstored:
                self.store.change(lambda models: models.update(self._unstored))
                self._unstored = {}

    def current(self) -> ModelSet:
        """Return the models, after reading the library again if any process has changed it."""
        if self.settings.serves_library and (stamp := self.store.stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self.adopt(self.settings, self.resolve(self.settings))
            except SettingsError as error:
                log.error("the models stay as they were: %s", error)
        return self._models

    def first_to_load(self) -> ServedModel | None:
        """Return the model to load as the daemon starts, and without which it does not start.

        That is an only `--model`, or else an only model, unless the library was asked for.
        """
        settings, models = self.settings, self.current().models
        is_only = len(settings.model) == 1 or (len(models) == 1 and not settings.library)
        return models[0] if is_only and not settings.on_demand else None

    def resolve(self, settings: Settings) -> ModelSet:
        """Return the models that these settings would serve, or raise SettingsError."""
        try:
            library = self._unstored | self.store.read()
        except Unavailable as error:
            if settings.serves_library:
                raise SettingsError(str(error)) from None
            library = {}
        return resolve_models(settings, library)

    def adopt(self, settings: Settings, models: ModelSet) -> None:
        """Serve the models that `resolve` gave for these settings."""
        self.settings, self._models = settings, models
        self.on_change(models)
